"""Reading a run of DA3-Streaming or VGGT-Long: its folder, and its chunk and loop files."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array, working_type
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io.files import PathLike, about, read_bytes
from regcli.io.npz import Archive
from regcli.io.pickles import read_record
from regcli.io.text import decode
from regcli.jobs.chunks.cameras import vggt_cameras

DA3 = "da3"
VGGT = "vggt"

_CHUNK_FOLDER = "_tmp_results_unaligned"
_LOOP_FOLDER = "_tmp_results_loop"
_CHUNK_NAME = re.compile(r"chunk_([0-9]+)\.np[yz]")
_LOOP_NAME = re.compile(r"loop_([0-9]+)_([0-9]+)_([0-9]+)_([0-9]+)\.np[yz]")
# The values of --model that a run's YAML stands for: DA3's setting, and VGGT-Long's.
_MODEL_SETTINGS = {
    "align_method": {"sim3": "sim3", "se3": "se3", "scale+se3": "scale+se3"},
    "using_sim3": {
        **dict.fromkeys(("true", "yes", "on", "1"), "sim3"),
        **dict.fromkeys(("false", "no", "off", "0"), "se3"),
    },
}
_ANY = -1  # in a shape: any size

Lookup = Callable[[str], Any]  # a file's value for a key, or None


class LoopFile(NamedTuple):
    """One inference over two distant stretches of the video."""

    path: str
    halves: tuple[range, range]  # those stretches, as frames of the whole run


@dataclass(frozen=True)
class RunFolder:
    path: Path
    chunks: list[str]
    loops: list[LoopFile]
    overlap: int | None  # as the run's YAML states it
    models: list[str]  # all that its YAML files state

    @property
    def files(self) -> list[str]:
        return [*self.chunks, *(loop.path for loop in self.loops)]


def find_run(path: PathLike) -> RunFolder:
    """`path` is a run's output folder, its folder of unaligned chunks, or any folder of chunks."""
    folder = Path(path)
    with about(path):
        try:
            if not folder.is_dir():
                raise InputError(
                    "no such folder; name the output folder of a DA3-Streaming or VGGT-Long run"
                )
            if folder.resolve().name == _CHUNK_FOLDER:
                folder = folder.resolve().parent
            chunks = _numbered_files(folder, _CHUNK_FOLDER, _CHUNK_NAME)
            loops = _numbered_files(folder, _LOOP_FOLDER, _LOOP_NAME)
            settings = _settings_text(folder)
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror or error}") from None
        if not chunks:
            raise InputError(
                f"there is no {_CHUNK_FOLDER}/chunk_0.npy or .npz; a run deletes its chunks at the "
                "end, so repeat it with `delete_temp_files: False`"
            )
        for expected, (number,) in enumerate(chunks):
            if number != expected:
                raise InputError(
                    f"chunk_{expected} is missing, and chunk_{number} is there; copy the whole run"
                )
    loop_files = [
        LoopFile(file, (range(*frames[:2]), range(*frames[2:]))) for frames, file in loops.items()
    ]
    overlap, models = _stated_overlap(settings), _stated_models(settings)
    return RunFolder(folder, list(chunks.values()), loop_files, overlap, models)


def _numbered_files(
    folder: Path, subfolder: str, name: re.Pattern[str]
) -> dict[tuple[int, ...], str]:
    """The files of the subfolder, or else of the folder, ordered by the numbers in their names."""
    if (folder / subfolder).is_dir():
        folder = folder / subfolder
    files = {}
    for file in sorted(folder.iterdir()):  # an .npz sorts after its .npy, and so replaces it
        if match := name.fullmatch(file.name):
            files[tuple(map(int, match.groups()))] = str(file)
    return dict(sorted(files.items()))


def _settings_text(folder: Path) -> str:
    """The folder's YAML files, end to end."""
    files = filter(Path.is_file, folder.glob("*.y*ml"))
    return "\n".join(line for file in files for line in decode(file.read_bytes()).splitlines())


def _stated(settings: str, key: str) -> set[str]:
    """The values that the key has, at any depth, in lower case."""
    pattern = rf"""(?m)(?:^|^[^#\n]*[{{,])[ \t]*["']?{key}["']?[ \t]*:[ \t]*["']?([\w+.]+)"""
    return {value.lower() for value in re.findall(pattern, settings)}


def _stated_overlap(settings: str) -> int | None:
    """None unless exactly one count is stated."""
    counts = {
        int(word) for word in _stated(settings, "overlap") if re.fullmatch("[0-9]{1,9}", word)
    }
    return counts.pop() if len(counts) == 1 else None


def _stated_models(settings: str) -> list[str]:
    models = {
        meanings[value]
        for key, meanings in _MODEL_SETTINGS.items()
        for value in _stated(settings, key) & meanings.keys()
    }
    return sorted(models)


@dataclass(frozen=True, eq=False)
class Chunk:
    """A chunk or loop file. Its maps are views of the file, unless that is compressed."""

    path: str
    layout: str  # DA3 or VGGT
    geometry: Array  # depth (N, H, W) for DA3, points (N, H, W, 3) for VGGT-Long
    confidence: Array  # (N, H, W)
    cameras: list[Sim3]  # T_chunk_camera
    intrinsics: Array | None  # (N, 3, 3)
    images: Array | None  # (N, H, W, 3)
    mask: Array | None  # (N, H, W)
    reversed_extrinsics: bool  # they went the other way than is usual for their shape

    def __len__(self) -> int:
        return len(self.geometry)

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width of a frame."""
        return self.confidence.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return working_type(self.geometry.dtype)

    @np.errstate(all="ignore")
    def points(self, frames: range) -> Array:
        """A row per pixel in the chunk's frame: NaN where there is no depth, or the mask is off."""
        points = np.empty((len(frames), *self.size, 3), self.dtype)
        for point_map, frame in zip(points, frames, strict=True):
            point_map[:] = self._unproject(frame) if self.layout == DA3 else self.geometry[frame]
            if self.mask is not None:
                point_map[self.mask[frame] == 0] = np.nan
        return points.reshape(-1, 3)

    def _unproject(self, frame: int) -> Array:
        assert self.intrinsics is not None
        camera = self.cameras[frame]
        depth = self.geometry[frame]
        height, width = self.size
        # The ray through pixel (u, v) is R K^-1 (u, v, 1).
        per_u, per_v, corner = (camera.linear @ np.linalg.inv(self.intrinsics[frame])).T
        u = np.arange(width)[:, None]
        v = np.arange(height)[:, None, None]
        points = u * per_u + (v * per_v + corner)
        points *= np.where(depth > 0, depth, np.nan)[..., None]
        points += camera.translation
        return points

    def confidences(self, frames: range) -> Array:
        return self.confidence[frames.start : frames.stop].reshape(-1)

    def colours(self, frame: int, pixels: Array) -> Array:
        """RGB bytes for flat pixel indices; grey without images. Float images run from 0 to 1."""
        if self.images is None:
            return np.full((len(pixels), 3), 128, np.uint8)
        values = self.images[frame][np.divmod(pixels, self.size[1])]
        if values.dtype.kind == "f":
            values = np.nan_to_num(values).clip(0, 1) * 255 + 0.5
        return values.astype(np.uint8)


class _Keys(NamedTuple):
    """What a project calls its arrays."""

    confidence: str
    extrinsics: str
    intrinsics: str
    images: str


_KEYS = {
    DA3: _Keys("conf", "extrinsics", "intrinsics", "processed_images"),
    VGGT: _Keys("world_points_conf", "extrinsic", "intrinsic", "images"),
}


def read_chunk(path: str) -> Chunk:
    """Reads a pickled or NPZ file. No code of a pickle is run."""
    with about(path):
        data = read_bytes(path)
        if data[:2] == b"PK":
            return _parse_chunk(path, partial(_npz_member, Archive(data)))
        return _parse_chunk(path, read_record(data).get)


def _npz_member(archive: Archive, key: str) -> Array | None:
    header = archive.headers.get(key)
    if header is None:
        return None
    if header.dtype.hasobject and not header.shape:
        return None  # numpy.savez stores `mask=None` as a pickle, which is skipped unread
    return archive.load(key)


def _parse_chunk(path: str, lookup: Lookup) -> Chunk:
    layout = VGGT
    geometry = _optional_array(lookup, "world_points", (_ANY, _ANY, _ANY, 3))
    if geometry is None:
        layout = DA3
        geometry = _required_array(lookup, "depth", (_ANY, _ANY, _ANY))
    keys = _KEYS[layout]
    count, height, width = geometry.shape[:3]
    channels_last = (count, height, width, 3)

    confidence = _required_array(lookup, keys.confidence, (count, height, width))
    extrinsics = _required_array(lookup, keys.extrinsics, (count, 3, 4), (count, 4, 4))
    read_intrinsics = _required_array if layout == DA3 else _optional_array
    intrinsics = read_intrinsics(lookup, keys.intrinsics, (count, 3, 3))
    images = _optional_array(lookup, keys.images, channels_last, (count, 3, height, width))
    if images is not None and images.shape != channels_last:
        images = np.moveaxis(images, 1, -1)
    if intrinsics is not None:
        intrinsics = intrinsics.astype(np.float64)
        if not (np.isfinite(intrinsics).all() and np.linalg.det(intrinsics).all()):
            raise InputError(
                "the intrinsics hold NaN or a focal length of 0; infer this chunk again"
            )
    cameras, reversed_extrinsics = _cameras(extrinsics, layout, geometry)
    mask = _optional_array(lookup, "mask", (count, height, width))
    return Chunk(
        path, layout, geometry, confidence, cameras, intrinsics, images, mask, reversed_extrinsics
    )


def _cameras(extrinsics: Array, layout: str, geometry: Array) -> tuple[list[Sim3], bool]:
    """T_chunk_camera, whose inverse DA3 stores, and `Chunk.reversed_extrinsics`."""
    stored = []
    for frame, matrix in enumerate(extrinsics):
        with about(f"the camera of frame {frame}"):
            stored.append(Sim3.from_matrix(matrix))
    if layout == DA3:
        return [camera.inverse() for camera in stored], False
    return vggt_cameras(stored, extrinsics.shape[1] == 3, geometry)


def _required_array(lookup: Lookup, key: str, *shapes: tuple[int, ...]) -> Array:
    array = _optional_array(lookup, key, *shapes)
    if array is None:
        raise InputError(
            f"there is no array {key!r}: a chunk has depth, conf, intrinsics and extrinsics (DA3), "
            "or world_points, world_points_conf and extrinsic (VGGT-Long); "
            f"use the files in {_CHUNK_FOLDER}"
        )
    return array


def _optional_array(lookup: Lookup, key: str, *shapes: tuple[int, ...]) -> Array | None:
    """An array of one of `shapes`. A leading batch or trailing channel axis of 1 is dropped."""
    value = lookup(key)
    if value is None:
        return None
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or value.size == 0:
        raise InputError(
            f"{key!r} is not an array of numbers, or is empty; check the step that saved it"
        )
    views = [value]
    views += [value.squeeze(axis) for axis in (0, -1) if value.ndim and value.shape[axis] == 1]
    for view in views:
        if any(_has_shape(view, shape) for shape in shapes):
            return view
    wanted = " or ".join(str(shape).replace("-1, -1, -1", "N, H, W") for shape in shapes)
    raise InputError(
        f"{key!r} has shape {value.shape}, and {wanted} is needed; check the step that saved it"
    )


def _has_shape(array: Array, shape: tuple[int, ...]) -> bool:
    if array.ndim != len(shape):
        return False
    return all(wanted in (_ANY, size) for wanted, size in zip(shape, array.shape, strict=True))
