"""Normalising and moving a cloud, counting its occupied voxels, and voxel downsampling.

Downsampling runs the last four kernels in order. Each voxel gets a slot in the table of
`hashtable.py`, whose tag ends up naming the voxel's first point. Sums are in fixed point and the
output is ordered by first point, so the result does not depend on who wins the race for a slot.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.hashtable import SERIAL, search
from regcli_kernels.gpu.vec3 import (
    Vec,
    cast,
    load_rows,
    own_rows,
    select,
    store_rows,
    sub,
    times,
    transform,
)

FIXED_POINT = tl.constexpr(float(1 << 26))
MAX_PROBES = tl.constexpr(128)


@triton.jit
def _hash(key: tl.tensor) -> tl.tensor:
    """31 well-mixed bits, by two multiplications with the golden ratio."""
    bits = key.to(tl.uint64) * 0x9E3779B97F4A7C15
    return (((bits ^ (bits >> 32)) * 0x9E3779B97F4A7C15) >> 33).to(tl.int64)


@triton.jit
def _key(p: Vec, per_voxel: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The key of the point's voxel, and whether the point is in a voxel at all."""
    x = tl.floor(p[0] * per_voxel)
    y = tl.floor(p[1] * per_voxel)
    z = tl.floor(p[2] * per_voxel)
    key = z.to(tl.int64) + layout.KEY_MIDDLE
    key = (key << layout.KEY_BITS) + y.to(tl.int64) + layout.KEY_MIDDLE
    key = (key << layout.KEY_BITS) + x.to(tl.int64) + layout.KEY_MIDDLE
    return key, tl.abs(x) + tl.abs(y) + tl.abs(z) < layout.KEY_MIDDLE


@triton.jit
def normalise_kernel(
    data_ptr: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    per_unit: tl.tensor,
    out_ptr: tl.tensor,
    left_out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """out = (data - (x, y, z)) * per_unit.

    Rows that are not finite, and rows of zeros, become NaN. `left_out` counts the two kinds.
    """
    rows = own_rows(BLOCK)
    p = cast(load_rows(data_ptr, rows, rows < count), tl.float64)
    size = tl.abs(p[0]) + tl.abs(p[1]) + tl.abs(p[2])
    nan = tl.full((BLOCK,), float("nan"), tl.float32)
    finite = size < layout.HUGE
    moved = cast(times(sub(p, (x, y, z)), per_unit), tl.float32)
    store_rows(out_ptr, rows, select(finite & (size > 0), moved, (nan, nan, nan)), rows < count)
    not_finite = tl.sum(tl.where(finite, 0, 1))
    zeros = tl.sum(((size == 0) & (rows < count)).to(tl.int32))
    tl.atomic_add(left_out_ptr, not_finite, not_finite > 0, sem="relaxed")
    tl.atomic_add(left_out_ptr + 1, zeros, zeros > 0, sem="relaxed")


@triton.jit
def move_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    pose_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = own_rows(BLOCK)
    moved, _ = transform(pose_ptr, load_rows(points_ptr, rows, rows < count))
    store_rows(out_ptr, rows, moved, rows < count)


@triton.jit
def occupy_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    per_voxel: tl.tensor,
    marks_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Mark the voxels of `count` points, one from each `stride` rows, at every octave.

    `marks` holds the number of bits set in each octave, and then the octaves' bitmaps.
    """
    at = own_rows(BLOCK)
    p = load_rows(points_ptr, at * stride + _hash(at) % stride, at < count)
    for octave in tl.static_range(tl.constexpr(layout.OCTAVES)):
        key, inside = _key(p, per_voxel / (1 << octave))
        slot = _hash(key) & (layout.OCTAVE_SLOTS - 1)
        word_ptr = marks_ptr + layout.OCTAVES + octave * (layout.OCTAVE_SLOTS // 32) + (slot >> 5)
        bit = (1 << (slot & 31)).to(tl.int32)
        unseen = inside & (at < count) & (tl.load(word_ptr, volatile=True) & bit == 0)
        set_here = unseen & (tl.atomic_or(word_ptr, bit, unseen, sem="relaxed") & bit == 0)
        tl.atomic_add(marks_ptr + octave, tl.sum(set_here.to(tl.int32)), sem="relaxed")


@triton.jit
def keys_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    per_voxel: tl.tensor,
    keys_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The key of each point's voxel, or -1 for a point in none."""
    rows = own_rows(BLOCK)
    key, inside = _key(load_rows(points_ptr, rows, rows < count), per_voxel)
    tl.store(keys_ptr + rows, tl.where(inside, key, -1), rows < count)


@triton.jit
def insert_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    keys_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots: tl.tensor,
    sums_ptr: tl.tensor,
    slot_of_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Add each point to its slot's four sums: x, y, z and the count.

    The entry after the last slot's sums is set if a point found no room in the table.
    """
    rows = own_rows(BLOCK)
    inside = tl.load(keys_ptr + rows, rows < count, other=-1) >= 0
    table = table_ptr, (slots // 2 - 1).to(tl.int32), 2, MAX_PROBES, 0
    slot, held, tag, _ = search(table, keys_ptr, count, 1, rows, inside, True)
    tl.store(sums_ptr + 4 * slots + 0 * rows, 1, inside & (slot < 0))
    tl.store(slot_of_ptr + rows, slot, rows < count)
    # An earlier row has a larger tag.
    tag_ptr = table_ptr + 2 * slot
    tl.atomic_max(tag_ptr, tag, (slot >= 0) & (held != 0) & (tag > held), sem="relaxed")
    p = load_rows(points_ptr, rows, slot >= 0)
    for axis in tl.static_range(3):
        sum_ptr = sums_ptr + 4 * slot + axis
        fixed = tl.floor(p[axis] * FIXED_POINT + 0.5).to(tl.int64)
        tl.atomic_add(sum_ptr, fixed, slot >= 0, sem="relaxed")
    tl.atomic_add(sums_ptr + 4 * slot + 3, 1, slot >= 0, sem="relaxed")


@triton.jit
def firsts_kernel(
    count: tl.tensor,
    table_ptr: tl.tensor,
    slots: tl.tensor,
    sums_ptr: tl.tensor,
    slot_of_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """1 for each voxel's first point, and 0 for the others.

    One more entry is `slots` if the table overflowed and else 0, so the total shows an overflow.
    """
    rows = own_rows(BLOCK)
    slot = tl.load(slot_of_ptr + rows, rows < count, other=-1).to(tl.int64)
    tag = tl.load(table_ptr + 2 * slot, slot >= 0, other=0)
    is_first = tag >> SERIAL == count - rows
    overflow = tl.load(sums_ptr + 4 * slots) * slots
    out_ptr = firsts_ptr + rows
    tl.store(out_ptr, tl.where(rows == count, overflow, is_first.to(tl.int64)), rows <= count)


@triton.jit
def centroids_kernel(
    count: tl.tensor,
    sums_ptr: tl.tensor,
    slot_of_ptr: tl.tensor,
    places_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each voxel's first point writes its centroid. `places` are the prefix sums of the firsts."""
    rows = own_rows(BLOCK)
    place = tl.load(places_ptr + rows, rows < count, other=0)
    is_first = tl.load(places_ptr + rows + 1, rows < count, other=0) > place
    own_ptr = sums_ptr + 4 * tl.load(slot_of_ptr + rows, is_first, other=0).to(tl.int64)
    per_point = 1.0 / (tl.load(own_ptr + 3, is_first, other=1).to(tl.float64) * FIXED_POINT)
    for axis in tl.static_range(3):
        total = tl.load(own_ptr + axis, is_first, other=0).to(tl.float64)
        tl.store(out_ptr + place.to(tl.int64) * 3 + axis, total * per_point, is_first)
