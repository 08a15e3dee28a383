"""NumPy's NPZ: choosing the array that is meant, and keeping the others."""

from __future__ import annotations

import io
import lzma
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import npy
from regcli.io.arrays import cloud_from_array, point_axis
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.limits import DEFLATE_RATIO

_USUAL_KEYS = (
    "points",
    "xyz",
    "world_points",
    "pts3d",
    "pts",
    "vertices",
    "positions",
    "point_map",
    "pointmap",
    "cloud",
)
_NEVER_POINTS = (
    "color",
    "colour",
    "rgb",
    "normal",
    "image",
    "intrinsic",
    "extrinsic",
    "pose",
    "conf",
    "face",
)
_POSES = re.compile(r"extrinsic|(?<![a-z])poses?(?![a-z])|c2w|w2c|cam2world|world2cam")


class Others(NamedTuple):
    key: str  # of the points
    arrays: dict[str, Array]  # those that are not per point


class _Scene(Cloud):
    def moved(self, transform: Sim3) -> Cloud:
        """Cameras stay, with a warning: under the same names, some programs store a pose and others its inverse."""
        cloud = super().moved(transform)
        if np.array_equal(transform.matrix, np.eye(4)):
            return cloud
        kept = {
            name: values for name, values in self.fields.items() if cloud.fields[name] is values
        }
        kept |= self.native.arrays if isinstance(self.native, Others) else {}
        stale = [
            name for name, values in kept.items() if _is_geometry(name.lower(), values, transform)
        ]
        note = f"not moved with the points, so still in the old frame and unit: {', '.join(stale)}"
        return replace(cloud, notes=(*cloud.notes, note)) if stale else cloud


def _is_geometry(name: str, values: Array, transform: Sim3) -> bool:
    """Whether the transform outdates this array: camera poses, other points, and in a change of scale, depth."""
    if values.dtype.kind not in "fiu" or any(
        word in name for word in ("intrinsic", "conf", "mask")
    ):
        return False
    if _POSES.search(name) or (values.shape[-2:] in ((3, 4), (4, 4)) and name != "k"):
        return True
    if (
        values.shape[-1:] == (3,)
        and any(word in name for word in _USUAL_KEYS)
        and "local" not in name
    ):
        return not any(word in name for word in _NEVER_POINTS)
    return ("depth" in name or "local" in name) and abs(transform.scale - 1) > 1e-9


class _Reader(io.RawIOBase):
    """A file over a buffer that, unlike BytesIO, does not copy a memory map."""

    def __init__(self, data: Buffer) -> None:
        self._data, self._at = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, len(self._data))[whence] + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._at : self._at + size if size >= 0 else None]
        self._at += len(chunk)
        return chunk


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        struct.error,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
    ) as e:
        raise InputError(f"the archive is damaged or truncated ({e}); copy it again") from None


class Archive:
    def __init__(self, data: Buffer) -> None:
        self._data, self.headers = data, {}
        with _zip_errors():
            self._zip = zipfile.ZipFile(_Reader(data))
            for name in self._zip.namelist():
                if name.endswith(".npy"):
                    with self._zip.open(name) as member:
                        self.headers[name[:-4]] = npy.read_header(member)
        self.keys = list(self.headers)

    def choose(self, key: str | None, usual: Sequence[str], candidates: Sequence[str]) -> str:
        """`key`; else the only candidate, or the only one with a usual name."""
        if key in self.headers:
            return str(key)
        named = [name for name in candidates if name.lower() in usual] or candidates
        if key is None and len(named) == 1:
            return named[0]
        listed = (
            ", ".join(f"{name} {self.headers[name].shape}" for name in self.keys[:20])
            or "no NPY arrays"
        )
        problem = (
            f"there is no array {key!r}"
            if key
            else "several arrays could be meant"
            if named
            else "no array suits"
        )
        raise InputError(f"{problem}; it holds {listed}; name one as FILE.npz:KEY")

    def load(self, key: str) -> Array:
        entry = self._zip.getinfo(key + ".npy")
        npy.check_size(self.headers[key], entry.file_size)
        with _zip_errors():
            if entry.compress_type == zipfile.ZIP_STORED:  # in place
                start = (
                    entry.header_offset
                    + 30
                    + sum(struct.unpack_from("<2H", self._data, entry.header_offset + 26))
                )
                stored = memoryview(self._data)[start : start + entry.file_size]
                if zlib.crc32(stored) != entry.CRC:
                    raise zipfile.BadZipFile(f"bad checksum of {key}")
                return npy.parse(stored)  # type: ignore[arg-type]
            if entry.file_size > DEFLATE_RATIO * len(self._data):
                raise zipfile.BadZipFile(f"{key} declares {entry.file_size:,} bytes")
            return npy.parse(self._zip.read(entry))


def read(data: Buffer, hints: Hints) -> Cloud:
    archive = Archive(data)
    clouds = [
        name
        for name, header in archive.headers.items()
        if point_axis(header.shape, header.dtype) is not None
    ]
    likely = [name for name in clouds if not any(word in name.lower() for word in _NEVER_POINTS)]
    key = archive.choose(hints.key, _USUAL_KEYS, archive.keys if len(archive.keys) == 1 else likely)
    cloud = cloud_from_array(archive.load(key), "npz")
    if not hints.whole:
        return cloud
    fields, others, leading = dict(cloud.fields), {}, cloud.grid or (len(cloud),)
    pickles = [name for name, header in archive.headers.items() if header.dtype.hasobject]
    for name in archive.keys:
        if name != key and name not in pickles:
            array = archive.load(name)
            if (
                array.shape[: len(leading)] == leading
                and array.dtype.kind in "fiub"
                and name not in fields
            ):
                fields[name] = array.reshape(len(cloud), *array.shape[len(leading) :])
            else:
                others[name] = array
    return replace(
        _Scene(**vars(cloud)),
        fields=fields,
        native=Others(key, others),
        native_parts=(*others, *pickles),
    )


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    kept = cloud.native if isinstance(cloud.native, Others) else Others("points", {})
    leading = cloud.grid if math.prod(cloud.grid) == len(cloud) and cloud.grid else (len(cloud),)
    arrays = {
        name: values.reshape(*leading, *values.shape[1:]) for name, values in cloud.fields.items()
    } | kept.arrays
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in (arrays | {kept.key: cloud.points.reshape(*leading, 3)}).items():
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                npy.write_array(
                    member,
                    array,
                    cloud.storage_type() if name == kept.key else np.dtype(array.dtype),
                )
    return [part for part in cloud.native_parts if part not in kept.arrays] + [kept.key] * (
        kept.key in arrays
    )
