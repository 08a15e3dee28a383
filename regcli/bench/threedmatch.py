"""Reads a benchmark in the public layout of 3DMatch.

A scene is a folder of `cloud_bin_N.ply`. Its `gt.log` lies beside the clouds, or in a folder that
has the scene's name and `-evaluation`. An entry of the log is a line `i j n`, then the 4x4 matrix
that moves cloud j onto cloud i.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import files, text

_LOG = "gt.log"
_EVALUATION = "-evaluation"
_ENTRY_LINES = 5


class Pair(NamedTuple):
    scene: str
    source: Path
    target: Path
    truth: Sim3  # maps the source onto the target


def read_pairs(folder: Path) -> list[Pair]:
    """Every pair that the logs list, for one scene's folder or a folder of scenes."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; give one in the layout of 3DMatch")
    folder = folder.absolute() if folder.name not in ("", "..") else folder.resolve()
    with files.about(folder), files.reading_errors():
        logs = _logs([folder]) or _logs(sorted(folder.iterdir()))
    pairs = [pair for scene, log in logs.items() for pair in _pairs(scene, log)]
    if not pairs:
        raise InputError(
            f"{folder}: no {_LOG} lists a pair; give a scene's folder of cloud_bin_N.ply, or a "
            f"folder of scenes, with each {_LOG} beside the clouds or in SCENE{_EVALUATION}"
        )
    return pairs


def _logs(folders: list[Path]) -> dict[Path, Path]:
    """From the folder of each scene's clouds to its log."""
    logs: dict[Path, Path] = {}
    for folder in folders:
        scene = folder.parent / folder.name.removesuffix(_EVALUATION)
        for log in (scene / _LOG, scene.parent / (scene.name + _EVALUATION) / _LOG):
            if log.is_file():
                logs.setdefault(scene, log)
    return logs


def _pairs(scene: Path, log: Path) -> Iterator[Pair]:
    with files.about(log):
        for target, source, truth in _entries(log):
            yield Pair(scene.name, _cloud(scene, source), _cloud(scene, target), truth)


def _cloud(scene: Path, number: int) -> Path:
    path = scene / f"cloud_bin_{number}.ply"
    if not path.is_file():
        raise InputError(f"it lists cloud {number}, but there is no {path}")
    return path


def _entries(log: Path) -> Iterator[tuple[int, int, Sim3]]:
    numbered = enumerate(text.decode(files.read_bytes(log)).splitlines(), 1)
    lines = [(number, line.split()) for number, line in numbered if line.strip()]
    for first in range(0, len(lines), _ENTRY_LINES):
        (start, header), *rows = lines[first : first + _ENTRY_LINES]
        is_header = len(header) == 3 and all(word.isdecimal() for word in header)
        if not is_header or [len(words) for _, words in rows] != [4] * 4:
            raise InputError(
                f"line {start}: an entry is three whole numbers, then four lines of four numbers"
            )
        matrix = [[text.printf_number(word, line, _LOG) for word in words] for line, words in rows]
        with files.about(f"line {start}"):
            truth = Sim3.from_matrix(matrix)
        yield int(header[0]), int(header[1]), truth
