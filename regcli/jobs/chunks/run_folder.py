"""The folder that a run of DA3-Streaming or VGGT-Long leaves."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from regcli.core.errors import InputError
from regcli.io.files import PathLike, about

_CHUNKS, _LOOPS = "_tmp_results_unaligned", "_tmp_results_loop"


class LoopFile(NamedTuple):
    path: str
    halves: tuple[range, range]  # frames of the whole run


@dataclass(frozen=True)
class Run:
    folder: Path
    chunks: list[str]
    loops: list[LoopFile]
    overlap: int | None  # by the run's YAML

    @property
    def files(self) -> list[str]:
        return [*self.chunks, *(loop.path for loop in self.loops)]


def find_run(path: PathLike) -> Run:
    """`path` is the run's output folder, its folder of unaligned chunks, or any folder of chunk and loop files."""
    given = Path(path)
    with about(path):
        try:
            if not given.is_dir():
                raise InputError(
                    "no such folder; name the output folder of a DA3-Streaming or VGGT-Long run"
                )
            folder = given.resolve().parent if given.resolve().name == _CHUNKS else given
            chunks = _numbered(
                folder / _CHUNKS if (folder / _CHUNKS).is_dir() else folder, r"chunk_([0-9]+)"
            )
            loops = _numbered(
                folder / _LOOPS if (folder / _LOOPS).is_dir() else folder, "loop" + "_([0-9]+)" * 4
            )
            overlap = _configured_overlap(folder)
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror or error}") from None
        if not chunks:
            raise InputError(
                f"there is no {_CHUNKS}/chunk_0.npy or .npz; a run deletes its chunks at the end, so repeat it with "
                "`delete_temp_files: False`"
            )
        for expected, (number,) in enumerate(chunks):
            if number != expected:
                raise InputError(
                    f"chunk_{expected} is missing, and chunk_{number} is there; copy the whole run"
                )
    halves = [
        LoopFile(file, (range(a0, a1), range(b0, b1))) for (a0, a1, b0, b1), file in loops.items()
    ]
    return Run(folder, list(chunks.values()), halves, overlap)


def _numbered(folder: Path, stem: str) -> dict[tuple[int, ...], str]:
    """Files in the order of the numbers in their names. An NPZ goes before the pickle that it was made from."""
    found = {}
    for file in sorted(folder.iterdir()):
        if named := re.fullmatch(stem + r"\.np[yz]", file.name):
            found[tuple(map(int, named.groups()))] = str(file)
    return dict(sorted(found.items()))


def _configured_overlap(folder: Path) -> int | None:
    texts = (file.read_text(errors="replace") for file in folder.glob("*.y*ml") if file.is_file())
    values = {
        int(value)
        for text in texts
        for value in re.findall(r"(?m)^\s*overlap:\s*([0-9]{1,9})\s*(?:#|$)", text)
    }
    return values.pop() if len(values) == 1 else None
