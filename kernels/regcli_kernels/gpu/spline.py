"""Piecewise polynomials: each lane finds its query's piece and evaluates it.

With one query per spline the time goes by scattered reads, and a bisection of 300 knots makes about five that miss the
cache. So a lane first looks where even knots would put its query, and bisects only what those probes leave.
"""

import triton
import triton.language as tl


@triton.jit
def _queries(count: tl.tensor, per_spline: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each lane's query and spline, and the program's first and last spline. Spare lanes repeat the last query."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    used = tl.minimum(count - start, BLOCK).to(tl.int32)
    lane = tl.minimum(tl.arange(0, BLOCK), used - 1)
    first = start // per_spline
    # Divisions per lane are in 32 bits, which holds because nothing beyond BLOCK queries matters to this program.
    period = tl.minimum(per_spline, BLOCK).to(tl.int32)
    phase = period - tl.minimum((first + 1) * per_spline - start, BLOCK).to(tl.int32)
    return (
        start + lane,
        first + (phase + lane) // period,
        first,
        first + (phase + used - 1) // period,
    )


@triton.jit
def _from_guide(
    guide_ptr: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    span: tl.tensor,
    last: tl.tensor,
    GUIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The first of the `span` pieces that hold x, and the knots around them. The guide has every `span`-th knot."""
    left, right = tl.load(guide_ptr), tl.load(guide_ptr + rows)
    low, here = tl.zeros(x.shape, tl.int32), right
    for level in tl.static_range(1, GUIDE - 1):
        following = tl.load(guide_ptr + (level + 1) * rows)
        passed = x >= here
        low = tl.where(passed, level * span, low)
        left, right = tl.where(passed, here, left), tl.where(passed, following, right)
        here = following
    return tl.minimum(low, last), left, right


@triton.jit
def _from_neighbours(
    own_ptr: tl.tensor, first_ptr: tl.tensor, final_ptr: tl.tensor, pieces: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Whether guessing will pay, judged by the program's first spline, and the end knots to guess from.

    Where the program's first and last spline end alike, those ends stand for all, which saves each lane a read.
    """
    left, right, third = tl.load(first_ptr), tl.load(first_ptr + pieces), pieces // 3
    step = (right - left) / pieces
    bend = tl.abs(tl.load(first_ptr + third) - left - third * step)
    bend += tl.abs(right - tl.load(first_ptr + pieces - third) - third * step)
    shift = tl.abs(tl.load(final_ptr) - left) + tl.abs(tl.load(final_ptr + pieces) - right)
    even = tl.broadcast_to(bend, own_ptr.shape) < (right - left) * 0.125
    apart = even & (tl.broadcast_to(shift, own_ptr.shape) > 2 * step)
    own_left, own_right = (
        tl.load(own_ptr, apart, other=0),
        tl.load(own_ptr + pieces, apart, other=0),
    )
    return even, tl.where(apart, own_left, left), tl.where(apart, own_right, right)


@triton.jit
def _probe(
    own_ptr: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor, left: tl.tensor, right: tl.tensor,
    wanted: tl.tensor, PROBES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Narrow the pieces low..high by guesses. A guess may be anything, NaN included: only the knots decide."""
    rate = (high + 1 - low).to(tl.float32) / (right - left).to(tl.float32)
    origin, knot = low, left
    for _ in tl.static_range(PROBES):
        ahead = tl.floor((x - knot).to(tl.float32) * rate)
        ahead = tl.where(tl.abs(ahead) < 1e9, ahead, 0.0).to(tl.int32)
        guess = origin + tl.minimum(tl.maximum(ahead, low - origin), high - origin)
        live = wanted & (low < high)
        start, stop = (
            tl.load(own_ptr + guess, live, other=0),
            tl.load(own_ptr + guess + 1, live, other=0),
        )
        reached, passed = x >= start, x >= stop
        origin, knot = tl.where(passed, guess + 1, guess), tl.where(passed, stop, start)
        low = tl.where(live & reached, tl.minimum(origin, high), low)
        high = tl.where(live & ~passed, tl.maximum(tl.where(reached, guess, guess - 1), low), high)
    return low, high


@triton.jit
def _bisect(
    own_ptr: tl.tensor, x: tl.tensor, low: tl.tensor, high: tl.tensor, span: tl.tensor
) -> tl.tensor:
    """The number of steps depends on `span` alone, so that no lane waits for a vote."""
    while span > 1:
        live, middle = low < high, low + ((high - low + 1) >> 1)
        reached = x >= tl.load(own_ptr + middle, live, other=0)
        low, high = (
            tl.where(live & reached, middle, low),
            tl.where(live & ~reached, middle - 1, high),
        )
        span -= span >> 1
    return low


@triton.jit
def _horner(
    terms_ptr: tl.tensor, d: tl.tensor, TERMS: tl.constexpr, DERIVATIVE: tl.constexpr
) -> tl.tensor:
    y = tl.zeros(d.shape, d.dtype)
    for term in tl.static_range(TERMS - DERIVATIVE):
        c = tl.load(terms_ptr + term).to(d.dtype)
        for lowered in tl.static_range(DERIVATIVE):
            c *= TERMS - 1 - term - lowered
        if term == 0:
            y = c
        else:
            y = y * d + c
    return y


@triton.jit
def evaluate_kernel(
    knots_ptr: tl.tensor, coeffs_ptr: tl.tensor, guide_ptr: tl.tensor, x_ptr: tl.tensor, y_ptr: tl.tensor,
    piece_ptr: tl.tensor, count: tl.tensor, per_spline: tl.tensor, knot_rows: tl.tensor, pieces: tl.tensor,
    TERMS: tl.constexpr, DERIVATIVE: tl.constexpr, OUTSIDE: tl.constexpr, INDICES: tl.constexpr, GUIDE: tl.constexpr,
    PROBES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`knot_rows` is 1 for shared knots. The guide is (GUIDE, knot_rows), and GUIDE is 0 where there is none."""
    at, spline, first, final = _queries(count, per_spline, BLOCK)
    x = tl.load(x_ptr + at)
    stride = tl.where(knot_rows > 1, pieces + 1, 0).to(tl.int64)
    own_ptr = knots_ptr + spline * stride
    if GUIDE > 0:
        span, wanted = (pieces + GUIDE - 2) // (GUIDE - 1), x == x
        own_guide_ptr = guide_ptr + tl.minimum(spline, knot_rows - 1)
        low, left, right = _from_guide(own_guide_ptr, knot_rows, x, span, pieces - 1, GUIDE)
    else:
        span, low = pieces, tl.zeros((BLOCK,), tl.int32)
        wanted, left, right = _from_neighbours(
            own_ptr, knots_ptr + first * stride, knots_ptr + final * stride, pieces
        )
    low, high = _probe(
        own_ptr, x, low, tl.minimum(low + span, pieces) - 1, left, right, wanted, PROBES
    )
    piece = _bisect(own_ptr, x, low, high, span)

    start, within = tl.load(own_ptr + piece).to(x.dtype), x
    if OUTSIDE != "extrapolate":
        stop = tl.load(own_ptr + piece + 1).to(x.dtype)
        within = tl.where(x < start, start, tl.where(x > stop, stop, x))
    y = _horner(coeffs_ptr + (spline * pieces + piece) * TERMS, within - start, TERMS, DERIVATIVE)
    if OUTSIDE == "nan":
        y = tl.where(within == x, y, float("nan"))
    elif DERIVATIVE > 0:
        y = tl.where(within == x, y, 0.0)
    tl.store(y_ptr + at, tl.where(x == x, y, x))
    if INDICES:
        tl.store(piece_ptr + at, piece)
