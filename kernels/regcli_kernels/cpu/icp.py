"""The ICP pass: transform, find the correspondences, weigh them and sum the normal equations.

The host solves them, in `regcli.backends.unpaired.gauss_newton`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import Grid, nearest
from regcli_kernels.cpu.losses import robust_weight
from regcli_kernels.cpu.vec3 import (
    Array,
    Vec,
    add_times,
    cross,
    dot,
    empty_tile,
    rotate,
    row,
    sub,
    times,
    transform,
)
from regcli_kernels.runtime.cpu_loop import helper, loop

_TILE = 256  # source points
_X, _Y, _Z = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0)


@helper
def _metric(n: Vec, m: Vec, method: int) -> tuple[Vec, Vec, Any, Any, Any]:
    """The weight matrix W = a u u^T + b v v^T + c I of an error, as (u, v, a, b, c).

    n is the source's normal and m is the target's. A code without a formula gives NaN.
    """
    if method == layout.POINT:
        return n, m, 0.0, 0.0, 1.0
    if method == layout.PLANE:
        return n, m, 0.0, 1.0, 0.0
    u = add_times(n, m, 1.0)
    v = add_times(n, m, -1.0)
    cosine = dot(n, m)
    if method == layout.CROSSED:
        return u, v, cosine / 4, -cosine / 4, 0.0
    if method == layout.GICP:
        # u and v are eigenvectors of the two surfaces' summed covariance, which gives its inverse.
        flat = 1.0 - layout.THINNESS
        share = layout.THINNESS * flat / 2
        a = share / (2 - flat * (1 + cosine))
        b = share / (2 - flat * (1 - cosine))
        return u, v, a, b, layout.TANGENT_WEIGHT
    return u, v, np.nan, np.nan, np.nan


@helper
def _add_products(terms: Array, size: int, sums: Array) -> None:
    """Add the upper triangle of the weighted products of the first `size` terms."""
    at = 0
    # With a constant as the bound, LLVM would write out a copy of the inner loop for each product.
    for r in range(len(terms) - 1):
        for s in range(r, len(terms) - 1):
            total = np.float32(0)
            for k in range(size):
                total += terms[r, k] * terms[s, k] * terms[8, k]
            sums[at] += total
            at += 1


def scratch() -> Array:
    """The terms of `accumulate`, one to a column: the eight entries of [J e], and a weight.

    W is a sum of five outer products, so a correspondence gives five terms.
    """
    return empty_tile(9 * 5 * _TILE, np.float32).reshape(9, -1)


@loop
def accumulate(
    points: Array,
    normals: Array,
    stride: int,
    pose: Array,
    target_normals: Array,
    grid: Grid,
    max_distance: float,
    method: int,
    loss: int,
    delta_share: float,
    terms: Array,
    sums: Array,
) -> None:
    """Add the `layout.ICP_SUMS` of every `stride`-th source point."""
    limit = np.float32(max_distance * max_distance)
    per_delta_squared = 1 / (delta_share * pose[layout.WIDTH]) ** 2
    count = (len(points) + stride - 1) // stride
    for start in range(0, count, _TILE):
        size = 0
        for taken in range(start, min(start + _TILE, count)):
            i = taken * stride
            p = transform(pose, row(points, i))
            j, _ = nearest(p, limit, grid)
            if j < 0:
                continue
            error = sub(row(grid[0], j), p)
            arm = rotate(pose, row(points, i))  # from the centre of rotation
            n = times(rotate(pose, row(normals, i)), 1 / pose[layout.POSE_SCALE])
            m = times(row(target_normals, j), 1.0)  # in float64
            u, v, a, b, c = _metric(n, m, method)
            squared = a * dot(u, error) ** 2 + b * dot(v, error) ** 2 + c * dot(error, error)
            weight = robust_weight(loss, squared * per_delta_squared)
            sums[layout.ICP_WEIGHT] += weight * (a * dot(u, u) + b * dot(v, v) + c)

            # The scale's column is taken midway between the two points, so that shrinking the
            # source does not lower the cost.
            middle = add_times(arm, error, 0.5)
            for direction, share in ((u, a), (v, b), (_X, c), (_Y, c), (_Z, c)):
                at = np.uint64(size)
                terms[0, at], terms[1, at], terms[2, at] = cross(arm, direction)
                terms[3, at], terms[4, at], terms[5, at] = direction
                terms[6, at] = dot(middle, direction)
                terms[7, at] = dot(error, direction)
                terms[8, at] = weight * share
                size += 1
        _add_products(terms, size, sums)
