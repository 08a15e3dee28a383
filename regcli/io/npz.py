"""NumPy's NPZ: choosing the array that is meant, and keeping the others."""

from __future__ import annotations

import io
import lzma
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import npy
from regcli.io.arrays import cloud_from_array, point_axis
from regcli.io.files import Buffer, BufferFile
from regcli.io.foreign import refuse_foreign
from regcli.io.hints import Hints
from regcli.io.limits import DEFLATE_RATIO

# What programs call their points, and words in the names of their other arrays.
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
_CAMERA_SHAPES = ((3, 3), (3, 4), (4, 4))
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member; it ends with the sizes of two fields


class Others(NamedTuple):
    """What an NPZ holds besides the points and their fields."""

    key: str  # of the points
    arrays: dict[str, Array]  # those that are not per point
    colour_key: str = "colors"  # of the field `colors`


class _Scene(Cloud):
    def moved(self, transform: Sim3) -> Cloud:
        """Move the points, and warn of the arrays that stay behind.

        Cameras are not moved: under the same name, some programs store a pose and others its
        inverse.
        """
        cloud = super().moved(transform)
        if np.array_equal(transform.matrix, np.eye(4)):
            return cloud
        unmoved = {
            name: values for name, values in self.fields.items() if cloud.fields[name] is values
        }
        if isinstance(self.native, Others):
            unmoved |= self.native.arrays
        outdated = ", ".join(
            name for name, array in unmoved.items() if _is_outdated(name.lower(), array, transform)
        )
        if not outdated:
            return cloud
        note = f"not moved with the points, so still in the old frame and unit: {outdated}"
        return replace(cloud, notes=(*cloud.notes, note))


def _mentions(name: str, words: Sequence[str]) -> bool:
    return any(word in name for word in words)


def _is_outdated(name: str, array: Array, transform: Sim3) -> bool:
    """Any move outdates camera poses and other points. A change of scale also outdates depth."""
    if array.dtype.kind not in "fiu" or _mentions(name, ("intrinsic", "conf", "mask")):
        return False
    shaped_like_poses = array.shape[-2:] in ((3, 4), (4, 4)) and name != "k"  # K is intrinsics
    if shaped_like_poses or _POSES.search(name):
        return True
    if array.shape[-1:] == (3,) and _mentions(name, _USUAL_KEYS) and "local" not in name:
        return not _mentions(name, _NEVER_POINTS)
    return _mentions(name, ("depth", "local")) and abs(transform.scale - 1) > 1e-9


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _ZIP_ERRORS as error:
        raise InputError(f"the archive is damaged or truncated ({error}); copy it again") from None


class Archive:
    """An NPZ whose arrays' headers have been read, and whose data is read on demand."""

    def __init__(self, data: Buffer) -> None:
        self._data = data
        self.headers: dict[str, npy.Header] = {}
        with _zip_errors():
            self._zip = zipfile.ZipFile(BufferFile(data))
            for name in self._zip.namelist():
                if name.endswith(".npy"):
                    with self._zip.open(name) as member:
                        self.headers[name.removesuffix(".npy")] = npy.read_header(member)
        self.keys = list(self.headers)

    def choose(self, key: str | None, usual: Sequence[str], candidates: Sequence[str]) -> str:
        """`key`; else the only candidate, or the only one with a usual name."""
        if key in self.headers:
            return str(key)
        likely = [name for name in candidates if name.lower() in usual] or candidates
        if key is None and len(likely) == 1:
            return likely[0]
        if key:
            problem = f"there is no array {key!r}"
        elif likely:
            problem = "several arrays could be meant"
        else:
            problem = "no array suits"
        listed = ", ".join(f"{name} {self.headers[name].shape}" for name in self.keys[:20])
        raise InputError(
            f"{problem}; it holds {listed or 'no NPY arrays'}; name one as FILE.npz:KEY"
        )

    def load(self, key: str) -> Array:
        """An array. One that is stored uncompressed is a view of the file."""
        entry = self._zip.getinfo(key + ".npy")
        npy.check_size(self.headers[key], entry.file_size)
        with _zip_errors():
            if entry.compress_type == zipfile.ZIP_STORED:
                name_size, extra_size = _LOCAL_HEADER.unpack_from(self._data, entry.header_offset)
                start = entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size
                stored = memoryview(self._data)[start : start + entry.file_size]
                if zlib.crc32(stored) != entry.CRC:
                    raise zipfile.BadZipFile(f"bad checksum of {key}")
                return npy.parse(stored)
            if entry.file_size > DEFLATE_RATIO * len(self._data):
                raise zipfile.BadZipFile(f"{key} declares {entry.file_size:,} bytes")
            return npy.parse(self._zip.read(entry))


def read(data: Buffer, hints: Hints) -> Cloud:
    archive = Archive(data)
    if not archive.keys:
        refuse_foreign(name=hints.name)  # many formats are ZIP files
    candidates = archive.keys
    if len(candidates) > 1:
        candidates = [
            name
            for name, header in archive.headers.items()
            if point_axis(header.shape, header.dtype) is not None
            and not _mentions(name.lower(), _NEVER_POINTS)
        ]
    is_depth = _holds_depth(archive, candidates, hints.key)
    if is_depth:
        key = "points"
        cloud = _back_projected(archive, hints)
    else:
        key = archive.choose(hints.key, _USUAL_KEYS, candidates)
        cloud = cloud_from_array(archive.load(key), "npz")
    if not hints.whole:
        return cloud

    fields = dict(cloud.fields)
    others = {}
    grid = cloud.grid or (len(cloud),)
    pickles = [name for name, header in archive.headers.items() if header.dtype.hasobject]
    for name in archive.keys:
        if name == key or name in pickles:
            continue
        array = archive.load(name)
        per_point = array.shape[: len(grid)] == grid and array.dtype.kind in "fiubU"
        if per_point and name not in fields:
            fields[name] = array.reshape(len(cloud), *array.shape[len(grid) :])
        else:
            others[name] = array
    native = Others(key, others)
    if is_depth and "colors" not in fields and "image" in fields:
        fields["colors"] = fields.pop("image")  # the name that the other formats know
        native = Others(key, others, "image")
    scene = _Scene(**vars(cloud))
    return replace(scene, fields=fields, native=native, native_parts=(*others, *pickles))


def _holds_depth(archive: Archive, candidates: Sequence[str], key: str | None) -> bool:
    """Whether the cloud is the archive's depth maps: it has no points, or the key asks for them."""
    if key not in (None, "depth") or "depth" not in archive.headers:
        return False
    shape = archive.headers["depth"].shape
    if len(shape) < 2 or shape[-1] == 3:  # a value for each point, or points under that name
        return False
    clouds = [
        name
        for name in candidates
        if name != "depth" and archive.headers[name].shape[-2:] not in _CAMERA_SHAPES
    ]
    return key == "depth" or not clouds


def _back_projected(archive: Archive, hints: Hints) -> Cloud:
    from regcli.io.depth_maps import back_project

    cloud = back_project(archive.load, archive.keys, hints)
    unused = [name for name in archive.keys if _POSES.search(name.lower())]
    if unused and "extrinsics" not in unused:
        note = (
            f"the points are in the camera's frame, as {', '.join(unused)} is not applied; "
            "name the matrix from the world to the camera `extrinsics`"
        )
        return replace(cloud, notes=(*cloud.notes, note))
    return cloud


class _Forward(io.RawIOBase):
    """A file that cannot seek, so that zipfile writes each size after its data.

    zipfile would otherwise go back to correct a header, and a file opened by `>>` lets it seek but
    puts the correction at the end.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        return self._file.write(data)


def write_arrays(
    file: BinaryIO, arrays: Mapping[str, Array], dtypes: Mapping[str, np.dtype[Any]] | None = None
) -> None:
    """Like `numpy.savez`, but it converts to `dtypes`, and works on any stream."""
    with zipfile.ZipFile(_Forward(file), "w") as archive:
        for name, array in arrays.items():
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, (dtypes or {}).get(name))


def write(file: BinaryIO, cloud: Cloud, variant: str | None) -> list[str]:
    others = cloud.native if isinstance(cloud.native, Others) else Others("points", {})
    grid = cloud.grid if cloud.grid and math.prod(cloud.grid) == len(cloud) else (len(cloud),)
    arrays = {
        others.colour_key if name == "colors" else name: values.reshape(*grid, *values.shape[1:])
        for name, values in cloud.fields.items()
    }
    arrays |= others.arrays
    lost = [part for part in cloud.native_parts if part not in others.arrays]
    if others.key in arrays:  # a field with the name that the points need
        lost.append(others.key)
    arrays[others.key] = cloud.points.reshape(*grid, 3)
    write_arrays(file, arrays, {others.key: cloud.storage_type()})
    return lost
