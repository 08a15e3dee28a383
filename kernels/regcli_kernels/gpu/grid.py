"""Sorting points into the buckets of a neighbour grid; see `layout.GRID_REACH`.

A shape is (cells per unit, rows, step_y, step_z), and a grid is (points, starts, shape).
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import Tuple, Vec, load_rows, own_rows, store_rows


@triton.jit
def _whole(x: tl.tensor) -> tl.tensor:
    return tl.floor(tl.minimum(tl.maximum(x, -1073741824.0), 1073741824.0)).to(tl.int32)


@triton.jit
def cell_of(p: Vec, shape: Tuple) -> Vec:
    """x is clamped to the table, which keeps neighbours neighbours."""
    x = tl.minimum(
        tl.maximum(_whole(p[0] * shape[0]) + shape[1] // 2, layout.GRID_REACH), shape[1] - 4
    )
    return x, _whole(p[1] * shape[0]), _whole(p[2] * shape[0])


@triton.jit
def bucket_of(cell: Vec, dy: tl.tensor, dz: tl.tensor, shape: Tuple) -> tl.tensor:
    return cell[0] + (((cell[1] + dy) * shape[2] + (cell[2] + dz) * shape[3]) & (shape[1] - 1))


@triton.jit
def count_kernel(
    points_ptr: tl.tensor, count: tl.tensor, per_cell: tl.tensor, table_rows: tl.tensor, step_y: tl.tensor,
    step_z: tl.tensor, sizes_ptr: tl.tensor, tickets_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each point's ticket is its bucket (-1 for NaN) and a place within it."""
    rows, shape = own_rows(BLOCK), (per_cell, table_rows, step_y, step_z)
    p = load_rows(points_ptr, rows, rows < count)
    used, bucket = (rows < count) & (p[0] == p[0]), bucket_of(cell_of(p, shape), 0, 0, shape)
    tl.store(tickets_ptr + 2 * rows, tl.where(used, bucket, -1), rows < count)
    tl.store(
        tickets_ptr + 2 * rows + 1, tl.atomic_add(sizes_ptr + bucket, 1, used, sem="relaxed"), used
    )


@triton.jit
def _own_buckets(tickets_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> Vec:
    """This program's rows, their buckets, and which of them are in one."""
    rows = own_rows(BLOCK)
    bucket = tl.load(tickets_ptr + 2 * rows, rows < count, other=-1)
    return rows, bucket, bucket >= 0


@triton.jit
def place_kernel(
    points_ptr: tl.tensor, count: tl.tensor, tickets_ptr: tl.tensor, starts_ptr: tl.tensor, order_ptr: tl.tensor,
    out_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Put the points, and their row numbers, where their tickets say."""
    rows, bucket, used = _own_buckets(tickets_ptr, count, BLOCK)
    place = tl.load(starts_ptr + bucket, used, other=0) + tl.load(
        tickets_ptr + 2 * rows + 1, used, other=0
    )
    tl.store(order_ptr + place, rows, used)
    store_rows(out_ptr, place, load_rows(points_ptr, rows, used), used)


@triton.jit
def settle_kernel(
    points_ptr: tl.tensor, count: tl.tensor, tickets_ptr: tl.tensor, starts_ptr: tl.tensor, order_ptr: tl.tensor,
    out_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Put each bucket's points in the order of their rows, which does not depend on who won a ticket first."""
    rows, bucket, used = _own_buckets(tickets_ptr, count, BLOCK)
    place = tl.load(starts_ptr + bucket, used, other=0)
    other, last = place, tl.load(starts_ptr + bucket + 1, used, other=0)
    left = tl.max(last - other)
    while left > 0:
        for k in tl.static_range(4):
            place += (tl.load(order_ptr + other + k, other + k < last, other=2147483647) < rows).to(
                tl.int32
            )
        other += 4
        left -= 4
    store_rows(out_ptr, place, load_rows(points_ptr, rows, used), used)
