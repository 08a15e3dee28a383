"""Reading and writing a cloud in whichever format. Content decides on reading, the extension on writing."""

from __future__ import annotations

import gzip
import importlib
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from regcli.core.arrays import blocks, finite_rows
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.arrays import no_points
from regcli.io.detection import detect, unpacked
from regcli.io.files import Buffer, PathLike, about, label, read_bytes, split_key, suffix, writing
from regcli.io.hints import Hints

# A format's module has read(data, hints) -> Cloud, and write(file, cloud, encoding) -> what it left out. Where one
# module writes several formats, it is given the format's name in place of an encoding.
_MODULES = {
    "ply": "ply",
    "pcd": "pcd",
    "npy": "npy",
    "npz": "npz",
    "las": "las",
    "laz": "las",
    "bin": "lidar_bin",
}
_MODULES |= {"pcd.bin": "lidar_bin"} | dict.fromkeys(("xyz", "csv", "txt", "pts"), "delimited")
FORMATS = tuple(_MODULES)
ENCODINGS = {"ply": ("ascii", "binary", "big-endian"), "pcd": ("ascii", "binary", "compressed")}


class _GzipStream(gzip.GzipFile):
    """Says that it cannot seek, so that zipfile does not try to go back."""

    def seekable(self) -> bool:
        return False

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence == 1 and offset == 0:  # this is how `tell` asks
            return super().seek(offset, whence)
        raise OSError("a gzip stream cannot seek")


def _module(name: str) -> Any:
    return importlib.import_module(f"regcli.io.{name}")


def _without_gz(path: PathLike) -> str:
    return os.fspath(path)[:-3] if suffix(path) == ".gz" else os.fspath(path)


def read_cloud(
    path: PathLike, whole: bool = True, hints: Hints | None = None, **told: Any
) -> Cloud:
    """Read a file, or standard input for `-`. Without `whole`, a format may skip what is not a coordinate.

    The keywords are those of `Hints`: `columns`, `decimal`, `bin_columns`, `intrinsics` and `depth_scale`.
    """
    hints = replace(hints or Hints(), whole=whole, **told)
    with about(path):
        data = unpacked(stored := read_bytes(split_key(path)[0]))
    return parse_cloud(path, data, data is stored, hints)


def parse_cloud(path: PathLike, data: Buffer, as_stored: bool, hints: Hints) -> Cloud:
    """`data` is what was read from `path`, unpacked. `as_stored` says that unpacking changed nothing."""
    file, key = split_key(path)
    hints = replace(hints, name=_without_gz(file), key=key)
    with (
        about(path),
        np.errstate(invalid="ignore"),
    ):  # a signalling NaN in a file is a NaN like any other
        module = detect(data, hints.name)
        if key is not None and module not in ("npz", "e57"):
            raise InputError(f"only an NPZ has arrays, and an E57 scans, to choose with ':{key}'")
        on_disk = as_stored and os.path.isfile(file) and file != "-"
        cloud: Cloud = _module(module).read(data, replace(hints, path=file if on_disk else None))
        if len(cloud) == 0:
            raise no_points()
        if not any(finite_rows(cloud.points[rows]).any() for rows in blocks(len(cloud), 4096)):
            raise InputError(f"there are no finite points: all {len(cloud):,} rows hold NaN or Inf")
    name = label(file if file == "-" else path)
    return replace(cloud, notes=tuple(f"{name}: {note}" for note in cloud.notes))


def output_format(path: PathLike, format: str | None = None, encoding: str | None = None) -> str:
    """The format that `write_cloud` would use, so that a bad name is refused before any work."""
    name = _without_gz(path).lower()
    chosen = (
        format
        or ("pcd.bin" if name.endswith(".pcd.bin") else suffix(name)[1:])
        or ("ply" if path == "-" else "")
    )
    with about("--format" if format else path):
        if chosen not in FORMATS:
            raise InputError(
                f"cannot write a cloud as {chosen or 'a file with no extension'}; use {', '.join(FORMATS)}"
            )
    if encoding is not None and encoding not in ENCODINGS.get(chosen, ()):
        choices = "; ".join(
            f"{name.upper()}: {', '.join(allowed)}" for name, allowed in ENCODINGS.items()
        )
        raise InputError(
            f"--encoding cannot be {encoding!r} for {chosen.upper()}; the choices are {choices}"
        )
    return chosen


def write_cloud(
    path: PathLike, cloud: Cloud, format: str | None = None, encoding: str | None = None
) -> list[str]:
    """Write atomically, through gzip if the name ends in .gz. Returns a warning for what the format cannot hold."""
    format = output_format(path, format, encoding)
    with writing(path) as stored, ExitStack() as stack, about(path):
        file: Any = stored
        if suffix(path) == ".gz":
            file = stack.enter_context(_GzipStream("", "wb", 4, stored, mtime=0))
        lost = _module(_MODULES[format]).write(
            file, cloud, encoding if format in ENCODINGS else format
        )
    listed = ", ".join(lost[:12]) + (f" and {len(lost) - 12} more" if len(lost) > 12 else "")
    return (
        [f"{path}: left out, as this {format.upper()} cannot hold them: {listed}"] if lost else []
    )
