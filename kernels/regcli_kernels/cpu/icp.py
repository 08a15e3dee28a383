"""ICP for a batch of poses.

A step is two loops: `accumulate` finds the correspondences and sums the normal equations, and
`update` solves them and moves the pose. Both skip a pose that has stopped.
"""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import FOUND, ROW, TILE, Grid, nearest_of_moved
from regcli_kernels.cpu.losses import robust_weight
from regcli_kernels.cpu.vec3 import (
    Array,
    Vec,
    add_times,
    block,
    column,
    cross,
    dot,
    fill,
    lanes_at,
    put_column,
    put_lanes,
    rotate,
    row,
    sub,
    times,
)
from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime.cpu_lanes import WIDTH, Lanes
from regcli_kernels.runtime.cpu_loop import helper, parallel_loop

_KEPT = FOUND  # a further row of what the search found: the queries that have a partner
# The rows of a tile of correspondences. The arm runs from the centre of rotation to the point.
_ARM, _ERROR, _SOURCE_NORMAL, _TARGET_NORMAL, _WEIGHT, _TILE_ROWS = 0, 3, 6, 9, 12, 13
_SCALE, _COST = 6, 7  # the last two columns of [J e]

Metric = tuple[Vec, Vec, Lanes, Lanes, float]


@helper
def _metric(tile: Array, j: int, method: int) -> Metric:
    """The weight matrix W = a u u^T + b v v^T + c I of an error, as (u, v, a, b, c).

    A code without a formula gives NaN.
    """
    n, m = lanes_at(tile, _SOURCE_NORMAL, j), lanes_at(tile, _TARGET_NORMAL, j)
    zero = lanes.splat(0.0)
    if method == layout.POINT:
        return n, m, zero, zero, 1.0
    if method == layout.PLANE:
        return n, m, zero, zero + 1, 0.0
    u = add_times(n, m, 1.0)
    v = sub(n, m)
    cosine = dot(n, m)
    if method == layout.CROSSED:
        return u, v, cosine * 0.25, cosine * -0.25, 0.0
    if method == layout.GICP:
        # u and v are eigenvectors of the two surfaces' summed covariance, which gives its inverse.
        flat = 1.0 - layout.THINNESS
        share = layout.THINNESS * flat / 2
        a = share / (2 - flat * (1 + cosine))
        b = share / (2 - flat * (1 - cosine))
        return u, v, a, b, layout.TANGENT_WEIGHT
    return u, v, zero + np.nan, zero + np.nan, np.nan


@helper
def _apply_metric(metric: Metric, x: Vec) -> Vec:
    u, v, a, b, c = metric
    return add_times(add_times(times(x, c), u, a * dot(u, x)), v, b * dot(v, x))


@helper
def _add_terms(tile: Array, j: int, metric: Metric, columns: Array, sums: Array) -> None:
    """Add a correspondence to each lane of the `layout.ICP_SUMS`. `columns` is scratch.

    The scale's column is taken midway between the two points, so that shrinking the source does
    not lower the cost.
    """
    arm, error = lanes_at(tile, _ARM, j), lanes_at(tile, _ERROR, j)
    weight = lanes.load(tile, _WEIGHT, j)
    zero, one = lanes.splat(0.0), lanes.splat(1.0)
    x, y, z = arm
    turns = (zero, zero - z, y), (z, zero, zero - x), (zero - y, x, zero)
    shifts = (one, zero, zero), (zero, one, zero), (zero, zero, one)
    every = (*turns, *shifts, add_times(arm, error, 0.5), error)
    for r in range(_COST + 1):
        put_lanes(columns, 3 * r, 0, every[r])
    at = 0
    for r in range(_COST + 1):
        weighted = times(_apply_metric(metric, lanes_at(columns, 3 * r, 0)), weight)
        for s in range(r, _COST + 1):
            lanes.store(lanes.load(sums, at) + dot(weighted, lanes_at(columns, 3 * s, 0)), sums, at)
            at += WIDTH
    u, v, a, b, c = metric
    lanes.store(lanes.load(sums, at) + weight * (a * dot(u, u) + b * dot(v, v) + c), sums, at)


@parallel_loop
def accumulate(
    task: int,
    size: int,
    points: Array,
    normals: Array,
    stride: int,
    poses: Array,
    methods: Array,
    target_normals: Array,
    grid: Grid,
    max_distance: float,
    loss: int,
    delta_share: float,
    partials: Array,
) -> None:
    """The `layout.ICP_SUMS` of every `stride`-th source point, in (pose, part, sum).

    A task takes `size` of those points, under one pose and its method.
    """
    tile = lanes.scratch((_TILE_ROWS, TILE + WIDTH), np.float32)
    moved = lanes.scratch((3, TILE), np.float32)
    nearest = lanes.scratch((FOUND + 1, TILE), np.int32)
    columns = lanes.scratch((3 * (_COST + 1), WIDTH), np.float32)
    sums = lanes.scratch((layout.ICP_SUMS * WIDTH,), np.float32)
    index, part = divmod(task, partials.shape[1])
    pose, method = poses[index], methods[index]
    if pose[layout.POSE_STATUS] != layout.RUNNING:
        return
    limit = np.float32(max_distance * max_distance)
    per_delta_squared = 1 / (delta_share * pose[layout.WIDTH]) ** 2
    per_scale = 1 / pose[layout.POSE_SCALE]
    fill(sums, 0)
    first, end = block(part, size, (len(points) + stride - 1) // stride)
    for start in range(first, end, TILE):
        count = min(TILE, end - start)
        nearest_of_moved(points, (start, count, stride), pose, limit, grid, moved, nearest)
        found = 0
        for k in range(count):
            nearest[_KEPT, found] = k
            found += nearest[ROW, k] >= 0
        for at in range(found):
            k = nearest[_KEPT, at]
            i, j = (start + k) * stride, nearest[ROW, np.uint64(k)]
            put_column(tile, _ARM, at, row(points, i))
            put_column(tile, _ERROR, at, sub(column(grid[0], 0, j), column(moved, 0, k)))
            put_column(tile, _SOURCE_NORMAL, at, row(normals, i))
            put_column(tile, _TARGET_NORMAL, at, row(target_normals, j))
        for k in range(_WEIGHT):
            lanes.store(lanes.splat(0.0), tile, k, found)
        for at in range(0, found, WIDTH):
            put_lanes(tile, _ARM, at, rotate(pose, lanes_at(tile, _ARM, at)))
            n = rotate(pose, lanes_at(tile, _SOURCE_NORMAL, at))
            put_lanes(tile, _SOURCE_NORMAL, at, times(n, per_scale))
            error = lanes_at(tile, _ERROR, at)
            squared = dot(error, _apply_metric(_metric(tile, at, method), error))
            lanes.store(squared * per_delta_squared, tile, _WEIGHT, at)
        for k in range(found):
            tile[_WEIGHT, k] = robust_weight(loss, np.float64(tile[_WEIGHT, k]))
        for at in range(0, found, WIDTH):
            _add_terms(tile, at, _metric(tile, at, method), columns, sums)
    for k in range(layout.ICP_SUMS):
        partials[index, part, k] = lanes.total(lanes.load(sums, k * WIDTH))


@helper
def _entry(sums: Array, r: int, s: int) -> float:
    """Of the upper triangle."""
    return sums[np.uint64(r * (15 - r) // 2 + s)]


@helper
def _solve(system: Array) -> None:
    """Gauss-Jordan elimination of [H g]. H is positive definite, so it needs no pivoting."""
    for k in range(len(system)):
        per_pivot = 1 / system[k, k]
        for s in range(k + 1, system.shape[1]):
            scaled = system[k, s] * per_pivot
            for r in range(len(system)):
                system[r, s] -= system[r, k] * scaled
            system[k, s] = scaled


@helper
def _turned(x: Vec, v: Vec) -> Vec:
    """By the quaternion (v, 1)."""
    vx = cross(v, x)
    return add_times(x, add_times(vx, cross(v, vx), 1.0), 2 / (1 + dot(v, v)))


@helper
def _clip(x: float, bounds: tuple[float, float]) -> float:
    return min(max(x, bounds[0]), bounds[1])


@parallel_loop
def update(
    index: int,
    partials: Array,
    poses: Array,
    free: int,
    scales: tuple[float, float],
    widths: tuple[float, float],
    tolerance: float,
) -> None:
    """One damped Gauss-Newton step, the loss's next width, and the test for convergence.

    One task to a pose. Bit k of `free` says whether unknown k may change. `scales` and `widths` are
    bounds.
    """
    sums = lanes.scratch((layout.ICP_SUMS,), np.float64)
    system = lanes.scratch((layout.UNKNOWNS, _COST + 1), np.float64)
    gradient = lanes.scratch((layout.UNKNOWNS,), np.float64)
    pose = poses[index]
    if pose[layout.POSE_STATUS] != layout.RUNNING:
        return
    fill(sums, 0)
    for part in range(partials.shape[1]):
        for k in range(partials.shape[2]):
            sums[k] += partials[index, part, k]
    cost, weight = sums[layout.ICP_WEIGHT - 1], sums[layout.ICP_WEIGHT]
    rotation_trace = _entry(sums, 0, 0) + _entry(sums, 1, 1) + _entry(sums, 2, 2)
    shift_trace = _entry(sums, 3, 3) + _entry(sums, 4, 4) + _entry(sums, 5, 5)
    if not (weight >= 3 and rotation_trace > 0):
        pose[layout.POSE_STATUS] = layout.STALLED
        return

    # A held unknown keeps only its damping.
    for r in range(len(system)):
        for s in range(system.shape[1]):
            kept = (free >> r) & ((free | 1 << _COST) >> s) & 1
            system[r, s] = _entry(sums, min(r, s), max(r, s)) if kept else 0.0
        system[r, r] += layout.DAMPING * (shift_trace if 3 <= r < _SCALE else rotation_trace)
        gradient[r] = system[r, _COST]
    _solve(system)
    rotation = system[0, _COST], system[1, _COST], system[2, _COST]
    shift = system[3, _COST], system[4, _COST], system[5, _COST]
    scale, width = pose[layout.POSE_SCALE], pose[layout.WIDTH]
    new_scale = _clip(scale * (1 + _clip(system[_SCALE, _COST], (-0.1, 0.1))), scales)
    growth = new_scale / scale
    for k in range(3):
        axis = pose[k], pose[k + 3], pose[k + 6]
        pose[k], pose[k + 3], pose[k + 6] = times(_turned(axis, times(rotation, 0.5)), growth)
        pose[layout.SHIFT + k] += shift[k]
    wanted_width = _clip(layout.WIDTH_PER_RMS * np.sqrt(cost / weight), widths)
    new_width = _clip(wanted_width, (layout.WIDTH_DECAY * width, width))

    # The ratio of the traces is about the points' mean squared arm.
    squared_angle = dot(rotation, rotation) + (growth - 1) * (growth - 1)
    squared_motion = squared_angle * rotation_trace / shift_trace + dot(shift, shift)
    # As correspondences change, steps within the pose's standard error can go on for ever.
    gain = 0.0
    for r in range(len(system)):
        gain += system[r, _COST] * gradient[r] * weight
    within_noise = (gain < cost) & (pose[layout.POSE_STEPS] >= layout.PATIENCE) & (tolerance > 0)
    small_step = (squared_motion < tolerance * tolerance) | within_noise
    pose[layout.POSE_SCALE], pose[layout.WIDTH] = new_scale, new_width
    pose[layout.POSE_STEPS] += 1
    if small_step and new_width > 0.9 * width:
        pose[layout.POSE_STATUS] = layout.CONVERGED
