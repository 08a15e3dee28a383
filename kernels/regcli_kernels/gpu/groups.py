"""The compatibility graph around each seed match, a group grown in it, and that group's pose.

A match's shared neighbours with a seed all lie among the seed's own, so only that small subgraph is ever built.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.matches import load_matches
from regcli_kernels.gpu.moments import store_moments
from regcli_kernels.gpu.update import fit_moments
from regcli_kernels.gpu.vec3 import (
    Tuple,
    add,
    add_outer,
    apply,
    cast,
    dot,
    keep,
    own_rows,
    store3,
    store33,
    sub,
    times,
)


@triton.jit
def _compatible(one: Tuple, other: Tuple, rule: Tuple) -> tl.tensor:
    """Whether two matches keep their distance and their normals' angles. The rule is scale, tolerance, stretch."""
    u, v = sub(other[0], one[0]), sub(other[2], one[2])
    a, b = tl.sqrt(dot(u, u)), tl.sqrt(dot(v, v))
    slack = layout.ANGLE_SLACK * a * b
    return (
        (tl.abs(rule[0] * a - b) < rule[1] + rule[2] * b)
        & (b > 2.0 * rule[1])
        & (
            tl.abs(tl.abs(dot(one[1], other[1])) - tl.abs(dot(one[3], other[3])))
            < layout.ANGLE_SLACK
        )
        & (tl.abs(tl.abs(dot(one[1], u)) * b - tl.abs(dot(one[3], v)) * a) < slack)
        & (tl.abs(tl.abs(dot(other[1], u)) * b - tl.abs(dot(other[3], v)) * a) < slack)
    )


@triton.jit
def grow_kernel(
    matches_ptr: tl.tensor, count: tl.tensor, scales_ptr: tl.tensor, tolerance: tl.tensor, stretch: tl.tensor,
    lists_ptr: tl.tensor, moments_ptr: tl.tensor, MOST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program to a seed, with MOST entries of `lists` as scratch.

    The seed's first MOST compatible matches form a graph. Its best-connected members become pivots, one by one, and
    whatever is not compatible with a pivot leaves the group.
    """
    group = tl.program_id(0)
    rule, list_ptr = (
        (tl.load(scales_ptr + group), tolerance, stretch),
        lists_ptr + group.to(tl.int64) * MOST,
    )
    seed = load_matches(matches_ptr, count, group % count, count > 0)
    size, done = 0, 0
    while (done < count) & (size < MOST):
        columns = done + tl.arange(0, BLOCK)
        fits = _compatible(seed, load_matches(matches_ptr, count, columns, columns < count), rule)
        place = size + tl.cumsum(fits.to(tl.int32), 0) - 1
        tl.store(list_ptr + place, columns, fits & (place < MOST))
        size += tl.sum(fits.to(tl.int32))
        done += BLOCK
    size = tl.minimum(size, MOST)
    tl.debug_barrier()

    places = tl.arange(0, MOST)
    member = places < size
    local = load_matches(matches_ptr, count, tl.load(list_ptr + places, member, other=0), member)
    degrees, done = tl.full((MOST,), 1, tl.int32), 0
    while done < size:
        for k in tl.static_range(2):
            other = load_matches(
                matches_ptr,
                count,
                tl.load(list_ptr + done + k, done + k < size, other=0),
                done + k < size,
            )
            degrees += _compatible(other, local, rule).to(tl.int32)
        done += 2
    for _ in tl.static_range(tl.constexpr(layout.PIVOTS)):
        best = tl.max(tl.where(member, degrees * MOST + MOST - 1 - places, 0))
        pivot, found = MOST - 1 - best % MOST, best >= MOST
        chosen = load_matches(matches_ptr, count, tl.load(list_ptr + pivot, found, other=0), found)
        member &= _compatible(chosen, local, rule) | (places == pivot) | ~found
        degrees = tl.where(places == pivot, 0, degrees)

    # The moments are taken about the seed, which then adds only its weight.
    s, t = (
        cast(keep(member, sub(local[0], seed[0])), tl.float64),
        cast(keep(member, sub(local[2], seed[2])), tl.float64),
    )
    weight, zero = (
        member.to(tl.float64) + (places == 0).to(tl.float64),
        tl.zeros((MOST,), tl.float64),
    )
    cross = add_outer(((zero, zero, zero), (zero, zero, zero), (zero, zero, zero)), t, s)
    store_moments(moments_ptr + group * layout.MOMENTS, (weight, dot(s, s), dot(t, t)), s, t, cross)


@triton.jit
def fit_kernel(
    matches_ptr: tl.tensor, count: tl.tensor, moments_ptr: tl.tensor, groups: tl.tensor,
    scale_low: tl.tensor, scale_high: tl.tensor, umeyama: tl.tensor, up: tl.tensor, poses_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A pose per group, or NaN. `poses` has room for whole blocks."""
    rows = own_rows(BLOCK)
    group = tl.minimum(rows, groups - 1)
    linear, scale, s, t, _, _, determined = fit_moments(
        moments_ptr + group * layout.MOMENTS, scale_low, scale_high, umeyama, up
    )
    seed = load_matches(matches_ptr, count, group % count, group >= 0)
    shift = sub(add(t, cast(seed[2], tl.float64)), apply(linear, add(s, cast(seed[0], tl.float64))))
    determined &= tl.load(moments_ptr + group * layout.MOMENTS + layout.WEIGHT) >= 3
    poison, out = (
        tl.where(determined, 1.0, float("nan")).to(tl.float64),
        poses_ptr + rows * layout.POSE,
    )
    store33(out, (times(linear[0], poison), times(linear[1], poison), times(linear[2], poison)))
    store3(out + layout.SHIFT, times(shift, poison))
    tl.store(out + layout.POSE_SCALE, scale * poison)
