"""Depth maps with their cameras in an NPZ, as Depth-Anything-3 exports them.

`depth` is (N, H, W) or (H, W), `intrinsics` holds a 3x3 matrix for each map, and `extrinsics` a
3x4 or 4x4 matrix from the world to each camera.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io import depth, limits
from regcli.io.files import about
from regcli.io.hints import Hints

KEY = "depth"
# DA3-Streaming's debug files: the similarity from a chunk's frame to the world. Their depth is
# already scaled by it, and their extrinsics are not.
_CHUNK_TO_WORLD = ("s", "R", "T")


def back_project(load: Callable[[str], Array], keys: Collection[str], hints: Hints) -> Cloud:
    """A point for each pixel, NaN where there is no depth. `load` gives the array of a key."""
    stored = load(KEY)
    if stored.ndim == 4 and stored.shape[-1] == 1:
        stored = stored[..., 0]
    if stored.ndim not in (2, 3) or stored.dtype.kind not in "fiu" or stored.size == 0:
        raise InputError(
            f"{KEY} is {stored.dtype} with shape {stored.shape}; expected (H, W) or (N, H, W)"
        )
    limits.check_unpacked(24 * stored.size)
    maps = stored.reshape(-1, *stored.shape[-2:])
    cameras = _cameras(load, keys, hints, maps.shape)
    poses = _poses(load, keys, len(maps))
    scale = 1.0 if stored.dtype.kind == "f" else hints.depth_scale or depth.DEFAULT_SCALE

    points = np.empty((*maps.shape, 3))
    for out, values, camera, pose in zip(points, maps, cameras, poses, strict=True):
        valid = np.isfinite(values) & (values > 0)
        if values.dtype == np.uint16:
            valid &= values != 65535
        local = depth.back_project(np.where(valid, values.astype(float) / scale, np.nan), camera)
        out[:] = local @ pose[:3, :3].T + pose[:3, 3]
    source = "`intrinsics`" if "intrinsics" in keys else "--intrinsics"
    return Cloud(
        points.reshape(-1, 3),
        format="npz",
        grid=stored.shape,
        single=bool(np.can_cast(stored.dtype, np.float32)),
        notes=tuple(depth.notes_on_camera(cameras[0], maps.shape[2], maps.shape[1], source)),
    )


def _matrices(
    array: Array, key: str, count: int, shapes: Collection[tuple[int, int]], shared: bool = False
) -> Array:
    """One matrix for each of `count` maps. If `shared`, a single one may serve them all."""
    counts = ((count,), (), (1,)) if shared or count == 1 else ((count,),)
    if array.shape[-2:] not in shapes or array.shape[:-2] not in counts:
        expected = " or ".join(str((count, *shape)) for shape in shapes)
        raise InputError(f"{key} has shape {array.shape}; expected {expected}, to match {KEY}")
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        raise InputError(f"{key} must hold finite numbers; infer or export it again")
    return np.broadcast_to(array.astype(float), (count, *array.shape[-2:]))


def _cameras(
    load: Callable[[str], Array], keys: Collection[str], hints: Hints, shape: tuple[int, ...]
) -> list[list[float]]:
    count, height, width = shape
    if "intrinsics" not in keys:
        return [depth.given_camera(hints, width, height)] * count
    matrices = _matrices(load("intrinsics"), "intrinsics", count, [(3, 3)], shared=True)
    with about("intrinsics"):
        return [depth.parse_camera(matrix)[0] for matrix in matrices]


def _poses(load: Callable[[str], Array], keys: Collection[str], count: int) -> Array:
    """From each camera to the world."""
    poses: Array = np.tile(np.eye(4), (count, 1, 1))
    if "extrinsics" not in keys:
        if count > 1:
            raise InputError(
                f"there are {count} depth maps and no `extrinsics` to put them in one frame; "
                "add the matrices from the world to each camera, or save one map to a file"
            )
        return poses
    poses[:, :3] = _matrices(load("extrinsics"), "extrinsics", count, [(3, 4), (4, 4)])[:, :3]
    if not (np.linalg.det(poses) > 0).all():
        raise InputError("extrinsics holds a matrix that is not a pose; infer or export it again")
    poses = np.linalg.inv(poses)
    if all(key in keys for key in _CHUNK_TO_WORLD):
        scale, rotation, shift = map(load, _CHUNK_TO_WORLD)
        is_numeric = all(array.dtype.kind in "fiu" for array in (scale, rotation, shift))
        if not is_numeric or (scale.size, rotation.shape, shift.size) != (1, (3, 3), 3):
            raise InputError("s, R and T must be a scale, a 3x3 rotation and a translation")
        poses[:, :3, 3] *= scale.item()
        poses[:, :3] = rotation @ poses[:, :3]
        poses[:, :3, 3] += shift.ravel()
    return poses
