"""Residuals of paired rows: their sums and histogram, or the values themselves."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.pairs import classify, load_pairs
from regcli_kernels.gpu.vec3 import Vec, apply, cast, dot, load3, load33, sub


@triton.jit
def _residual(s: Vec, t: Vec, state_ptr: tl.tensor) -> tl.tensor:
    moved = apply(
        load33(state_ptr + layout.LINEAR),
        sub(cast(s, tl.float64), load3(state_ptr + layout.SOURCE_CENTRE)),
    )
    error = sub(sub(cast(t, tl.float64), load3(state_ptr + layout.TARGET_CENTRE)), moved)
    return tl.sqrt(dot(error, error))


@triton.jit
def tally_kernel(
    source_ptr: tl.tensor, target_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.tensor,
    source_holes: tl.tensor, target_holes: tl.tensor, state_ptr: tl.tensor, threshold: tl.tensor,
    bucket0: tl.tensor, bucket1: tl.tensor, bucket2: tl.tensor, bucket3: tl.tensor,
    partials_ptr: tl.tensor, counts_ptr: tl.tensor,
    WEIGHTED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of `layout.TALLY` sums per program, and counts: by bucket if `bucket0` is -1, else within those named."""
    zero, none = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.int32)
    sums, squares, inlier_squares, largest = zero, zero, zero, zero
    used_rows, non_finite, no_return, zero_weight, negative, inliers = (
        none,
        none,
        none,
        none,
        none,
        none,
    )
    first = tl.program_id(0).to(tl.int64) * BLOCK
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        s, t, weight = load_pairs(source_ptr, target_ptr, weights_ptr, rows, rows < count, WEIGHTED)
        cause = tl.where(rows < count, classify(s, t, weight, source_holes, target_holes), -1)
        used = cause == layout.USED
        residual = tl.where(used, _residual(s, t, state_ptr), 0.0)
        inlier = used & (residual <= threshold)
        used_rows += used.to(tl.int32)
        non_finite += (cause == layout.NON_FINITE).to(tl.int32)
        no_return += (cause == layout.NO_RETURN).to(tl.int32)
        zero_weight += (cause == layout.ZERO_WEIGHT).to(tl.int32)
        negative += (cause == layout.NEGATIVE_WEIGHT).to(tl.int32)
        inliers += inlier.to(tl.int32)
        sums += residual
        squares += residual * residual
        inlier_squares += tl.where(inlier, residual * residual, 0.0)
        largest = tl.maximum(largest, residual)

        bits = residual.to(tl.float32).to(tl.int32, bitcast=True)
        high = (bits >> 16) & 0xFFFF
        slot = tl.where(high == bucket2, 2, tl.where(high == bucket3, 3, -1))
        slot = tl.where(high == bucket0, 0, tl.where(high == bucket1, 1, slot))
        slot, key = tl.where(bucket0 < 0, 0, slot), tl.where(bucket0 < 0, high, bits & 0xFFFF)
        # A key's two bytes are swapped: atomics on one cache line queue up, and the busy keys are neighbours.
        index = slot * layout.BUCKETS + (key & 0xFF) * 256 + (key >> 8)
        tl.atomic_add(counts_ptr + index, 1, used & (slot >= 0), sem="relaxed")
        first += tl.num_programs(0) * BLOCK

    out = partials_ptr + tl.program_id(0) * layout.TALLY
    tl.store(out + layout.USED, tl.sum(used_rows))
    tl.store(out + layout.NON_FINITE, tl.sum(non_finite))
    tl.store(out + layout.NO_RETURN, tl.sum(no_return))
    tl.store(out + layout.ZERO_WEIGHT, tl.sum(zero_weight))
    tl.store(out + layout.NEGATIVE_WEIGHT, tl.sum(negative))
    tl.store(out + layout.INLIERS, tl.sum(inliers))
    tl.store(out + layout.RESIDUAL_SUM, tl.sum(sums))
    tl.store(out + layout.RESIDUAL_SQUARES, tl.sum(squares))
    tl.store(out + layout.INLIER_SQUARES, tl.sum(inlier_squares))
    tl.store(out + layout.LARGEST, tl.max(largest))


@triton.jit
def each_kernel(
    source_ptr: tl.tensor, target_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.tensor,
    source_holes: tl.tensor, target_holes: tl.tensor, state_ptr: tl.tensor, first: tl.tensor, out_ptr: tl.tensor,
    WEIGHTED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The residual of each row from `first` on, or minus the cause for which it is left out."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = first + at
    s, t, weight = load_pairs(source_ptr, target_ptr, weights_ptr, rows, rows < count, WEIGHTED)
    cause = classify(s, t, weight, source_holes, target_holes)
    tl.store(
        out_ptr + at,
        tl.where(cause == layout.USED, _residual(s, t, state_ptr), -cause),
        rows < count,
    )
