"""The fused pass of IRLS: transform, residual, robust weight and moments, reading each pair once."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.pairs import classify, load_pairs
from regcli_kernels.gpu.vec3 import (
    Mat,
    Vec,
    add_outer,
    add_times,
    apply,
    cast,
    dot,
    keep,
    load3,
    load33,
    store3,
    sub,
    times,
    total,
)


@triton.jit
def origin_near(centre: Vec) -> Vec:
    """Moments are taken about a point that float32 holds exactly, so subtracting it is the same in both precisions."""
    return cast(cast(centre, tl.float32), tl.float64)


@triton.jit
def robust_weight(loss: tl.tensor, u: tl.tensor) -> tl.tensor:
    """The IRLS weight at u = (residual / delta)^2."""
    if loss == layout.TUKEY:
        rest = tl.maximum(1.0 - u, 0.0)
        weight = rest * rest
    elif loss == layout.HUBER:
        weight = tl.rsqrt(tl.maximum(u, 1.0))
    elif loss == layout.L2:
        weight = tl.full(u.shape, 1.0, u.dtype)
    else:
        weight = 1.0 / (1.0 + u)
        weight = tl.where(loss == layout.GM, weight * weight, weight)
    return weight


@triton.jit
def _columns(a: tl.tensor, b: Vec) -> tl.tensor:
    """Four blocks side by side, in an array of (rows, 2, 2)."""
    return tl.join(tl.join(a, b[1]), tl.join(b[0], b[2]))


@triton.jit
def store_moments(
    out: tl.tensor, scalars: Vec, source_sum: Vec, target_sum: Vec, cross: Mat
) -> None:
    """Add up blocks of moments. `scalars` are the weights, the source's squares and the target's.

    The first sixteen of `layout.MOMENTS` are joined and summed at once, since each sum makes the warps wait in turn.
    """
    first, second = (
        _columns(scalars[0], source_sum),
        _columns(target_sum[0], (target_sum[1], target_sum[2], cross[0][0])),
    )
    third, fourth = (
        _columns(cross[0][1], (cross[0][2], cross[1][0], cross[1][1])),
        _columns(cross[1][2], cross[2]),
    )
    sixteen = tl.sum(tl.join(tl.join(first, third), tl.join(second, fourth)).to(tl.float64), 0)
    tl.store(out + tl.arange(0, 16), tl.reshape(tl.permute(sixteen, 2, 3, 0, 1), (16,)))
    tl.store(
        out + layout.SOURCE_SQUARES + tl.arange(0, 2),
        tl.sum(tl.join(scalars[1], scalars[2]).to(tl.float64), 0),
    )


@triton.jit
def centre_kernel(
    source_ptr: tl.tensor, target_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.tensor,
    source_holes: tl.tensor, target_holes: tl.tensor, state_ptr: tl.tensor,
    WEIGHTED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Reset the state for a first fit: no transform, and centres at the mean of some usable rows."""
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    stride = tl.cdiv(count, BLOCK)
    zero = tl.zeros((), tl.float64)
    found, source_sum, target_sum = zero, (zero, zero, zero), (zero, zero, zero)
    shift = tl.zeros((), tl.int64)
    while (found == 0) & (shift < stride):
        rows = lanes * stride + shift
        s, t, weight = load_pairs(source_ptr, target_ptr, weights_ptr, rows, rows < count, WEIGHTED)
        used = classify(s, t, weight, source_holes, target_holes) == layout.USED
        found, source_sum, target_sum = (
            tl.sum(used.to(tl.float64)),
            total(keep(used, s)),
            total(keep(used, t)),
        )
        shift += 1
    tl.store(state_ptr + lanes, 0.0, lanes < layout.STATE)
    tl.debug_barrier()
    share = 1.0 / tl.maximum(found, 1.0)
    store3(state_ptr + layout.SOURCE_CENTRE, times(source_sum, share))
    store3(state_ptr + layout.TARGET_CENTRE, times(target_sum, share))


@triton.jit
def accumulate_kernel(
    source_ptr: tl.tensor, target_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.tensor,
    source_holes: tl.tensor, target_holes: tl.tensor, state_ptr: tl.tensor, partials_ptr: tl.tensor,
    loss: tl.tensor, inverse_delta: tl.tensor,
    WEIGHTED: tl.constexpr, SINGLE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program writes its own float64 row of moments. With SINGLE, a lane's own sums are float32."""
    if tl.load(state_ptr + layout.STATUS) == layout.RUNNING:
        real: tl.constexpr = tl.float32 if SINGLE else tl.float64
        linear = load33(state_ptr + layout.LINEAR)
        source_centre, target_centre = (
            load3(state_ptr + layout.SOURCE_CENTRE),
            load3(state_ptr + layout.TARGET_CENTRE),
        )
        source_origin, target_origin = origin_near(source_centre), origin_near(target_centre)
        offset = cast(
            sub(
                sub(target_centre, target_origin), apply(linear, sub(source_centre, source_origin))
            ),
            real,
        )
        a = cast(linear[0], real), cast(linear[1], real), cast(linear[2], real)
        s0, t0, per_delta = (
            cast(source_origin, real),
            cast(target_origin, real),
            inverse_delta.to(real),
        )

        # Odd passes run backwards, to begin with the rows that the pass before left in the L2 cache.
        backwards = tl.load(state_ptr + layout.STEPS).to(tl.int32) % 2 == 1
        blocks = tl.cdiv(count, BLOCK)
        block = tl.program_id(0).to(tl.int64)
        step = tl.where(backwards, -BLOCK, BLOCK).to(tl.int64) * tl.num_programs(0)
        rows = tl.where(backwards, blocks - 1 - block, block) * BLOCK + tl.arange(0, BLOCK)

        zero = tl.zeros((BLOCK,), real)
        weight_sum, source_squares, target_squares = zero, zero, zero
        source_sum, target_sum = (zero, zero, zero), (zero, zero, zero)
        cross = (zero, zero, zero), (zero, zero, zero), (zero, zero, zero)
        inside = rows.to(tl.uint64) < count.to(tl.uint64)
        next_s, next_t, next_weight = load_pairs(
            source_ptr, target_ptr, weights_ptr, rows, inside, WEIGHTED
        )
        while block < blocks:
            raw_s, raw_t, prior = next_s, next_t, next_weight
            block += tl.num_programs(0)
            rows += step
            inside = rows.to(tl.uint64) < count.to(
                tl.uint64
            )  # the next block loads while this one is summed
            next_s, next_t, next_weight = load_pairs(
                source_ptr, target_ptr, weights_ptr, rows, inside, WEIGHTED
            )

            used = classify(raw_s, raw_t, prior, source_holes, target_holes) == layout.USED
            s, t = sub(cast(keep(used, raw_s), real), s0), sub(cast(keep(used, raw_t), real), t0)
            error = times(sub(sub(t, offset), apply(a, s)), per_delta)
            weight = tl.where(used, prior, 0.0).to(real) * robust_weight(loss, dot(error, error))
            weighted_t = times(t, weight)
            weight_sum += weight
            source_sum, target_sum = (
                add_times(source_sum, s, weight),
                add_times(target_sum, t, weight),
            )
            cross = add_outer(cross, weighted_t, s)
            source_squares += dot(times(s, weight), s)
            target_squares += dot(weighted_t, t)

        out = partials_ptr + tl.program_id(0) * layout.MOMENTS_STRIDE
        store_moments(
            out, (weight_sum, source_squares, target_squares), source_sum, target_sum, cross
        )
