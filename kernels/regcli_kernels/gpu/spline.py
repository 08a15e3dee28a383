"""Piecewise polynomials: each lane finds its query's piece and evaluates it.

With one query per spline, scattered reads set the time, and a bisection of 300 knots makes about
five that miss the cache. So a lane starts with an interpolation search: it probes where evenly
spaced knots would put its query, and bisects only the range that those probes leave.
"""

import triton
import triton.language as tl

from regcli_kernels.gpu.vec3 import Tuple


@triton.jit
def _queries(count: tl.tensor, per_spline: tl.tensor, BLOCK: tl.constexpr) -> Tuple:
    """Each lane's query and spline, and the program's first and last spline.

    Spare lanes repeat the last query, so that no load or store needs a mask for them.
    """
    start = tl.program_id(0).to(tl.int64) * BLOCK
    used = tl.minimum(count - start, BLOCK).to(tl.int32)
    lane = tl.minimum(tl.arange(0, BLOCK), used - 1)
    first_spline = start // per_spline
    # A program sees only BLOCK queries, so capping at BLOCK lets the lanes divide in 32 bits.
    period = tl.minimum(per_spline, BLOCK).to(tl.int32)
    left_in_first = tl.minimum((first_spline + 1) * per_spline - start, BLOCK).to(tl.int32)
    phase = period - left_in_first
    query = start + lane
    spline = first_spline + (phase + lane) // period
    last_spline = first_spline + (phase + used - 1) // period
    return query, spline, first_spline, last_spline


@triton.jit
def _range_from_guide(
    guide_ptr: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    span: tl.tensor,
    last_piece: tl.tensor,
    GUIDE: tl.constexpr,
) -> Tuple:
    """The first of the `span` pieces among which x lies, and the knots at both ends of those.

    The guide is a coarse index that holds every `span`-th knot.
    """
    left = tl.load(guide_ptr)
    right = tl.load(guide_ptr + rows)
    low = tl.zeros(x.shape, tl.int32)
    knot = right
    for level in tl.static_range(1, GUIDE - 1):
        next_knot = tl.load(guide_ptr + (level + 1) * rows)
        passed = x >= knot
        low = tl.where(passed, level * span, low)
        left = tl.where(passed, knot, left)
        right = tl.where(passed, next_knot, right)
        knot = next_knot
    return tl.minimum(low, last_piece), left, right


@triton.jit
def _range_from_ends(
    knots_ptr: tl.tensor, first_ptr: tl.tensor, last_ptr: tl.tensor, pieces: tl.tensor
) -> Tuple:
    """Whether the knots are even enough to interpolate in, and the two end knots.

    `first_ptr` and `last_ptr` are the knots of the program's first and last spline. Evenness is
    judged on the first. If both have nearly the same ends, those serve all the splines between,
    which saves each lane reading its own.
    """
    left = tl.load(first_ptr)
    right = tl.load(first_ptr + pieces)
    third = pieces // 3
    step = (right - left) / pieces
    unevenness = tl.abs(tl.load(first_ptr + third) - left - third * step)
    unevenness += tl.abs(right - tl.load(first_ptr + pieces - third) - third * step)
    end_shift = tl.abs(tl.load(last_ptr) - left) + tl.abs(tl.load(last_ptr + pieces) - right)
    even = tl.broadcast_to(unevenness, knots_ptr.shape) < (right - left) * 0.125
    ends_differ = even & (tl.broadcast_to(end_shift, knots_ptr.shape) > 2 * step)
    own_left = tl.load(knots_ptr, ends_differ, other=0)
    own_right = tl.load(knots_ptr + pieces, ends_differ, other=0)
    return even, tl.where(ends_differ, own_left, left), tl.where(ends_differ, own_right, right)


@triton.jit
def _interpolation_search(
    knots_ptr: tl.tensor,
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    wanted: tl.tensor,
    PROBES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Narrow the pieces low..high, whose end knots are about `left` and `right`.

    Only comparisons with real knots move the bounds, so a wrong guess, even NaN, does no harm.
    """
    pieces_per_unit = (high + 1 - low).to(tl.float32) / (right - left).to(tl.float32)
    origin = low  # the index of the knot that the next guess starts from
    knot = left
    for _ in tl.static_range(PROBES):
        ahead = tl.floor((x - knot).to(tl.float32) * pieces_per_unit)
        ahead = tl.where(tl.abs(ahead) < 1e9, ahead, 0.0).to(tl.int32)
        guess = origin + tl.minimum(tl.maximum(ahead, low - origin), high - origin)
        searching = wanted & (low < high)
        start = tl.load(knots_ptr + guess, searching, other=0)
        stop = tl.load(knots_ptr + guess + 1, searching, other=0)
        reached = x >= start
        passed = x >= stop
        origin = tl.where(passed, guess + 1, guess)
        knot = tl.where(passed, stop, start)
        low = tl.where(searching & reached, tl.minimum(origin, high), low)
        bounded = searching & ~passed
        high = tl.where(bounded, tl.maximum(tl.where(reached, guess, guess - 1), low), high)
    return low, high


@triton.jit
def _bisect(
    knots_ptr: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor, span: tl.tensor
) -> tl.tensor:
    """The number of steps depends on `span` alone, so the lanes need no reduction to end it."""
    while span > 1:
        searching = low < high
        middle = low + ((high - low + 1) >> 1)
        reached = x >= tl.load(knots_ptr + middle, searching, other=0)
        low = tl.where(searching & reached, middle, low)
        high = tl.where(searching & ~reached, middle - 1, high)
        span -= span >> 1
    return low


@triton.jit
def _horner(
    coeffs_ptr: tl.tensor, offset: tl.tensor, TERMS: tl.constexpr, DERIVATIVE: tl.constexpr
) -> tl.tensor:
    """The coefficients are stored from the highest power down."""
    y = tl.zeros(offset.shape, offset.dtype)
    for term in tl.static_range(TERMS - DERIVATIVE):
        coefficient = tl.load(coeffs_ptr + term).to(offset.dtype)
        for order in tl.static_range(DERIVATIVE):
            coefficient *= TERMS - 1 - term - order
        if term == 0:
            y = coefficient
        else:
            y = y * offset + coefficient
    return y


@triton.jit
def evaluate_kernel(
    knots_ptr: tl.tensor,
    coeffs_ptr: tl.tensor,
    guide_ptr: tl.tensor,
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    piece_ptr: tl.tensor,
    count: tl.tensor,
    per_spline: tl.tensor,
    knot_rows: tl.tensor,
    pieces: tl.tensor,
    TERMS: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    OUTSIDE: tl.constexpr,
    INDICES: tl.constexpr,
    GUIDE: tl.constexpr,
    PROBES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Evaluate `count` queries, of which each spline has `per_spline` in a row.

    `knot_rows` is 1 for shared knots. The guide is (GUIDE, knot_rows); GUIDE is 0 without one.
    """
    query, spline, first_spline, last_spline = _queries(count, per_spline, BLOCK)
    x = tl.load(x_ptr + query)
    stride = tl.where(knot_rows > 1, pieces + 1, 0).to(tl.int64)
    own_knots_ptr = knots_ptr + spline * stride
    if GUIDE > 0:
        span = (pieces + GUIDE - 2) // (GUIDE - 1)
        guessing = x == x  # false for NaN
        own_guide_ptr = guide_ptr + tl.minimum(spline, knot_rows - 1)
        low, left, right = _range_from_guide(own_guide_ptr, knot_rows, x, span, pieces - 1, GUIDE)
    else:
        span = pieces
        low = tl.zeros((BLOCK,), tl.int32)
        first_ptr = knots_ptr + first_spline * stride
        last_ptr = knots_ptr + last_spline * stride
        guessing, left, right = _range_from_ends(own_knots_ptr, first_ptr, last_ptr, pieces)
    high = tl.minimum(low + span, pieces) - 1
    low, high = _interpolation_search(own_knots_ptr, x, low, high, left, right, guessing, PROBES)
    piece = _bisect(own_knots_ptr, x, low, high, span)

    start = tl.load(own_knots_ptr + piece).to(x.dtype)
    clamped = x
    if OUTSIDE != "extrapolate":
        stop = tl.load(own_knots_ptr + piece + 1).to(x.dtype)
        clamped = tl.where(x < start, start, tl.where(x > stop, stop, x))
    own_coeffs_ptr = coeffs_ptr + (spline * pieces + piece) * TERMS
    y = _horner(own_coeffs_ptr, clamped - start, TERMS, DERIVATIVE)
    if OUTSIDE == "nan":
        y = tl.where(clamped == x, y, float("nan"))
    elif DERIVATIVE > 0:
        y = tl.where(clamped == x, y, 0.0)
    tl.store(y_ptr + query, tl.where(x == x, y, x))  # NaN in gives NaN out
    if INDICES:
        tl.store(piece_ptr + query, piece)
