"""Voxels on the CPU: the twin of `gpu/voxels.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, row
from regcli_kernels.runtime.cpu_loop import helper, loop

TILE = 256  # points that `thin` looks up together, in int64 scratch of (3, TILE)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@loop
def normalise(points: Array, origin: Array, per_unit: float, out: Array, left_out: Array) -> None:
    """About `origin` and in units. Rows that are not finite, and rows of zeros, become NaN and are counted."""
    finite = zeros = 0
    for i in range(len(points)):
        size = abs(points[i, 0]) + abs(points[i, 1]) + abs(points[i, 2])
        finite, zeros = finite + (size < layout.HUGE), zeros + (size == 0)
        for axis in range(3):
            out[i, axis] = (
                (points[i, axis] - origin[axis]) * per_unit if 0 < size < layout.HUGE else np.nan
            )
    left_out[0], left_out[1] = len(points) - finite, zeros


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
def pick(points: Array, stride: int, sample: Array) -> None:
    """One point from each `stride`."""
    for i in range(len(sample)):
        sample[i, 0], sample[i, 1], sample[i, 2] = row(points, i * stride + _mixed(i) % stride)


@loop
def occupy(points: Array, per_voxel: np.float32, marks: Array) -> None:
    """Mark each point's voxel in a bitmap of `layout.OCTAVE_SLOTS`."""
    for i in range(len(points)):
        key = _key(points, i, per_voxel)
        if key >= 0:
            marks[_mixed(key) & (layout.OCTAVE_SLOTS - 1)] = True


@loop
def thin(
    points: Array,
    per_voxel: float,
    table: Array,
    sums: Array,
    tile: Array,
    out: Array,
    found: Array,
) -> None:
    """Each voxel's centroid, in order of first appearance. `found` gets their number, or -1 if `out` is too short.

    `table` has a power of two of slots, each a voxel's key and number, and starts as zeros, as `sums` does.
    """
    mask, count, found[0] = len(table) - 1, 0, -1
    for first in range(0, len(points), TILE):
        size = min(TILE, len(points) - first)
        for i in range(size):
            tile[0, i] = _key(points, first + i, np.float32(per_voxel)) + 1
            tile[1, i] = _mixed(tile[0, i]) & mask
        for i in range(size):  # in a loop without branches, the cache misses overlap
            tile[2, i] = table[np.uint64(tile[1, i]), 0]
        for i in range(size):
            key, slot = tile[0, i], tile[1, i]
            while table[slot, 0] != key and table[slot, 0]:
                slot = (slot + 1) & mask
            if table[slot, 0] != key:
                if count == len(out):
                    return
                table[slot, 0], table[slot, 1] = key, count
                count += 1
            tile[1, i] = table[slot, 1]
        for i in range(size):
            if tile[0, i]:
                voxel, (x, y, z) = np.uint64(tile[1, i]), row(points, first + i)
                sums[voxel, 0] += x
                sums[voxel, 1] += y
                sums[voxel, 2] += z
                sums[voxel, 3] += 1
    for k in range(count):
        for axis in range(3):
            out[k, axis] = sums[k, axis] / sums[k, 3]
    found[0] = count
