"""Exclusive prefix sums of int32."""

import triton
import triton.language as tl


@triton.jit
def totals_kernel(
    values_ptr: tl.tensor, count: tl.tensor, totals_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(totals_ptr + tl.program_id(0), tl.sum(tl.load(values_ptr + at, at < count, other=0)))


@triton.jit
def sums_kernel(
    values_ptr: tl.tensor, count: tl.tensor, totals_ptr: tl.tensor, totals_per_block: tl.tensor, out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `count` + 1 sums. For a short array, the values can serve as their own totals, BLOCK to a block."""
    lanes, earlier = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64) * totals_per_block
    before, first = tl.zeros((BLOCK,), tl.int32), 0
    while first < earlier:
        before += tl.load(totals_ptr + first + lanes, first + lanes < earlier, other=0)
        first += BLOCK
    at = tl.program_id(0).to(tl.int64) * BLOCK + lanes
    values = tl.load(values_ptr + at, at < count, other=0)
    tl.store(out_ptr + at, tl.sum(before) + tl.cumsum(values, 0) - values, at <= count)
