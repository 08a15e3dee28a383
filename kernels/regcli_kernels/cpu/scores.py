"""Scoring poses on the CPU: the twin of `gpu/scores.py`."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import Grid, nearest
from regcli_kernels.cpu.vec3 import Array, column, dot, moved, row, sub, turned
from regcli_kernels.runtime.cpu_loop import loop


@loop
def agreeing(matches: Array, poses: Array, radius: float, flags: Array, counts: Array) -> None:
    """The matches that each pose brings within `radius`, with their normals (if any) along each other.

    `flags` has a row per pose, or one row as scratch.
    """
    limit = np.float32(radius * radius)
    for k in range(len(poses)):
        pose, own, total = poses[k], flags[min(k, len(flags) - 1)], np.int32(0)
        a, b, c = (
            (pose[0], pose[1], pose[2]),
            (pose[3], pose[4], pose[5]),
            (pose[6], pose[7], pose[8]),
        )
        shift, least = (
            (pose[9], pose[10], pose[11]),
            np.float32(layout.AGREEING_COSINE) * pose[layout.POSE_SCALE],
        )
        for j in range(matches.shape[1] if pose[layout.POSE_SCALE] > 0 else 0):
            p, n, m = column(matches, 0, j), column(matches, 3, j), column(matches, 9, j)
            error = sub((dot(a, p), dot(b, p), dot(c, p)), sub(column(matches, 6, j), shift))
            along = abs(dot((dot(a, n), dot(b, n), dot(c, n)), m)) >= least * dot(m, m)
            own[j] = (dot(error, error) < limit) & along
            total += own[j]
        counts[k] = total


@loop
def contact(
    points: Array, normals: Array, nonplanarity: Array, stride: int, pose: Array,
    target_normals: Array, grid: Grid, voxel: float, sums: Array,
) -> None:  # fmt: skip
    """Adds the `layout.CONTACT` sums of every `stride`-th point. `voxel` is the target's; `nonplanarity` may be empty."""
    limit = np.float32((layout.CELL_VOXELS * voxel) ** 2)
    for taken in range((len(points) + stride - 1) // stride):
        i = taken * stride
        p, n = moved(pose, row(points, i)), turned(pose, row(normals, i))
        j, squared = nearest(p, limit, grid)
        if j < 0:
            continue
        m = row(target_normals, j)
        height = dot(sub(row(grid[0], j), p), m) ** 2 / voxel**2
        aside = squared / voxel**2 - height
        if dot(n, n) * dot(m, m) > 0 and aside < 1:
            facing = abs(dot(n, m)) > layout.HIT_COSINE * pose[layout.POSE_SCALE]
            hit = max(1 - height / layout.HIT_HEIGHT**2, 0.0) * facing
            weight = nonplanarity[i] if len(nonplanarity) and aside < layout.HIT_HEIGHT**2 else 0.0
            sums[layout.COVERED] += 1
            sums[layout.HITS] += hit
            sums[layout.CONFLICTS] += height > 1
            sums[layout.NONPLANAR_HITS] += weight * hit
            sums[layout.NONPLANAR_CONFLICTS] += weight * (height > 1)
