"""Sums and counts over an array of distances, in which NaN stands for none."""

import triton
import triton.language as tl


@triton.jit
def totals_kernel(
    values_ptr: tl.tensor,
    count: tl.tensor,
    unit: tl.tensor,
    partials_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Multiplies the values by `unit` in place.

    Each program writes its count, sum, sum of squares and maximum.
    """
    known = tl.zeros((BLOCK,), tl.float64)
    total, squares, largest = known, known, known
    first = tl.program_id(0).to(tl.int64) * BLOCK
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        values = tl.load(values_ptr + rows, rows < count, other=float("nan"))
        values *= unit.to(values.dtype)
        tl.store(values_ptr + rows, values, rows < count)
        wide = tl.where(values == values, values, 0.0).to(tl.float64)
        known += (values == values).to(tl.float64)
        total += wide
        squares += wide * wide
        largest = tl.maximum(largest, wide)
        first += tl.num_programs(0) * BLOCK
    own_ptr = partials_ptr + 4 * tl.program_id(0)
    tl.store(own_ptr, tl.sum(known))
    tl.store(own_ptr + 1, tl.sum(total))
    tl.store(own_ptr + 2, tl.sum(squares))
    tl.store(own_ptr + 3, tl.max(largest))


@triton.jit
def below_kernel(
    values_ptr: tl.tensor,
    count: tl.tensor,
    edges_ptr: tl.tensor,
    groups: tl.tensor,
    counts_ptr: tl.tensor,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds to each edge's count the values under it. A program has one group of `EDGES`."""
    group = tl.program_id(0) % groups * EDGES + tl.arange(0, EDGES)
    edges = tl.load(edges_ptr + group)
    below = tl.zeros((EDGES, BLOCK), tl.int32)
    first = (tl.program_id(0) // groups).to(tl.int64) * BLOCK
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        values = tl.load(values_ptr + rows, rows < count, other=float("nan"))
        below += (values[None, :] < edges[:, None]).to(tl.int32)
        first += tl.num_programs(0) // groups * BLOCK
    tl.atomic_add(counts_ptr + group, tl.sum(below, 1).to(tl.int64), sem="relaxed")
