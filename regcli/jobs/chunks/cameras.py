"""Which way the extrinsics of a chunk of point maps go.

VGGT-Long stores 4x4 T_chunk_camera, and before December 2025 stored 3x4 T_camera_chunk under the
same key. A converted file may have either in either shape, so the points have the last word.
"""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array, finite_rows, lengths
from regcli.core.sim3 import Sim3

_FRAMES, _PIXELS_A_SIDE = 6, 12  # sampled
_MIN_RATIO = 2.0  # of the errors, for the points to overrule the shape


def vggt_cameras(stored: list[Sim3], is_3x4: bool, point_maps: Array) -> tuple[list[Sim3], bool]:
    """T_chunk_camera for each frame, and whether the points overruled the shape."""
    inverted = [camera.inverse() for camera in stored]
    usual, other = (inverted, stored) if is_3x4 else (stored, inverted)
    is_overruled = _ray_error(usual, point_maps) > _MIN_RATIO * _ray_error(other, point_maps)
    return other if is_overruled else usual, is_overruled


@np.errstate(all="ignore")
def _ray_error(cameras: list[Sim3], point_maps: Array) -> float:
    """About the angle between a pixel's ray and its point, summed over some frames.

    The focal lengths are fitted, as a chunk need not have intrinsics.
    """
    count, height, width = point_maps.shape[:3]
    v, u = np.meshgrid(_spread(height, _PIXELS_A_SIDE), _spread(width, _PIXELS_A_SIDE))
    offsets = np.column_stack([u.ravel() - width / 2, v.ravel() - height / 2])
    total = 0.0
    for frame in _spread(count, _FRAMES):
        points = point_maps[frame, v.ravel(), u.ravel()]
        usable = finite_rows(points) & points.any(axis=1) & offsets.all(axis=1)
        if not usable.any():
            continue
        seen = cameras[frame].inverse().apply(points[usable])
        per_pixel = np.median(np.abs(seen[:, :2] / seen[:, 2:] / offsets[usable]), axis=0)
        rays = np.column_stack([offsets[usable] * per_pixel, np.ones(len(seen))])
        chords = rays / lengths(rays)[:, None] - seen / lengths(seen)[:, None]
        total += float(np.median(lengths(chords)))
    return total


def _spread(size: int, count: int) -> Array:
    """Up to `count` indices from the first to the last."""
    return np.linspace(0, size - 1, min(size, count)).astype(np.intp)
