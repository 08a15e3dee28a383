"""The fused ICP pass on the CPU: the twin of `gpu/icp.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import Grid, nearest
from regcli_kernels.cpu.tiles import aligned
from regcli_kernels.cpu.vec3 import (
    Array,
    Vec,
    add_times,
    cross,
    dot,
    moved,
    row,
    sub,
    times,
    turned,
)
from regcli_kernels.runtime.cpu_loop import helper, loop

_TILE = 256


@helper
def _metric(n: Vec, m: Vec, method: int) -> tuple[Vec, Vec, Any, Any, Any]:
    """W = a u u^T + b v v^T + c I, as (u, v, a, b, c). GICP's a and b come from inverting the summed covariances."""
    if method == layout.POINT:
        return n, m, 0.0, 0.0, 1.0
    if method == layout.PLANE:
        return n, m, 0.0, 1.0, 0.0
    u, v, cosine = add_times(n, m, 1.0), add_times(n, m, -1.0), dot(n, m)
    if method == layout.CROSSED:
        return u, v, cosine / 4, -cosine / 4, 0.0
    flat = 1.0 - layout.THINNESS
    share = layout.THINNESS * flat / 2
    return (
        u,
        v,
        share / (2 - flat * (1 + cosine)),
        share / (2 - flat * (1 - cosine)),
        layout.TANGENT_WEIGHT,
    )


@helper
def _robust_weight(loss: int, u: Any) -> Any:
    if loss == layout.TUKEY:
        return max(1.0 - u, 0.0) ** 2
    if loss == layout.HUBER:
        return 1 / np.sqrt(max(u, 1.0))
    return 1.0 if loss == layout.L2 else 1 / ((1.0 + u) * (1.0 + u if loss == layout.GM else 1.0))


@helper
def _add_products(rows: Array, size: int, sums: Array) -> None:
    at = 0
    for r in range(
        len(rows) - 1
    ):  # not a constant, or LLVM would write out a copy of the inner loop for each
        for s in range(r, len(rows) - 1):
            total = np.float32(0)
            for k in range(size):
                total += rows[r, k] * rows[s, k] * rows[8, k]
            sums[at] += total
            at += 1


def scratch() -> Array:
    return aligned(9 * 5 * _TILE, np.float32).reshape(9, -1)


@loop
def accumulate(
    points: Array, normals: Array, stride: int, pose: Array,
    target_normals: Array, grid: Grid, reach: float, method: int, loss: int, width_share: float,
    rows: Array, sums: Array,
) -> None:  # fmt: skip
    """Adds the `layout.ICP_SUMS` of every `stride`-th source point. `rows` is `scratch`."""
    limit, per_width = np.float32(reach * reach), 1 / (width_share * pose[layout.WIDTH]) ** 2
    count = (len(points) + stride - 1) // stride
    for start in range(0, count, _TILE):
        size = 0
        for taken in range(start, min(start + _TILE, count)):
            i = taken * stride
            p = moved(pose, row(points, i))
            j, _ = nearest(p, limit, grid)
            if j < 0:
                continue
            error, arm = sub(row(grid[0], j), p), turned(pose, row(points, i))
            n = times(turned(pose, row(normals, i)), 1 / pose[layout.POSE_SCALE])
            u, v, a, b, c = _metric(n, times(row(target_normals, j), 1.0), method)
            squared = a * dot(u, error) ** 2 + b * dot(v, error) ** 2 + c * dot(error, error)
            weight = _robust_weight(loss, squared * per_width)
            sums[layout.ICP_WEIGHT] += weight * (a * dot(u, u) + b * dot(v, v) + c)
            middle = add_times(arm, error, 0.5)
            for direction, share in (
                (u, a),
                (v, b),
                ((1.0, 0.0, 0.0), c),
                ((0.0, 1.0, 0.0), c),
                ((0.0, 0.0, 1.0), c),
            ):
                at = np.uint64(size)
                rows[0, at], rows[1, at], rows[2, at] = cross(arm, direction)
                rows[3, at], rows[4, at], rows[5, at] = direction
                rows[6, at], rows[7, at], rows[8, at] = (
                    dot(middle, direction),
                    dot(error, direction),
                    weight * share,
                )
                size += 1
        _add_products(rows, size, sums)
