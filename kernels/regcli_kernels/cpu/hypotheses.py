"""Pose hypotheses from groups of mutually compatible correspondences, and their scores.

A group grows around a seed correspondence in the compatibility graph, and the host fits its pose.
A pose is scored by its inliers among the correspondences, and by the consistency of the surfaces.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import Grid, nearest
from regcli_kernels.cpu.vec3 import Array, column, dot, fill, rotate, row, sub, transform
from regcli_kernels.runtime.cpu_loop import helper, loop, routine

_SOURCE, _SOURCE_NORMAL, _TARGET, _TARGET_NORMAL = 0, 3, 6, 9  # rows of a `layout.MATCH` table
_SLACK = np.float32(layout.ANGLE_SLACK)


@routine
def _compatible(
    table: Array, i: int, count: int, scale: Any, tolerance: Any, stretch: Any, out: Array
) -> None:
    """Which of the first `count` correspondences are compatible with number i.

    Two are compatible if they have the same length and angles in the source and in the target.
    """
    p = column(table, _SOURCE, i)
    n = column(table, _SOURCE_NORMAL, i)
    q = column(table, _TARGET, i)
    m = column(table, _TARGET_NORMAL, i)
    for j in range(count):
        u = sub(column(table, _SOURCE, j), p)
        v = sub(column(table, _TARGET, j), q)
        other_n = column(table, _SOURCE_NORMAL, j)
        other_m = column(table, _TARGET_NORMAL, j)
        u_length = np.sqrt(dot(u, u))
        v_length = np.sqrt(dot(v, v))
        slack = _SLACK * u_length * v_length  # for cosines times both lengths
        out[j] = (
            (abs(scale * u_length - v_length) < tolerance + stretch * v_length)
            & (v_length > tolerance + tolerance)
            & (abs(abs(dot(n, other_n)) - abs(dot(m, other_m))) < _SLACK)
            & (abs(abs(dot(n, u)) * v_length - abs(dot(m, v)) * u_length) < slack)
            & (abs(abs(dot(other_n, u)) * v_length - abs(dot(other_m, v)) * u_length) < slack)
        )


@helper
def _add_moments(table: Array, j: int, sums: Array) -> None:
    s = column(table, _SOURCE, j)
    t = column(table, _TARGET, j)
    sums[layout.WEIGHT] += 1
    sums[layout.SOURCE_SQUARES] += dot(s, s)
    sums[layout.TARGET_SQUARES] += dot(t, t)
    for axis in range(3):
        sums[layout.SOURCE_SUM + axis] += s[axis]
        sums[layout.TARGET_SUM + axis] += t[axis]
        for other in range(3):
            sums[layout.CROSS + 3 * axis + other] += t[axis] * s[other]


def scratch(count: int, max_size: int) -> tuple[Array, ...]:
    """What `grow` needs for `count` correspondences and groups of up to `max_size`."""
    listed = np.empty((layout.MATCH, max_size), np.float32)
    fits = np.empty(count, np.int32)
    degrees = np.empty(max_size, np.int32)
    member = np.empty(max_size, np.int32)
    return listed, fits, degrees, member


@loop
def grow(
    table: Array,
    seeds: Array,
    scales: Array,
    tolerance: float,
    stretch: float,
    scratch: tuple[Array, ...],
    moments: Array,
) -> None:
    """Add the `layout.MOMENTS` of the group around each seed to its row of `moments`.

    The seed's first `max_size` compatible correspondences form a graph. Its best-connected members
    become pivots, one by one, and whatever is not compatible with a pivot leaves the group.
    """
    listed, fits, degrees, member = scratch
    count = len(fits)
    max_size = len(member)
    tolerance32 = np.float32(tolerance)
    stretch32 = np.float32(stretch)
    for group in range(len(seeds)):
        # List the seed's neighbours.
        _compatible(table, seeds[group], count, scales[group], tolerance32, stretch32, fits)
        size = 0
        for j in range(count):
            if fits[j] and size < max_size:
                for k in range(layout.MATCH):
                    listed[k, size] = table[k, j]
                size += 1

        # Count their degrees within the list.
        fill(degrees, 1)
        fill(member, 1)
        for i in range(size):
            _compatible(listed, i, i, scales[group], tolerance32, stretch32, fits)
            total = np.int32(0)
            for j in range(i):
                degrees[j] += fits[j]
                total += fits[j]
            degrees[i] += total

        for _ in range(layout.PIVOTS):
            pivot = -1
            highest = 0
            for j in range(size):
                if degrees[j] * member[j] > highest:
                    pivot = j
                    highest = degrees[j]
            if pivot >= 0:
                _compatible(listed, pivot, size, scales[group], tolerance32, stretch32, fits)
                fits[pivot] = 1
                degrees[pivot] = 0
                for j in range(size):
                    member[j] &= fits[j]

        _add_moments(table, seeds[group], moments[group])
        for j in range(size):
            if member[j]:
                _add_moments(listed, j, moments[group])


@loop
def inliers(table: Array, poses: Array, radius: float, masks: Array, counts: Array) -> None:
    """The correspondences that each pose brings within `radius`, with parallel normals if any.

    `masks` has a row per pose, or one row as scratch.
    """
    limit = np.float32(radius * radius)
    for k in range(len(poses)):
        pose = poses[k]
        mask = masks[min(k, len(masks) - 1)]
        # The pose is read before the loop, in which a store to the mask might alias it.
        a = pose[0], pose[1], pose[2]
        b = pose[3], pose[4], pose[5]
        c = pose[6], pose[7], pose[8]
        shift = pose[9], pose[10], pose[11]
        least_cosine = np.float32(layout.AGREEING_COSINE) * pose[layout.POSE_SCALE]
        total = np.int32(0)
        for j in range(table.shape[1] if pose[layout.POSE_SCALE] > 0 else 0):  # none for NaN
            p = column(table, _SOURCE, j)
            n = column(table, _SOURCE_NORMAL, j)
            m = column(table, _TARGET_NORMAL, j)
            error = sub((dot(a, p), dot(b, p), dot(c, p)), sub(column(table, _TARGET, j), shift))
            parallel = abs(dot((dot(a, n), dot(b, n), dot(c, n)), m)) >= least_cosine * dot(m, m)
            mask[j] = (dot(error, error) < limit) & parallel
            total += mask[j]
        counts[k] = total


@loop
def consistency(
    points: Array,
    normals: Array,
    on_surface: Array,
    stride: int,
    pose: Array,
    target_normals: Array,
    grid: Grid,
    voxel: float,
    sums: Array,
) -> None:
    """Add the `layout.CONTACT` sums of every `stride`-th point. `voxel` is the target's."""
    limit = np.float32((layout.CELL_VOXELS * voxel) ** 2)
    for taken in range((len(points) + stride - 1) // stride):
        i = taken * stride
        p = transform(pose, row(points, i))
        n = rotate(pose, row(normals, i))
        j, squared = nearest(p, limit, grid)
        if j < 0:
            continue
        m = row(target_normals, j)
        # Squared distances in voxels, from the target point's tangent plane and its normal line.
        from_plane = dot(sub(row(grid[0], j), p), m) ** 2 / voxel**2
        from_line = squared / voxel**2 - from_plane
        if dot(n, n) * dot(m, m) > 0 and from_line < 1:
            parallel = abs(dot(n, m)) > layout.HIT_COSINE * pose[layout.POSE_SCALE]
            hit = max(1 - from_plane / layout.HIT_HEIGHT**2, 0.0) if parallel else 0.0
            conflict = 1.0 if from_plane > 1 else 0.0
            sums[layout.COVERED] += 1
            sums[layout.HITS] += on_surface[i] * hit
            sums[layout.CONFLICTS] += on_surface[i] * conflict
