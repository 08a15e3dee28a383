"""One chunk or loop file of DA3-Streaming or VGGT-Long, pickled or as NPZ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from regcli.core.arrays import Array, working_type
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io.files import about, read_bytes
from regcli.io.npz import Archive
from regcli.io.pickles import read_record

DA3, VGGT = "da3", "vggt"
_EXPECTED = (
    "a chunk has depth, conf, intrinsics and extrinsics (DA3), or world_points, world_points_conf and extrinsic "
    "(VGGT-Long); use the files in _tmp_results_unaligned"
)


@dataclass(frozen=True, eq=False)
class Chunk:
    """The maps are views of the file, unless it is compressed."""

    path: str
    layout: str
    geometry: Array  # depth (N, H, W) for DA3, points (N, H, W, 3) for VGGT-Long
    confidence: Array  # (N, H, W)
    cameras: list[Sim3]  # T_chunk_camera
    intrinsics: Array | None  # (N, 3, 3)
    images: Array | None  # (N, H, W, 3)
    mask: Array | None  # (N, H, W)

    def __len__(self) -> int:
        return len(self.geometry)

    @property
    def size(self) -> tuple[int, ...]:
        return self.confidence.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return working_type(self.geometry.dtype)

    @np.errstate(all="ignore")
    def points(self, frames: range) -> Array:
        """A row per pixel in the chunk's frame: NaN where there is no depth, or the mask is off."""
        points = np.empty((len(frames), *self.size, 3), self.dtype)
        for into, frame in zip(points, frames, strict=True):
            into[:] = self._unprojected(frame) if self.layout == DA3 else self.geometry[frame]
            if self.mask is not None:
                into[self.mask[frame] == 0] = np.nan
        return points.reshape(-1, 3)

    def _unprojected(self, frame: int) -> Array:
        assert self.intrinsics is not None
        camera, depth = self.cameras[frame], self.geometry[frame]
        across, down, ahead = (camera.linear @ np.linalg.inv(self.intrinsics[frame])).T
        rays = np.arange(self.size[1])[:, None] * across + (
            np.arange(self.size[0])[:, None, None] * down + ahead
        )
        rays *= np.where(depth > 0, depth, np.nan)[..., None]
        rays += camera.translation
        return rays

    def confidences(self, frames: range) -> Array:
        return self.confidence[frames.start : frames.stop].reshape(-1)

    def colours(self, frame: int, rows: Array) -> Array:
        """As bytes; grey without images. Floats run from 0 to 1."""
        if self.images is None:
            return np.full((len(rows), 3), 128, np.uint8)
        values = self.images[frame][np.divmod(rows, self.size[1])]
        if values.dtype.kind == "f":
            values = np.nan_to_num(values).clip(0, 1) * 255 + 0.5
        return values.astype(np.uint8)


def read_chunk(path: str) -> Chunk:
    with about(path):
        data = read_bytes(path)
        if data[:2] != b"PK":
            return _chunk(path, read_record(data).get)
        archive = Archive(data)

        def member(key: str) -> Array | None:
            header = archive.headers.get(key)
            # numpy.savez stores `mask=None` as a pickle, which is passed over unread.
            return (
                None
                if header is None or (header.dtype.hasobject and not header.shape)
                else archive.load(key)
            )

        return _chunk(path, member)


def _chunk(path: str, get: Callable[[str], Any]) -> Chunk:
    def array(key: str, *shapes: tuple[int, ...], needed: bool = True) -> Any:
        """-1 is any size. A leading batch axis or a trailing channel axis of 1 is dropped."""
        if (value := get(key)) is None:
            if needed:
                raise InputError(f"there is no array {key!r}: {_EXPECTED}")
            return None
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or value.size == 0:
            raise InputError(
                f"{key!r} is not an array of numbers, or is empty; check the step that saved it"
            )
        forms = [
            value,
            *(value.squeeze(axis) for axis in (0, -1) if value.ndim and value.shape[axis] == 1),
        ]
        for form in forms:
            for shape in shapes:
                if form.ndim == len(shape) and all(
                    a in (-1, b) for a, b in zip(shape, form.shape, strict=True)
                ):
                    return form
        wanted = " or ".join(str(shape).replace("-1, -1, -1", "N, H, W") for shape in shapes)
        raise InputError(
            f"{key!r} has shape {value.shape}, and {wanted} is needed; check the step that saved it"
        )

    geometry = array("world_points", (-1, -1, -1, 3), needed=False)
    vggt = geometry is not None
    geometry = geometry if vggt else array("depth", (-1, -1, -1))
    count, height, width = grid = geometry.shape[:3]
    confidence = array("world_points_conf" if vggt else "conf", grid)
    poses = array("extrinsic" if vggt else "extrinsics", (count, 3, 4), (count, 4, 4))
    intrinsics = array("intrinsic" if vggt else "intrinsics", (count, 3, 3), needed=not vggt)
    images = array(
        "images" if vggt else "processed_images",
        (*grid, 3),
        (count, 3, height, width),
        needed=False,
    )
    if intrinsics is not None:
        intrinsics = intrinsics.astype(np.float64)
        if not (np.isfinite(intrinsics).all() and np.linalg.det(intrinsics).all()):
            raise InputError(
                "the intrinsics hold NaN or a focal length of 0; infer this chunk again"
            )
    cameras = []
    for frame, pose in enumerate(poses):
        with about(f"the camera of frame {frame}"):
            camera = Sim3.from_matrix(pose)
        cameras.append(camera if vggt else camera.inverse())
    if images is not None and images.shape != (*grid, 3):
        images = np.moveaxis(images, 1, -1)
    mask = array("mask", grid, needed=False)
    return Chunk(
        path, VGGT if vggt else DA3, geometry, confidence, cameras, intrinsics, images, mask
    )
