"""IRLS over paired rows, and the statistics of their residuals.

A step is two launches: `accumulate_kernel` sums weighted moments in one pass over the rows, and
`refit_kernel` solves them and updates the `layout.STATE`. Both do nothing once the loop has
stopped, so the host can queue steps without waiting for their results.

Kernels that read the rows share their first seven arguments. The two `holes` flags say whether
(0, 0, 0) means "no return" in that cloud. Without WEIGHTED, `weights_ptr` is not read.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.losses import robust_weight
from regcli_kernels.gpu.procrustes import solve, store_moments
from regcli_kernels.gpu.vec3 import (
    Tuple,
    Vec,
    add,
    add_outer,
    add_times,
    apply,
    cast,
    cast33,
    dot,
    inner,
    keep,
    load3,
    load33,
    load_rows,
    own_rows,
    store3,
    store33,
    sub,
    times,
    total,
)

STRIDE = tl.constexpr(layout.MOMENTS_STRIDE)


@triton.jit
def _load_pairs(
    arrays: Tuple, rows: tl.tensor, mask: tl.tensor, WEIGHTED: tl.constexpr
) -> tuple[Vec, Vec, tl.tensor]:
    """Source points, target points and weights. A masked row has weight zero."""
    source_ptr, target_ptr, weights_ptr = arrays
    if WEIGHTED:
        weight = tl.load(weights_ptr + rows, mask, other=0.0)
    else:
        weight = mask.to(tl.float32)
    return load_rows(source_ptr, rows, mask), load_rows(target_ptr, rows, mask), weight


@triton.jit
def _classify(
    s: Vec, t: Vec, weight: tl.tensor, source_holes: tl.tensor, target_holes: tl.tensor
) -> tl.tensor:
    """`layout.USED`, or the cause for which the row is left out."""
    source_size = tl.abs(s[0]) + tl.abs(s[1]) + tl.abs(s[2])
    target_size = tl.abs(t[0]) + tl.abs(t[1]) + tl.abs(t[2])
    hole = ((source_size == 0) & (source_holes != 0)) | ((target_size == 0) & (target_holes != 0))
    cause = tl.where(weight == 0, layout.ZERO_WEIGHT, layout.USED)
    cause = tl.where(hole, layout.NO_RETURN, cause)
    finite = source_size + target_size + tl.abs(weight) < layout.HUGE
    cause = tl.where(finite, cause, layout.NON_FINITE)
    return tl.where(weight < 0, layout.NEGATIVE_WEIGHT, cause)


@triton.jit
def gather_kernel(
    values_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """out = values[rows], for an array of `width` columns."""
    at = own_rows(BLOCK)
    mask = at < count * width
    row = tl.load(rows_ptr + at // width, mask, other=0)
    tl.store(out_ptr + at, tl.load(values_ptr + row * width + at % width, mask), mask)


@triton.jit
def centre_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    count: tl.tensor,
    source_holes: tl.tensor,
    target_holes: tl.tensor,
    state_ptr: tl.tensor,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reset the state for a first fit: no transform, and centres at the mean of some usable rows.

    One program tries sets of BLOCK evenly spaced rows, until a set has a usable one.
    """
    arrays = source_ptr, target_ptr, weights_ptr
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    stride = tl.cdiv(count, BLOCK)
    zero = tl.zeros((), tl.float64)
    found = zero
    source_sum = zero, zero, zero
    target_sum = zero, zero, zero
    first = tl.zeros((), tl.int64)
    while (found == 0) & (first < stride):
        rows = lanes * stride + first
        s, t, weight = _load_pairs(arrays, rows, rows < count, WEIGHTED)
        used = _classify(s, t, weight, source_holes, target_holes) == layout.USED
        found = tl.sum(used.to(tl.float64))
        source_sum = total(keep(used, s))
        target_sum = total(keep(used, t))
        first += 1
    tl.store(state_ptr + lanes, 0.0, lanes < layout.STATE)
    tl.debug_barrier()
    per_row = 1.0 / tl.maximum(found, 1.0)
    store3(state_ptr + layout.SOURCE_CENTRE, times(source_sum, per_row))
    store3(state_ptr + layout.TARGET_CENTRE, times(target_sum, per_row))


@triton.jit
def _origin_near(centre: Vec) -> Vec:
    """The origin of the moments. Float32 holds it exactly, so both precisions subtract the same."""
    return cast(cast(centre, tl.float32), tl.float64)


@triton.jit
def accumulate_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    count: tl.tensor,
    source_holes: tl.tensor,
    target_holes: tl.tensor,
    state_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    loss: tl.tensor,
    inverse_delta: tl.tensor,
    WEIGHTED: tl.constexpr,
    SINGLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Transform each pair, weigh its residual and sum its moments, reading it once.

    Each program writes its own float64 row of `partials`. With SINGLE, a lane sums in float32.
    """
    if tl.load(state_ptr + layout.STATUS) == layout.RUNNING:
        real: tl.constexpr = tl.float32 if SINGLE else tl.float64
        arrays = source_ptr, target_ptr, weights_ptr

        # Between points taken about the origins s0 and t0, the transform is s -> a s + offset.
        linear = load33(state_ptr + layout.LINEAR)
        source_centre = load3(state_ptr + layout.SOURCE_CENTRE)
        target_centre = load3(state_ptr + layout.TARGET_CENTRE)
        source_origin = _origin_near(source_centre)
        target_origin = _origin_near(target_centre)
        target_offset = sub(target_centre, target_origin)
        source_offset = sub(source_centre, source_origin)
        offset = cast(sub(target_offset, apply(linear, source_offset)), real)
        a = cast33(linear, real)
        s0 = cast(source_origin, real)
        t0 = cast(target_origin, real)
        per_delta = inverse_delta.to(real)

        # Odd passes run backwards, to begin with the rows that the last pass left in the L2 cache.
        backwards = tl.load(state_ptr + layout.STEPS).to(tl.int32) % 2 == 1
        blocks = tl.cdiv(count, BLOCK)
        block = tl.program_id(0).to(tl.int64)
        step = tl.where(backwards, -BLOCK, BLOCK).to(tl.int64) * tl.num_programs(0)
        rows = tl.where(backwards, blocks - 1 - block, block) * BLOCK + tl.arange(0, BLOCK)

        zero = tl.zeros((BLOCK,), real)
        weight_sum, source_squares, target_squares = zero, zero, zero
        source_sum = zero, zero, zero
        target_sum = zero, zero, zero
        cross_sum = (zero, zero, zero), (zero, zero, zero), (zero, zero, zero)
        inside = rows.to(tl.uint64) < count.to(tl.uint64)  # unsigned, so negative rows fail too
        next_s, next_t, next_weight = _load_pairs(arrays, rows, inside, WEIGHTED)
        while block < blocks:
            # The next block loads while this one is summed.
            raw_s, raw_t, prior = next_s, next_t, next_weight
            block += tl.num_programs(0)
            rows += step
            inside = rows.to(tl.uint64) < count.to(tl.uint64)
            next_s, next_t, next_weight = _load_pairs(arrays, rows, inside, WEIGHTED)

            used = _classify(raw_s, raw_t, prior, source_holes, target_holes) == layout.USED
            s = sub(cast(keep(used, raw_s), real), s0)
            t = sub(cast(keep(used, raw_t), real), t0)
            error = times(sub(sub(t, offset), apply(a, s)), per_delta)
            weight = tl.where(used, prior, 0.0).to(real) * robust_weight(loss, dot(error, error))
            weighted_t = times(t, weight)
            weight_sum += weight
            source_sum = add_times(source_sum, s, weight)
            target_sum = add_times(target_sum, t, weight)
            cross_sum = add_outer(cross_sum, weighted_t, s)
            source_squares += dot(times(s, weight), s)
            target_squares += dot(weighted_t, t)

        out_ptr = partials_ptr + tl.program_id(0) * layout.MOMENTS_STRIDE
        scalars = weight_sum, source_squares, target_squares
        store_moments(out_ptr, scalars, source_sum, target_sum, cross_sum)


@triton.jit
def _add_partials(partials_ptr: tl.tensor, programs: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Sum the programs' rows, in a fixed order, into the spare row after them; return that row."""
    columns = tl.arange(0, STRIDE)
    sums = tl.zeros((ROWS, STRIDE), tl.float64)
    first = 0
    while first < programs:
        rows = first + tl.arange(0, ROWS)[:, None]
        sums += tl.load(partials_ptr + rows * STRIDE + columns[None, :], rows < programs, other=0.0)
        first += ROWS
    sums_ptr = partials_ptr + programs * STRIDE
    tl.store(sums_ptr + columns, tl.sum(sums, 0))
    tl.debug_barrier()
    return sums_ptr


@triton.jit
def refit_kernel(
    partials_ptr: tl.tensor,
    programs: tl.tensor,
    state_ptr: tl.tensor,
    scale_low: tl.tensor,
    scale_high: tl.tensor,
    umeyama: tl.tensor,
    up: tl.tensor,
    tolerance: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Add the partial moments, solve for the transform and test for convergence, in one program.

    A fit that is not determined keeps the old transform and stalls the loop.
    """
    if tl.load(state_ptr + layout.STATUS) == layout.RUNNING:
        old = load33(state_ptr + layout.LINEAR)
        old_source = load3(state_ptr + layout.SOURCE_CENTRE)
        old_target = load3(state_ptr + layout.TARGET_CENTRE)
        steps = tl.load(state_ptr + layout.STEPS)
        sums_ptr = _add_partials(partials_ptr, programs, ROWS)

        weight = tl.load(sums_ptr + layout.WEIGHT)
        model = scale_low, scale_high, umeyama, up
        linear, scale, s, t, source_variance, target_variance, determined = solve(sums_ptr, model)
        source_centre = add(_origin_near(old_source), s)
        target_centre = add(_origin_near(old_target), t)

        change = sub(linear[0], old[0]), sub(linear[1], old[1]), sub(linear[2], old[2])
        shift = sub(sub(target_centre, old_target), apply(old, sub(source_centre, old_source)))
        squared_motion = inner(change, change) * source_variance + dot(shift, shift)
        converged = squared_motion < tolerance * tolerance * target_variance
        status = tl.where(converged, layout.CONVERGED, layout.RUNNING)
        if steps == 0:
            tl.store(state_ptr + layout.FIRST_WEIGHT, weight)
        if determined:
            store33(state_ptr + layout.LINEAR, linear)
            store3(state_ptr + layout.SOURCE_CENTRE, source_centre)
            store3(state_ptr + layout.TARGET_CENTRE, target_centre)
            tl.store(state_ptr + layout.SCALE, scale)
            tl.store(state_ptr + layout.STEPS, steps + 1.0)
            tl.store(state_ptr + layout.STATUS, status)
        else:
            tl.store(state_ptr + layout.STATUS, layout.STALLED)


@triton.jit
def _residual(s: Vec, t: Vec, state_ptr: tl.tensor) -> tl.tensor:
    linear = load33(state_ptr + layout.LINEAR)
    moved = apply(linear, sub(cast(s, tl.float64), load3(state_ptr + layout.SOURCE_CENTRE)))
    error = sub(sub(cast(t, tl.float64), load3(state_ptr + layout.TARGET_CENTRE)), moved)
    return tl.sqrt(dot(error, error))


@triton.jit
def residuals_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    count: tl.tensor,
    source_holes: tl.tensor,
    target_holes: tl.tensor,
    state_ptr: tl.tensor,
    first: tl.tensor,
    out_ptr: tl.tensor,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The residual of each row from `first` on, or minus the cause for which it is left out."""
    at = own_rows(BLOCK)
    rows = first + at
    s, t, weight = _load_pairs((source_ptr, target_ptr, weights_ptr), rows, rows < count, WEIGHTED)
    cause = _classify(s, t, weight, source_holes, target_holes)
    value_ptr = out_ptr + at
    value = tl.where(cause == layout.USED, _residual(s, t, state_ptr), -cause)
    tl.store(value_ptr, value, rows < count)


@triton.jit
def tally_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    count: tl.tensor,
    source_holes: tl.tensor,
    target_holes: tl.tensor,
    state_ptr: tl.tensor,
    threshold: tl.tensor,
    bucket0: tl.tensor,
    bucket1: tl.tensor,
    bucket2: tl.tensor,
    bucket3: tl.tensor,
    partials_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write a row of `layout.TALLY` sums per program, and add to the histogram in `counts`.

    If `bucket0` is -1, that is the coarse histogram. Otherwise each bucket named gets a fine one.
    """
    arrays = source_ptr, target_ptr, weights_ptr
    zero = tl.zeros((BLOCK,), tl.float64)
    none = tl.zeros((BLOCK,), tl.int32)
    sums, squares, inlier_squares, largest = zero, zero, zero, zero
    used_rows = none
    non_finite, no_return, zero_weight, negative_weight = none, none, none, none
    inliers = none
    first = tl.program_id(0).to(tl.int64) * BLOCK
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        s, t, weight = _load_pairs(arrays, rows, rows < count, WEIGHTED)
        cause = tl.where(rows < count, _classify(s, t, weight, source_holes, target_holes), -1)
        used = cause == layout.USED
        residual = tl.where(used, _residual(s, t, state_ptr), 0.0)
        inlier = used & (residual <= threshold)
        used_rows += used.to(tl.int32)
        non_finite += (cause == layout.NON_FINITE).to(tl.int32)
        no_return += (cause == layout.NO_RETURN).to(tl.int32)
        zero_weight += (cause == layout.ZERO_WEIGHT).to(tl.int32)
        negative_weight += (cause == layout.NEGATIVE_WEIGHT).to(tl.int32)
        inliers += inlier.to(tl.int32)
        sums += residual
        squares += residual * residual
        inlier_squares += tl.where(inlier, residual * residual, 0.0)
        largest = tl.maximum(largest, residual)

        bits = residual.to(tl.float32).to(tl.int32, bitcast=True)
        bucket = (bits >> 16) & 0xFFFF
        histogram = tl.where(bucket == bucket2, 2, tl.where(bucket == bucket3, 3, -1))
        histogram = tl.where(bucket == bucket0, 0, tl.where(bucket == bucket1, 1, histogram))
        coarse = bucket0 < 0
        histogram = tl.where(coarse, 0, histogram)
        key = tl.where(coarse, bucket, bits & 0xFFFF)
        # The key's two bytes are swapped. The busy keys are neighbours, and atomics on one cache
        # line would queue up.
        index = histogram * layout.BUCKETS + (key & 0xFF) * 256 + (key >> 8)
        tl.atomic_add(counts_ptr + index, 1, used & (histogram >= 0), sem="relaxed")
        first += tl.num_programs(0) * BLOCK

    out_ptr = partials_ptr + tl.program_id(0) * layout.TALLY
    tl.store(out_ptr + layout.USED, tl.sum(used_rows))
    tl.store(out_ptr + layout.NON_FINITE, tl.sum(non_finite))
    tl.store(out_ptr + layout.NO_RETURN, tl.sum(no_return))
    tl.store(out_ptr + layout.ZERO_WEIGHT, tl.sum(zero_weight))
    tl.store(out_ptr + layout.NEGATIVE_WEIGHT, tl.sum(negative_weight))
    tl.store(out_ptr + layout.INLIERS, tl.sum(inliers))
    tl.store(out_ptr + layout.RESIDUAL_SUM, tl.sum(sums))
    tl.store(out_ptr + layout.RESIDUAL_SQUARES, tl.sum(squares))
    tl.store(out_ptr + layout.INLIER_SQUARES, tl.sum(inlier_squares))
    tl.store(out_ptr + layout.LARGEST, tl.max(largest))
