"""Reading and writing a cloud in whichever format. Content decides on reading, the extension on writing."""

from __future__ import annotations

import codecs
import importlib
from typing import Any

from regcli.core.arrays import blocks, finite_rows
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.files import Buffer, PathLike, about, read_bytes, split_key, suffix, writing

# A module of each name has read(data, key, whole) -> Cloud, and write(file, cloud, encoding) -> what it left out.
_SIGNATURES = {"ply": (b"ply", b"PLY", b"Ply"), "npy": (b"\x93NUMPY",), "npz": (b"PK",)}
FORMATS = tuple(_SIGNATURES)
ENCODINGS = ("ascii", "binary", "big-endian")


def _module(format: str) -> Any:
    return importlib.import_module(f"regcli.io.{format}")


def read_cloud(path: PathLike, whole: bool = True) -> Cloud:
    """Read a file, or standard input for `-`. Without `whole`, a format may skip what is not a coordinate."""
    file, key = split_key(path)
    with about(path):
        data = read_bytes(file)
        if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            data = bytes(data).decode("utf-16", "replace").encode()
        format = _detect(data)
        if key is not None and format != "npz":
            raise InputError(f"only an NPZ has arrays to choose with ':{key}', and this is {format.upper()}")
        cloud: Cloud = _module(format).read(data, key, whole)
        if not any(finite_rows(cloud.points[rows]).any() for rows in blocks(len(cloud), 4096)):
            raise InputError(f"there are no finite points: all {len(cloud):,} rows hold NaN or Inf")
        return cloud


def _detect(data: Buffer) -> str:
    head = data[:16].removeprefix(codecs.BOM_UTF8)
    for format, signatures in _SIGNATURES.items():
        if head.startswith(signatures):
            return format
    raise InputError(f"the content is not {_listed()} (it starts with {head[:12]!r}); save the cloud as one of those")


def output_format(path: PathLike, format: str | None = None, encoding: str | None = None) -> str:
    """The format that `write_cloud` would use, so that a bad name is refused before any work."""
    chosen = format or suffix(path)[1:] or ("ply" if path == "-" else "")
    with about("--format" if format else path):
        if chosen not in FORMATS:
            raise InputError(f"cannot write a cloud as {chosen or 'a file with no extension'}; use {_listed()}")
    if encoding is not None and (encoding not in ENCODINGS or chosen != "ply"):
        raise InputError(f"--encoding is for PLY, and is one of {', '.join(ENCODINGS)}")
    return chosen


def write_cloud(path: PathLike, cloud: Cloud, format: str | None = None, encoding: str | None = None) -> list[str]:
    """Write atomically. Returns a warning if the format cannot hold everything."""
    format = output_format(path, format, encoding)
    with writing(path) as file:
        lost = _module(format).write(file, cloud, encoding)
    listed = ", ".join(lost[:12]) + (f" and {len(lost) - 12} more" if len(lost) > 12 else "")
    return [f"{path}: left out, as this {format.upper()} cannot hold them: {listed}"] if lost else []


def _listed() -> str:
    return ", ".join(FORMATS[:-1]).upper() + " or " + FORMATS[-1].upper()
