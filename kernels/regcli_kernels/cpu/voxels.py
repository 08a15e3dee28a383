"""Normalising and moving a cloud, counting its occupied voxels, and voxel downsampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, block, fill, row, transform
from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime.cpu_loop import helper, loop, parallel_loop

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_TILE = 256  # points that `downsample` looks up together
_KEY, _SLOT = range(2)  # the rows of its scratch


@parallel_loop
def normalise(
    task: int, rows: int, points: Array, origin: Array, per_unit: float, out: Array, left_out: Array
) -> None:
    """out = (points - origin) * per_unit.

    Rows that are not finite, and rows of zeros, become NaN. A task counts the two kinds in its row
    of `left_out`.
    """
    finite = zeros = 0
    first, end = block(task, rows, len(points))
    for i in range(first, end):
        size = abs(np.float64(points[i, 0])) + abs(points[i, 1]) + abs(points[i, 2])
        finite += size < layout.HUGE
        zeros += size == 0
        for axis in range(3):
            if 0 < size < layout.HUGE:
                out[i, axis] = (points[i, axis] - origin[axis]) * per_unit
            else:
                out[i, axis] = np.nan
    left_out[task, 0] = end - first - finite
    left_out[task, 1] = zeros


@parallel_loop
def move(task: int, size: int, points: Array, pose: Array, out: Array) -> None:
    first, end = block(task, size, len(points))
    for i in range(first, end):
        out[i, 0], out[i, 1], out[i, 2] = transform(pose, row(points, i))


@helper
def _hash(key: Any) -> Any:
    """31 well-mixed bits, by two multiplications with the golden ratio."""
    bits = np.uint64(key) * _GOLDEN
    return np.int64(((bits ^ (bits >> np.uint64(32))) * _GOLDEN) >> np.uint64(33))


@helper
def _key(points: Array, i: int, per_voxel: Any) -> Any:
    """The key of point i's voxel, or -1 if it is in none."""
    x, y, z = row(points, i)
    x, y, z = np.floor(x * per_voxel), np.floor(y * per_voxel), np.floor(z * per_voxel)
    if not abs(x) + abs(y) + abs(z) < layout.KEY_MIDDLE:
        return -1
    key = np.int64(z) + layout.KEY_MIDDLE
    key = (key << layout.KEY_BITS) + np.int64(y) + layout.KEY_MIDDLE
    return (key << layout.KEY_BITS) + np.int64(x) + layout.KEY_MIDDLE


@parallel_loop
def occupy(octave: int, points: Array, stride: int, per_voxel: float, marked: Array) -> None:
    """How many slots of a bitmap the octave's occupied voxels mark.

    One point from each `stride` rows takes part, at a pseudo-random place among them.
    """
    bitmap = lanes.scratch((layout.OCTAVE_SLOTS // 64,), np.int64)
    fill(bitmap, 0)
    slots = lanes.scratch((_TILE,), np.int64)
    tile = lanes.scratch((_TILE, 3), np.float32)
    own = np.float32(per_voxel / (1 << octave))
    count = len(points) // stride
    for first in range(0, count, _TILE):
        size = min(_TILE, count - first)
        for i in range(size):
            taken = (first + i) * stride + (_hash(first + i) % stride if stride > 1 else 0)
            tile[i, 0], tile[i, 1], tile[i, 2] = row(points, taken)
        for i in range(size):
            key = _key(tile, i, own)
            slots[i] = _hash(key) & (layout.OCTAVE_SLOTS - 1) if key >= 0 else -1
        for i in range(size):
            if slots[i] >= 0:
                bitmap[np.uint64(slots[i] >> 6)] |= 1 << (slots[i] & 63)
    total = 0
    for word in bitmap:
        total += lanes.bit_count(word)
    marked[octave] = total


@loop
def downsample(
    points: Array,
    per_voxel: float,
    table: Array,
    sums: Array,
    out: Array,
    found: Array,
) -> None:
    """Each voxel's centroid, in order of first appearance.

    `found[0]` gets their number, or -1 if `out` is too short, and `found[1]` is scratch. `table`
    has a power of two of slots, each a voxel's key plus 1 and the voxel's number. It starts as
    zeros.
    """
    tile = lanes.scratch((2, _TILE), np.int64)
    mask = len(table) - 1
    count = 0
    found[0] = -1
    for first in range(0, len(points), _TILE):
        size = min(_TILE, len(points) - first)
        for i in range(size):
            tile[_KEY, i] = _key(points, first + i, np.float32(per_voxel)) + 1
            tile[_SLOT, i] = _hash(tile[_KEY, i]) & mask

        # Prefetch the slots: in a loop without branches, the cache misses overlap.
        for i in range(size):
            found[1] |= table[np.uint64(tile[_SLOT, i]), 0]

        # Probe linearly, and replace each point's slot with its voxel's number.
        for i in range(size):
            key, slot = tile[_KEY, i], tile[_SLOT, i]
            while table[slot, 0] != key and table[slot, 0]:
                slot = (slot + 1) & mask
            if table[slot, 0] != key:
                if count == len(out):
                    return
                table[slot, 0] = key
                table[slot, 1] = count
                fill(sums[count], 0)
                count += 1
            tile[_SLOT, i] = table[slot, 1]

        for i in range(size):
            if tile[_KEY, i]:
                voxel = np.uint64(tile[_SLOT, i])
                x, y, z = row(points, first + i)
                sums[voxel, 0] += x
                sums[voxel, 1] += y
                sums[voxel, 2] += z
                sums[voxel, 3] += 1
    for k in range(count):
        for axis in range(3):
            out[k, axis] = sums[k, axis] / sums[k, 3]
    found[0] = count
