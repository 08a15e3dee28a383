"""The step between two passes: add the partial moments, solve for the transform and test for convergence."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.moments import origin_near
from regcli_kernels.gpu.rotation import best_rotation, best_yaw
from regcli_kernels.gpu.vec3 import (
    Tuple,
    add,
    add_outer,
    apply,
    dot,
    inner,
    load3,
    load33,
    store3,
    store33,
    sub,
    times,
)

STRIDE = tl.constexpr(layout.MOMENTS_STRIDE)


@triton.jit
def add_partials(partials_ptr: tl.tensor, programs: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Sum the programs' rows in a fixed order. The sums go to the spare row after them, whose address is returned."""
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
def fit_moments(
    sums_ptr: tl.tensor,
    scale_low: tl.tensor,
    scale_high: tl.tensor,
    umeyama: tl.tensor,
    up: tl.tensor,
) -> Tuple:
    """The closed-form fit to one row of moments, or to a block of rows.

    Gives the linear part, the scale, both means, both variances, and whether the fit is determined.
    """
    share = 1.0 / tl.load(sums_ptr + layout.WEIGHT)
    s, t = (
        times(load3(sums_ptr + layout.SOURCE_SUM), share),
        times(load3(sums_ptr + layout.TARGET_SUM), share),
    )
    source_variance = tl.load(sums_ptr + layout.SOURCE_SQUARES) * share - dot(s, s)
    target_variance = tl.load(sums_ptr + layout.TARGET_SQUARES) * share - dot(t, t)
    per_source, per_target = tl.rsqrt(source_variance), tl.rsqrt(target_variance)
    norm = per_source * per_target
    raw = load33(sums_ptr + layout.CROSS)
    h = times(raw[0], share * norm), times(raw[1], share * norm), times(raw[2], share * norm)
    h = add_outer(h, times(t, -norm), s)
    if up < 0:
        rotation, ranked = best_rotation(h)
    else:
        rotation, ranked = best_yaw(h, up)
    scale = target_variance * norm * tl.where(umeyama != 0, inner(rotation, h), 1.0)
    scale = tl.minimum(tl.maximum(scale, scale_low), scale_high)
    linear = times(rotation[0], scale), times(rotation[1], scale), times(rotation[2], scale)
    determined = ranked & (source_variance > 0) & (target_variance > 0) & (scale > 0)
    return linear, scale, s, t, source_variance, target_variance, determined


@triton.jit
def refit_kernel(
    partials_ptr: tl.tensor, programs: tl.tensor, state_ptr: tl.tensor,
    scale_low: tl.tensor, scale_high: tl.tensor, umeyama: tl.tensor, up: tl.tensor, tolerance: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program. `up` is the axis of a yaw-only fit, or -1. A fit with no support keeps the old transform."""
    if tl.load(state_ptr + layout.STATUS) == layout.RUNNING:
        old = load33(state_ptr + layout.LINEAR)
        old_source, old_target = (
            load3(state_ptr + layout.SOURCE_CENTRE),
            load3(state_ptr + layout.TARGET_CENTRE),
        )
        steps = tl.load(state_ptr + layout.STEPS)
        sums_ptr = add_partials(partials_ptr, programs, ROWS)

        weight = tl.load(sums_ptr + layout.WEIGHT)
        linear, scale, s, t, source_variance, target_variance, determined = fit_moments(
            sums_ptr, scale_low, scale_high, umeyama, up
        )
        source_centre, target_centre = (
            add(origin_near(old_source), s),
            add(origin_near(old_target), t),
        )

        turn = sub(linear[0], old[0]), sub(linear[1], old[1]), sub(linear[2], old[2])
        shift = sub(sub(target_centre, old_target), apply(old, sub(source_centre, old_source)))
        moved = inner(turn, turn) * source_variance + dot(shift, shift)
        status = tl.where(
            moved < tolerance * tolerance * target_variance, layout.CONVERGED, layout.RUNNING
        )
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
