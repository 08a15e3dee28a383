"""Pose hypotheses from groups of mutually compatible correspondences, and their scores.

A group grows around a seed correspondence in the compatibility graph. A pose is scored by its
inliers among the correspondences, and by the consistency of the surfaces. A task takes several
seeds or poses through the table a tile at a time, because the table exceeds the nearest cache.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import FOUND, ROW, TILE, Grid, nearest_of_moved
from regcli_kernels.cpu.procrustes import Model, solve
from regcli_kernels.cpu.vec3 import (
    Array,
    Vec,
    block,
    column,
    dot,
    fill,
    lanes_at,
    rotate,
    row,
    sub,
)
from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime.cpu_lanes import WIDTH, Lanes
from regcli_kernels.runtime.cpu_loop import helper, parallel_loop

_SOURCE, _SOURCE_NORMAL, _TARGET, _TARGET_NORMAL = 0, 3, 6, 9  # rows of a `layout.MATCH` table
_COLUMNS = 30 * WIDTH  # of a tile; with a power of two, its rows would compete for cache lines
_LANE_BITS = 1 << np.arange(WIDTH, dtype=np.int32)

Correspondence = tuple[Vec, Vec, Vec, Vec]
Rule = tuple[Any, float, float]  # the scale, the tolerance and the stretch


@helper
def _correspondence(table: Array, j: int) -> Correspondence:
    p, n = column(table, _SOURCE, j), column(table, _SOURCE_NORMAL, j)
    return p, n, column(table, _TARGET, j), column(table, _TARGET_NORMAL, j)


@helper
def _compatible(one: Correspondence, table: Array, j: int, rule: Rule) -> Lanes:
    """Which correspondences from column j on have the same length and angles to `one` in the source
    as in the target."""
    p, n, q, m = one
    scale, tolerance, stretch = rule
    u, v = sub(lanes_at(table, _SOURCE, j), p), sub(lanes_at(table, _TARGET, j), q)
    other_n, other_m = lanes_at(table, _SOURCE_NORMAL, j), lanes_at(table, _TARGET_NORMAL, j)
    u_length, v_length = lanes.sqrt(dot(u, u)), lanes.sqrt(dot(v, v))
    slack = u_length * v_length * layout.ANGLE_SLACK  # for cosines times both lengths
    return (
        (abs(u_length * scale - v_length) < v_length * stretch + tolerance)
        & (v_length > tolerance + tolerance)
        & (abs(abs(dot(other_n, n)) - abs(dot(other_m, m))) < layout.ANGLE_SLACK)
        & (abs(abs(dot(u, n)) * v_length - abs(dot(v, m)) * u_length) < slack)
        & (abs(abs(dot(other_n, u)) * v_length - abs(dot(other_m, v)) * u_length) < slack)
    )


@helper
def _copy_tile(table: Array, first: int, tile: Array) -> int:
    """From column `first` on, and then NaN. Returns how many columns it took."""
    size = min(_COLUMNS, table.shape[1] - first)
    for k in range(len(table)):
        for j in range(size):
            tile[k, j] = table[k, np.uint64(first + j)]
        lanes.store(lanes.splat(np.nan), tile, k, size)
    return size


@helper
def _add_moments(one: Correspondence, sums: Array) -> None:
    s, _, t, _ = one
    sums[layout.WEIGHT] += 1
    for axis in range(3):
        source, target = np.float64(s[axis]), np.float64(t[axis])
        sums[layout.SOURCE_SUM + axis] += source
        sums[layout.TARGET_SUM + axis] += target
        sums[layout.SOURCE_SQUARES] += source * source
        sums[layout.TARGET_SQUARES] += target * target
        for other in range(3):
            sums[layout.CROSS + 3 * axis + other] += target * s[other]


@parallel_loop
def list_neighbours(
    task: int,
    size: int,
    table: Array,
    scales: Array,
    tolerance: float,
    stretch: float,
    lists: Array,
    counts: Array,
) -> None:
    """The first columns that are compatible with each seed. Seed k is the table's column k.

    A row of `lists` has `WIDTH` places to spare, and `counts` starts as zeros.
    """
    tile = lanes.scratch((layout.MATCH, _COLUMNS + WIDTH), np.float32)
    words = lanes.scratch((_COLUMNS // WIDTH,), np.int64)
    most = lists.shape[1] - WIDTH
    first, end = block(task, size, len(scales))
    for start in range(0, table.shape[1], _COLUMNS):
        columns = _copy_tile(table, start, tile)
        for group in range(first, end):
            seed = _correspondence(table, group % table.shape[1])
            rule = scales[group], tolerance, stretch
            count = np.int64(counts[group])
            wanted = columns * ((count < most) & (seed[0][0] == seed[0][0]))
            # A store whose place depends on a result would hold up the next loads.
            marks = 0
            for j in range(0, wanted, WIDTH):
                word = words[np.uint64(j // WIDTH)] = lanes.bits(_compatible(seed, tile, j, rule))
                marks |= (word > 0) << (j // WIDTH)
            while marks and count < most:
                place = lanes.lowest_bit(marks)
                marks &= marks - 1
                fits = (lanes.load(_LANE_BITS, 0) & words[np.uint64(place)]) > 0
                found = lanes.compress(fits, lanes.numbers() + (start + place * WIDTH))
                lanes.store(found, lists, group, count)
                count += lanes.count(fits)
            counts[group] = min(count, most)


@parallel_loop
def grow(
    task: int,
    size: int,
    table: Array,
    scales: Array,
    tolerance: float,
    stretch: float,
    lists: Array,
    counts: Array,
    model: Model,
    poses: Array,
) -> None:
    """The pose of the group around each seed, or NaN if it determines none.

    The seed's listed neighbours form a graph. Its best-connected members become pivots, one by one,
    and whatever is not compatible with a pivot leaves the group.
    """
    listed = lanes.scratch((layout.MATCH, lists.shape[1]), np.float32)
    degrees = lanes.scratch((lists.shape[1],), np.int32)  # 0 for a pivot, and -1 once it has left
    moments = lanes.scratch((layout.MOMENTS,), np.float64)
    matrices = lanes.scratch((6, 3), np.float64)
    first, end = block(task, size, len(scales))
    for group in range(first, end):
        count = np.int64(counts[group])
        rule = scales[group], tolerance, stretch
        for k in range(len(table)):
            for j in range(count):
                listed[k, j] = table[k, np.uint64(lists[group, j])]
            lanes.store(lanes.splat(np.nan), listed, k, count)

        fill(degrees, 1)
        for i in range(count):
            own, earlier = _correspondence(listed, i), 1
            for j in range(0, i, WIDTH):
                fits = _compatible(own, listed, j, rule) & (lanes.numbers() < i - j)
                before = lanes.load(degrees, j)
                lanes.store(lanes.where(fits, before + 1, before), degrees, j)
                earlier += lanes.count(fits)
            degrees[i] = earlier

        for _ in range(layout.PIVOTS):
            pivot, highest = -1, 0
            for j in range(count):
                if degrees[j] > highest:
                    pivot, highest = j, degrees[j]
            if pivot >= 0:
                own = _correspondence(listed, pivot)
                for j in range(0, count, WIDTH):
                    fits = _compatible(own, listed, j, rule)
                    lanes.store(lanes.where(fits, lanes.load(degrees, j), -1), degrees, j)
                degrees[pivot] = 0

        fill(moments, 0)
        _add_moments(_correspondence(table, group % table.shape[1]), moments)
        for j in range(count):
            if degrees[j] >= 0:
                _add_moments(_correspondence(listed, j), moments)
        if not (moments[layout.WEIGHT] >= 3 and solve(moments, model, matrices, poses[group])):
            fill(poses[group], np.nan)


@parallel_loop
def inliers(
    task: int, size: int, table: Array, poses: Array, radius: float, words: Array, counts: Array
) -> None:
    """The correspondences that each pose brings within `radius`, with parallel normals if any.

    `counts` starts as zeros. So does `words`, which unless it is empty gets a bit for each.
    """
    tile = lanes.scratch((layout.MATCH, _COLUMNS + WIDTH), np.float32)
    near = lanes.scratch((_COLUMNS // WIDTH,), np.int64)
    first, end = block(task, size, len(poses))
    for start in range(0, table.shape[1], _COLUMNS):
        columns = _copy_tile(table, start, tile)
        for k in range(first, end):
            # The pose is read before the loop, in which a store might alias it.
            pose = poses[k]
            a, b = (pose[0], pose[1], pose[2]), (pose[3], pose[4], pose[5])
            c, shift = (pose[6], pose[7], pose[8]), (pose[9], pose[10], pose[11])
            least_cosine = layout.AGREEING_COSINE * pose[layout.POSE_SCALE]
            # Few lanes are near, so their blocks are marked first, without a branch.
            marks = total = 0
            for j in range(0, columns * (least_cosine > 0), WIDTH):  # none for NaN
                p, q = lanes_at(tile, _SOURCE, j), lanes_at(tile, _TARGET, j)
                error = sub((dot(p, a), dot(p, b), dot(p, c)), sub(q, shift))
                word = near[np.uint64(j // WIDTH)] = lanes.bits(dot(error, error) < radius * radius)
                marks |= (word > 0) << (j // WIDTH)
            while marks:
                place = lanes.lowest_bit(marks)
                marks &= marks - 1
                j = place * WIDTH
                n, m = lanes_at(tile, _SOURCE_NORMAL, j), lanes_at(tile, _TARGET_NORMAL, j)
                cosine = dot((dot(n, a), dot(n, b), dot(n, c)), m)
                word = near[np.uint64(place)] & lanes.bits(abs(cosine) >= dot(m, m) * least_cosine)
                total += lanes.bit_count(word)
                if len(words):
                    words[k, (start + j) // WIDTH] = word
            counts[k] += total


@parallel_loop
def consistency(
    task: int,
    size: int,
    points: Array,
    normals: Array,
    on_surface: Array,
    stride: int,
    poses: Array,
    target_normals: Array,
    grid: Grid,
    voxel: float,
    partials: Array,
) -> None:
    """The `layout.CONTACT` sums of every `stride`-th point, in (pose, part, sum).

    A task takes `size` of those points, under one pose. `voxel` is the target's.
    """
    moved = lanes.scratch((3, TILE), np.float32)
    found = lanes.scratch((FOUND, TILE), np.int32)
    index, part = divmod(task, partials.shape[1])
    pose = poses[index]
    limit = np.float32((layout.CELL_VOXELS * voxel) ** 2)
    covered = hits = conflicts = 0.0
    first, end = block(part, size, (len(points) + stride - 1) // stride)
    for start in range(first, end, TILE):
        count = min(TILE, end - start)
        nearest_of_moved(points, (start, count, stride), pose, limit, grid, moved, found)
        for k in range(count):
            i, j = (start + k) * stride, found[ROW, k]
            if j < 0:
                continue
            n, m = rotate(pose, row(normals, i)), row(target_normals, j)
            offset = sub(column(grid[0], 0, j), column(moved, 0, k))
            # Squared distances in voxels, from the target point's tangent plane and normal line.
            from_plane = dot(offset, m) ** 2 / voxel**2
            from_line = dot(offset, offset) / voxel**2 - from_plane
            if (dot(n, n) * dot(m, m) > 0) & (from_line < 1):
                parallel = abs(dot(n, m)) > layout.HIT_COSINE * pose[layout.POSE_SCALE]
                covered += 1
                hits += on_surface[i] * parallel * max(1 - from_plane / layout.HIT_HEIGHT**2, 0.0)
                conflicts += on_surface[i] * (from_plane > 1)
    partials[index, part, layout.COVERED] = covered
    partials[index, part, layout.HITS] = hits
    partials[index, part, layout.CONFLICTS] = conflicts
