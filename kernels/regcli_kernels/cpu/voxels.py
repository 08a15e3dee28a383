"""Normalising a cloud, counting its occupied voxels at many sizes, and voxel downsampling."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, row
from regcli_kernels.runtime.cpu_loop import helper, loop

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_TILE = 256  # points that `downsample` looks up together
_KEY, _SLOT, _PREFETCHED = range(3)  # the rows of its scratch


@loop
def normalise(points: Array, origin: Array, per_unit: float, out: Array, left_out: Array) -> None:
    """out = (points - origin) * per_unit.

    Rows that are not finite, and rows of zeros, become NaN. `left_out` counts the two kinds.
    """
    finite = zeros = 0
    for i in range(len(points)):
        size = abs(points[i, 0]) + abs(points[i, 1]) + abs(points[i, 2])
        finite += size < layout.HUGE
        zeros += size == 0
        for axis in range(3):
            if 0 < size < layout.HUGE:
                out[i, axis] = (points[i, axis] - origin[axis]) * per_unit
            else:
                out[i, axis] = np.nan
    left_out[0] = len(points) - finite
    left_out[1] = zeros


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


@loop
def pick(points: Array, stride: int, sample: Array) -> None:
    """One point from each `stride` rows, at a pseudo-random place among them."""
    for i in range(len(sample)):
        sample[i, 0], sample[i, 1], sample[i, 2] = row(points, i * stride + _hash(i) % stride)


@loop
def occupy(points: Array, per_voxel: np.float32, marks: Array) -> None:
    """Mark each point's voxel in a bitmap of `layout.OCTAVE_SLOTS`."""
    for i in range(len(points)):
        key = _key(points, i, per_voxel)
        if key >= 0:
            marks[_hash(key) & (layout.OCTAVE_SLOTS - 1)] = True


def scratch() -> Array:
    """The tile of `downsample`."""
    return np.empty((3, _TILE), np.int64)


@loop
def downsample(
    points: Array,
    per_voxel: float,
    table: Array,
    sums: Array,
    tile: Array,
    out: Array,
    found: Array,
) -> None:
    """Each voxel's centroid, in order of first appearance.

    `found` gets their number, or -1 if `out` is too short. `table` has a power of two of slots,
    each a voxel's key plus 1 and the voxel's number. It starts as zeros, as `sums` does.
    """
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
            tile[_PREFETCHED, i] = table[np.uint64(tile[_SLOT, i]), 0]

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
