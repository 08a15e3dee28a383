"""Reading and writing a cloud in any format of the table in `formats`.

The content decides the format on reading, and the extension on writing.
"""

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
from regcli.io import colmap, formats, recordings
from regcli.io.arrays import no_points
from regcli.io.detection import detect, unpacked
from regcli.io.files import Buffer, PathLike, about, label, read_bytes, split_key, suffix, writing
from regcli.io.hints import Hints
from regcli.io.pose_formats import TABLE_FORMATS
from regcli.io.subsets import select

_MOST_LISTED = 12  # names in the warning about what a format cannot hold
_MAX_TRANSFORM_BYTES = 512  # of one as NPY


class _GzipStream(gzip.GzipFile):
    """A gzip writer that admits that it cannot seek, so that zipfile does not try to go back."""

    def seekable(self) -> bool:
        return False

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR and offset == 0:  # `tell` is implemented by this call
            return super().seek(offset, whence)
        raise OSError("a gzip stream cannot seek")


def _import(module: str) -> Any:
    return importlib.import_module(f"regcli.io.{module}")


def _without_gz(path: PathLike) -> str:
    name = os.fspath(path)
    return name[: -len(".gz")] if suffix(name) == ".gz" else name


def read_cloud(
    path: PathLike, whole: bool = True, hints: Hints | None = None, **told: Any
) -> Cloud:
    """Read a file, standard input for `-`, a recording's scan, or a COLMAP model's points.

    Without `whole`, a format may skip everything but the coordinates. The keywords are those of
    `Hints`: `columns`, `decimal`, `bin_columns`, `intrinsics` and `depth_scale`; and `crop`,
    `range` and `thin`, which keep some of the points, with all their fields.
    """
    hints = replace(hints or Hints(), whole=whole, **told)
    with about(path):
        if address := recordings.address_of(path):
            scan = _import("recordings.scans").read_scan(address).cloud
            _check_points(scan)
            return select(scan, hints.selection)
        is_model = colmap.is_model(path)
    if is_model:
        cloud = read_cloud(colmap.model_files(path)["points3D"], whole, hints)
        return replace(cloud, native_parts=("cameras", "images", *cloud.native_parts))
    file, _ = split_key(path)
    with about(path):
        stored = read_bytes(file)
        data = unpacked(stored)
    return parse_cloud(path, data, data is stored, hints)


def parse_cloud(
    path: PathLike, data: Buffer, as_stored: bool, hints: Hints, insist: bool = False
) -> Cloud:
    """Parse the unpacked content of `path`. `as_stored` says that unpacking changed nothing.

    `insist` says that the user called it a cloud.
    """
    file, key = split_key(path)
    on_disk = as_stored and file != "-" and os.path.isfile(file)
    hints = replace(hints, name=_without_gz(file), key=key, path=file if on_disk else None)
    # NumPy would warn of signalling NaNs, which in a file are NaNs like any other.
    with about(path), np.errstate(invalid="ignore"):
        module = _reader(data, hints)
        doubts = _check_for_poses(data, module, hints, insist)
        has_keys = any(format.has_keys for format in formats.TABLE if format.module == module)
        if key is not None and not has_keys:
            raise InputError(
                f"only an NPZ has arrays, and an E57 or PTX scans, to choose with ':{key}'"
            )
        cloud: Cloud = _import(module).read(data, hints)
        _check_points(cloud)
        if not cloud.filtered:  # a reader may have selected as it went
            cloud = select(cloud, hints.selection)
    name = label(file if file == "-" else path)
    return replace(cloud, notes=tuple(f"{name}: {note}" for note in (*doubts, *cloud.notes)))


def _check_points(cloud: Cloud) -> None:
    if len(cloud) == 0:
        raise no_points()
    if not any(finite_rows(cloud.points[rows]).any() for rows in blocks(len(cloud), 4096)):
        raise InputError(f"there are no finite points: all {len(cloud):,} rows hold NaN or Inf")


def _reader(data: Buffer, hints: Hints) -> str:
    """The module that reads `data`. COLMAP's files have no signature, and would pass for others."""
    colmap.refuse_other_parts(hints.name)
    # A binary one starts with a 64-bit count.
    if colmap.named_part(hints.name) or data[4:8] == bytes(4):
        if _import("colmap.points").is_binary(data, hints.name):
            return "colmap.points"
        if _import("colmap.images").is_binary(data, hints.name):
            return "colmap.images"
    module = detect(data, hints.name)
    is_plain_text = module == "delimited" and hints.columns is None
    if is_plain_text and _import("colmap.points").is_text(data, hints.name):
        return "colmap.points"
    return module


def _check_for_poses(data: Buffer, module: str, hints: Hints, insist: bool) -> tuple[str, ...]:
    """Raises for poses or a transform, and returns a warning if the file may hold poses.

    `arrays.cloud_from_array` does this for arrays of poses.
    """
    if module == "delimited" and hints.columns is not None:
        return ()
    is_small_array = module == "npy" and len(data) < _MAX_TRANSFORM_BYTES
    if module not in ("delimited", "colmap.images") and not is_small_array:
        return ()
    from regcli.io.poses import content, stacked
    from regcli.io.poses.found import Guess, Unusable

    try:
        if is_small_array:
            stacked.refuse_transform(np.atleast_2d(_import("npy").parse(data)))
            return ()
        guess = content.guess(data, hints.decimal) if module == "delimited" else Guess("colmap")
    except Unusable:
        if insist:
            return ()
        raise
    if guess is None or (insist and guess.doubt):
        return ()
    return guess.cloud_notes(" or --columns" if guess.format in TABLE_FORMATS else "")


def output_format(path: PathLike, format: str | None = None, encoding: str | None = None) -> str:
    """The format that `write_cloud` would use, so that a bad name is refused before any work."""
    chosen = format or _format_by_name(path)
    if chosen not in formats.WRITABLE:
        with about("--format" if format else path):
            raise InputError(
                f"cannot write a cloud as {chosen or 'a file with no extension'}; "
                f"use {', '.join(formats.WRITABLE)}"
            )
    if encoding is not None and encoding not in formats.BY_NAME[chosen].encodings:
        choices = "; ".join(
            f"{name.upper()}: {', '.join(allowed)}" for name, allowed in formats.ENCODINGS.items()
        )
        raise InputError(
            f"--encoding cannot be {encoding!r} for {chosen.upper()}; the choices are {choices}"
        )
    return chosen


def _format_by_name(path: PathLike) -> str:
    if path == "-":
        return "ply"
    name = _without_gz(path).lower()
    for format in formats.TABLE:
        if "." in format.name and name.endswith(format.extension):  # such as .pcd.bin
            return format.name
    return suffix(name).removeprefix(".")


def write_cloud(
    path: PathLike, cloud: Cloud, format: str | None = None, encoding: str | None = None
) -> list[str]:
    """Write atomically, through gzip if the name ends in .gz.

    Returns warnings: of what the format cannot hold, and the `caveats` of its module.
    """
    chosen = formats.BY_NAME[output_format(path, format, encoding)]
    variant = encoding if chosen.encodings else chosen.name
    module = _import(chosen.module)
    with writing(path) as stored, ExitStack() as stack, about(path):
        file: Any = stored
        if suffix(path) == ".gz":
            compressor = _GzipStream(filename="", mode="wb", compresslevel=4, fileobj=file, mtime=0)
            file = stack.enter_context(compressor)
        lost = module.write(file, cloud, variant)
    caveats = module.caveats(cloud) if hasattr(module, "caveats") else []
    warnings = [f"{path}: {caveat}" for caveat in caveats]
    if not lost:
        return warnings
    listed = ", ".join(lost[:_MOST_LISTED])
    if len(lost) > _MOST_LISTED:
        listed += f" and {len(lost) - _MOST_LISTED} more"
    return [
        f"{path}: left out, as this {chosen.name.upper()} cannot hold them: {listed}",
        *warnings,
    ]
