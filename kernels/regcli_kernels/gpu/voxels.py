"""Voxels: counting the occupied ones at many sizes, and thinning a cloud to their centroids.

Thinning gives each voxel a slot in the table of `hashtable.py`, whose tag ends up naming the voxel's first point. Sums
are in fixed point and the output is ordered by first point, so the races for the slots leave no trace.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.hashtable import SERIAL, search
from regcli_kernels.gpu.vec3 import Vec, cast, load_rows, own_rows, select, store_rows, sub, times

FIXED_POINT, MOST_PROBES = tl.constexpr(float(1 << 26)), tl.constexpr(128)


@triton.jit
def _mixed(key: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint64) * 0x9E3779B97F4A7C15
    return (((bits ^ (bits >> 32)) * 0x9E3779B97F4A7C15) >> 33).to(tl.int64)


@triton.jit
def _key(p: Vec, per_voxel: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """And whether the point is in a voxel at all."""
    x, y, z = tl.floor(p[0] * per_voxel), tl.floor(p[1] * per_voxel), tl.floor(p[2] * per_voxel)
    high = (
        ((z.to(tl.int64) + layout.KEY_MIDDLE) << layout.KEY_BITS)
        + y.to(tl.int64)
        + layout.KEY_MIDDLE
    )
    key = (high << layout.KEY_BITS) + x.to(tl.int64) + layout.KEY_MIDDLE
    return key, tl.abs(x) + tl.abs(y) + tl.abs(z) < layout.KEY_MIDDLE


@triton.jit
def normalise_kernel(
    data_ptr: tl.tensor, count: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor, per_unit: tl.tensor,
    out_ptr: tl.tensor, left_out_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """About (x, y, z) and in units. Rows that are not finite, and rows of zeros, become NaN and are counted."""
    rows = own_rows(BLOCK)
    p = cast(load_rows(data_ptr, rows, rows < count), tl.float64)
    size, nan = (
        tl.abs(p[0]) + tl.abs(p[1]) + tl.abs(p[2]),
        tl.full((BLOCK,), float("nan"), tl.float32),
    )
    finite, moved = size < layout.HUGE, cast(times(sub(p, (x, y, z)), per_unit), tl.float32)
    store_rows(out_ptr, rows, select(finite & (size > 0), moved, (nan, nan, nan)), rows < count)
    not_finite, zeros = (
        tl.sum(tl.where(finite, 0, 1)),
        tl.sum(((size == 0) & (rows < count)).to(tl.int32)),
    )
    tl.atomic_add(left_out_ptr, not_finite, not_finite > 0, sem="relaxed")
    tl.atomic_add(left_out_ptr + 1, zeros, zeros > 0, sem="relaxed")


@triton.jit
def occupy_kernel(
    points_ptr: tl.tensor, count: tl.tensor, stride: tl.tensor, per_voxel: tl.tensor, marks_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`marks` holds a count per octave, and then their bitmaps. One point from each of `count` strides marks them."""
    at = own_rows(BLOCK)
    p = load_rows(points_ptr, at * stride + _mixed(at) % stride, at < count)
    for octave in tl.static_range(tl.constexpr(layout.OCTAVES)):
        key, inside = _key(p, per_voxel / (1 << octave))
        slot = _mixed(key) & (layout.OCTAVE_SLOTS - 1)
        word_ptr = marks_ptr + layout.OCTAVES + octave * (layout.OCTAVE_SLOTS // 32) + (slot >> 5)
        bit = (1 << (slot & 31)).to(tl.int32)
        unseen = inside & (at < count) & (tl.load(word_ptr, volatile=True) & bit == 0)
        mine = unseen & (tl.atomic_or(word_ptr, bit, unseen, sem="relaxed") & bit == 0)
        tl.atomic_add(marks_ptr + octave, tl.sum(mine.to(tl.int32)), sem="relaxed")


@triton.jit
def keys_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    per_voxel: tl.tensor,
    keys_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """-1 for a point in no voxel."""
    rows = own_rows(BLOCK)
    key, inside = _key(load_rows(points_ptr, rows, rows < count), per_voxel)
    tl.store(keys_ptr + rows, tl.where(inside, key, -1), rows < count)


@triton.jit
def claim_kernel(
    points_ptr: tl.tensor, count: tl.tensor, keys_ptr: tl.tensor, table_ptr: tl.tensor, slots: tl.tensor,
    sums_ptr: tl.tensor, slot_of_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add each point to its slot's sums: x, y, z and the count. The entry after the last says if one found no room."""
    rows = own_rows(BLOCK)
    inside = tl.load(keys_ptr + rows, rows < count, other=-1) >= 0
    table = table_ptr, (slots // 2 - 1).to(tl.int32), 2, MOST_PROBES, 0
    slot, held, tag, _ = search(table, keys_ptr, count, 1, rows, inside, True)
    tl.store(sums_ptr + 4 * slots + 0 * rows, 1, inside & (slot < 0))
    tl.store(slot_of_ptr + rows, slot, rows < count)
    tl.atomic_max(
        table_ptr + 2 * slot, tag, (slot >= 0) & (held != 0) & (tag > held), sem="relaxed"
    )
    p = load_rows(points_ptr, rows, slot >= 0)
    for axis in tl.static_range(3):
        tl.atomic_add(
            sums_ptr + 4 * slot + axis,
            tl.floor(p[axis] * FIXED_POINT + 0.5).to(tl.int64),
            slot >= 0,
            sem="relaxed",
        )
    tl.atomic_add(sums_ptr + 4 * slot + 3, 1, slot >= 0, sem="relaxed")


@triton.jit
def firsts_kernel(
    count: tl.tensor, table_ptr: tl.tensor, slots: tl.tensor, sums_ptr: tl.tensor, slot_of_ptr: tl.tensor,
    firsts_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """1 for each voxel's first point. One more entry is `slots` if the table overflowed, and else 0."""
    rows = own_rows(BLOCK)
    slot = tl.load(slot_of_ptr + rows, rows < count, other=-1).to(tl.int64)
    first = tl.load(table_ptr + 2 * slot, slot >= 0, other=0) >> SERIAL == count - rows
    overflow = tl.load(sums_ptr + 4 * slots) * slots
    tl.store(
        firsts_ptr + rows, tl.where(rows == count, overflow, first.to(tl.int64)), rows <= count
    )


@triton.jit
def centroids_kernel(
    count: tl.tensor, sums_ptr: tl.tensor, slot_of_ptr: tl.tensor, places_ptr: tl.tensor, out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`places` are the prefix sums of the firsts."""
    rows = own_rows(BLOCK)
    place = tl.load(places_ptr + rows, rows < count, other=0)
    first = tl.load(places_ptr + rows + 1, rows < count, other=0) > place
    own_ptr = sums_ptr + 4 * tl.load(slot_of_ptr + rows, first, other=0).to(tl.int64)
    share = 1.0 / (tl.load(own_ptr + 3, first, other=1).to(tl.float64) * FIXED_POINT)
    for axis in tl.static_range(3):
        total = tl.load(own_ptr + axis, first, other=0).to(tl.float64)
        tl.store(out_ptr + place.to(tl.int64) * 3 + axis, total * share, first)
