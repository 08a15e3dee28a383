"""Voxels on the CPU: the twin of `jit/voxels.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.compiled import helper, loop
from regcli_kernels.cpu.vec3 import Array, row

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@loop
def normalise(points: Array, origin: Array, per_unit: float, out: Array) -> tuple[int, int]:
    """About `origin` and in units. Rows that are not finite, and rows of zeros, become NaN and are counted."""
    finite = zeros = 0
    for i in range(len(points)):
        size = abs(points[i, 0]) + abs(points[i, 1]) + abs(points[i, 2])
        finite, zeros = finite + (size < layout.HUGE), zeros + (size == 0)
        for axis in range(3):
            out[i, axis] = (points[i, axis] - origin[axis]) * per_unit if 0 < size < layout.HUGE else np.nan
    return len(points) - finite, zeros


@helper
def _mixed(key: Any) -> Any:
    bits = np.uint64(key) * _GOLDEN
    return np.int64(((bits ^ (bits >> np.uint64(32))) * _GOLDEN) >> np.uint64(33))


@helper
def _key(points: Array, i: int, per_voxel: Any) -> Any:
    """-1 for a point in no voxel."""
    x, y, z = row(points, i)
    x, y, z = np.floor(x * per_voxel), np.floor(y * per_voxel), np.floor(z * per_voxel)
    if not abs(x) + abs(y) + abs(z) < layout.KEY_MIDDLE:
        return -1
    high = ((np.int64(z) + layout.KEY_MIDDLE) << layout.KEY_BITS) + np.int64(y) + layout.KEY_MIDDLE
    return (high << layout.KEY_BITS) + np.int64(x) + layout.KEY_MIDDLE


@loop
def occupy(points: Array, stride: int, per_voxel: float) -> Array:
    """For each octave of voxel size, the slots of its bitmap that are marked by one point from each `stride`."""
    sample = np.empty((len(points) // stride, 3), np.float32)
    for i in range(len(sample)):
        sample[i, 0], sample[i, 1], sample[i, 2] = row(points, i * stride + _mixed(i) % stride)
    counts = np.zeros(layout.OCTAVES, np.int32)
    marks = np.empty(layout.OCTAVE_SLOTS, np.uint8)
    for octave in range(layout.OCTAVES):
        marks[:] = 0
        for i in range(len(sample)):
            key = _key(sample, i, np.float32(per_voxel / (1 << octave)))
            if key >= 0:
                slot = _mixed(key) & (layout.OCTAVE_SLOTS - 1)
                counts[octave] += 1 - marks[slot]
                marks[slot] = 1
    return counts


@loop
def thin(points: Array, per_voxel: float, slots: int) -> tuple[Array, bool]:
    """Each voxel's centroid, in order of first appearance; and whether `slots`, a power of two, was enough."""
    keys, voxel_at = np.full(slots, -1, np.int64), np.empty(slots, np.int32)
    sums, count = np.zeros((slots // 2, 4)), 0
    for i in range(len(points)):
        key = _key(points, i, np.float32(per_voxel))
        if key < 0:
            continue
        slot = _mixed(key) & (slots - 1)
        while keys[slot] != key and keys[slot] >= 0:
            slot = (slot + 1) & (slots - 1)
        if keys[slot] < 0:
            if count == len(sums):
                return np.empty((0, 3), np.float32), False
            keys[slot], voxel_at[slot] = key, count
            count += 1
        voxel = voxel_at[slot]
        for axis in range(3):
            sums[voxel, axis] += points[i, axis]
        sums[voxel, 3] += 1
    centroids = np.empty((count, 3), np.float32)
    for voxel in range(count):
        for axis in range(3):
            centroids[voxel, axis] = sums[voxel, axis] / sums[voxel, 3]
    return centroids, True
