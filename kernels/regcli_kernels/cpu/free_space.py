"""A range image of what a sensor saw, and the points of another cloud that its rays pass through.

See `layout.CUBE_SIDE` and `layout.SIGHT`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, Vec, block, dot, rotate, row, sub, transform
from regcli_kernels.runtime.cpu_loop import helper, loop, parallel_loop


@helper
def _pixel(ray: Vec) -> Any:
    """The ray's pixel on the cube. The ray must not be zero."""
    x, y, z = ray
    if abs(x) >= abs(y) and abs(x) >= abs(z):
        face, depth, u, v = 0, x, y, z
    elif abs(y) >= abs(z):
        face, depth, u, v = 2, y, z, x
    else:
        face, depth, u, v = 4, z, x, y
    half = layout.CUBE_SIDE / 2
    column = min(int((u / abs(depth) + 1) * half), layout.CUBE_SIDE - 1)
    line = min(int((v / abs(depth) + 1) * half), layout.CUBE_SIDE - 1)
    return ((face + (depth < 0)) * layout.CUBE_SIDE + line) * layout.CUBE_SIDE + column


@loop
def render(points: Array, stride: int, sensor: Array, squares: Array, nearest: Array) -> None:
    """For each pixel, the row of the nearest of every `stride`-th point.

    `squares` starts as infinity and `nearest` as -1.
    """
    for taken in range(len(points) // stride):
        ray = sub(row(points, taken * stride), (sensor[0], sensor[1], sensor[2]))
        squared = dot(ray, ray)
        if 0 < squared < layout.HUGE:
            pixel = _pixel(ray)
            if squared <= squares[pixel]:
                squares[pixel] = squared
                nearest[pixel] = taken * stride


@parallel_loop
def sight(
    task: int,
    size: int,
    points: Array,
    normals: Array,
    on_surface: Array,
    stride: int,
    poses: Array,
    returns: Array,
    sensor: Array,
    nearest: Array,
    voxel: float,
    counts: Array,
) -> None:
    """The `layout.SIGHT` counts of every `stride`-th point, in (pose, part, count).

    A task takes `size` of those points, under one pose.
    """
    index, part = divmod(task, counts.shape[1])
    pose = poses[index]
    in_view = seen_through = hidden = 0
    eye = sensor[0], sensor[1], sensor[2]
    range_margin = layout.RANGE_MARGIN * voxel
    plane_margin = layout.PLANE_MARGIN * voxel * pose[layout.POSE_SCALE]
    first, end = block(part, size, (len(points) + stride - 1) // stride)
    for taken in range(first, end):
        ray = sub(transform(pose, row(points, taken * stride)), eye)
        if not dot(ray, ray) > 0:
            continue
        j = nearest[_pixel(ray)]
        if j < 0:
            continue
        measured = sub(row(returns, j), eye)
        normal = rotate(pose, row(normals, taken * stride))
        # How far the return lies beyond the point: along the ray, and across its tangent plane.
        further = np.sqrt(dot(measured, measured)) - np.sqrt(dot(ray, ray))
        across = dot(sub(measured, ray), normal)
        beyond = across if dot(ray, normal) > 0 else -across
        in_view += further >= -range_margin
        if on_surface[taken * stride] > 0:
            seen_through += (further > range_margin) & (beyond > plane_margin)
        hidden += (further < -range_margin) & (beyond < -plane_margin)
    counts[index, part, layout.IN_VIEW] = in_view
    counts[index, part, layout.SEEN_THROUGH] = seen_through
    counts[index, part, layout.HIDDEN] = hidden
