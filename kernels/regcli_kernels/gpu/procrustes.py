"""The closed-form fit of a similarity to weighted moments.

The solvers take one problem as scalars, or a block of problems with one to a lane.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import (
    Mat,
    Tuple,
    Vec,
    add_outer,
    add_times,
    cross,
    dot,
    inner,
    load3,
    load33,
    select,
    times,
    times33,
)


@triton.jit
def _join4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Four blocks side by side, in two new axes of size 2."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def store_moments(out_ptr: tl.tensor, scalars: Vec, s: Vec, t: Vec, ts: Mat) -> None:
    """Sum blocks of terms into one row of `layout.MOMENTS`.

    `scalars` are the weights, the source's squares and the target's. The first sixteen moments are
    joined and summed at once, because every reduction synchronises the warps.
    """
    weights, source_squares, target_squares = scalars
    first = _join4(weights, s[0], s[1], s[2])
    second = _join4(t[0], t[1], t[2], ts[0][0])
    third = _join4(ts[0][1], ts[0][2], ts[1][0], ts[1][1])
    fourth = _join4(ts[1][2], ts[2][0], ts[2][1], ts[2][2])
    sums = tl.sum(_join4(first, second, third, fourth).to(tl.float64), 0)
    tl.store(out_ptr + tl.arange(0, 16), tl.reshape(tl.permute(sums, 2, 3, 0, 1), (16,)))
    squares_ptr = out_ptr + layout.SOURCE_SQUARES + tl.arange(0, 2)
    tl.store(squares_ptr, tl.sum(tl.join(source_squares, target_squares).to(tl.float64), 0))


@triton.jit
def _orthogonalise(a: Vec, b: Vec, u: Vec, v: Vec) -> tuple[Vec, Vec, Vec, Vec, tl.tensor]:
    """Apply the Jacobi rotation that makes a and b orthogonal to them, and to u and v.

    The last result says whether the rotation was a large one.
    """
    aa, bb, ab = dot(a, a), dot(b, b), dot(a, b)
    gap = bb - aa
    needed = ab * ab > 1e-34 * aa * bb
    # The half-angle formulas need two reciprocal roots and no division, which is slow in float64.
    inverse = tl.rsqrt(tl.where(needed, gap * gap + 4.0 * ab * ab, 1.0))
    cosine_squared = 0.5 + 0.5 * tl.abs(gap) * inverse
    secant = tl.rsqrt(cosine_squared)
    cosine = tl.where(needed, cosine_squared * secant, 1.0)
    sine = tl.where(needed, tl.where(gap < 0, -ab, ab) * inverse * secant, 0.0)
    return (
        add_times(times(a, cosine), b, -sine),
        add_times(times(b, cosine), a, sine),
        add_times(times(u, cosine), v, -sine),
        add_times(times(v, cosine), u, sine),
        (ab * ab > 1e-16 * aa * bb) & (tl.minimum(aa, bb) > 1e-40),
    )


@triton.jit
def _longer_first(a: Vec, b: Vec, u: Vec, v: Vec) -> tuple[Vec, Vec, Vec, Vec]:
    """Order a and b by length, and swap u and v with them."""
    swap = dot(a, a) < dot(b, b)
    return select(swap, b, a), select(swap, a, b), select(swap, v, u), select(swap, u, v)


@triton.jit
def _best_rotation(h: Mat) -> tuple[Mat, tl.tensor]:
    """The rotation R that maximises trace(R^T H), and whether H has the rank 2 that determines it.

    H is float64 and of about unit size. Its SVD is found by one-sided Jacobi rotations.
    """
    zero = h[0][0] * 0.0
    one = zero + 1.0
    a, b, c = h
    u, v, w = (one, zero, zero), (zero, one, zero), (zero, zero, one)
    sweeps = 0
    while sweeps < 12:
        a, b, u, v, first_large = _orthogonalise(a, b, u, v)
        a, c, u, w, second_large = _orthogonalise(a, c, u, w)
        b, c, v, w, third_large = _orthogonalise(b, c, v, w)
        large = (first_large | second_large | third_large).to(tl.int32)
        if len(zero.shape) > 0:
            large = tl.max(large)
        # Convergence is quadratic, so a sweep of small rotations is the last. Triton has no break.
        sweeps += tl.where(large > 0, 1, 12)
    a, b, u, v = _longer_first(a, b, u, v)
    a, c, u, w = _longer_first(a, c, u, w)
    b, c, v, w = _longer_first(b, c, v, w)
    determined = dot(b, b) > layout.RANK_TOLERANCE * layout.RANK_TOLERANCE * dot(a, a)
    a = times(a, tl.rsqrt(dot(a, a)))
    b = times(b, tl.rsqrt(dot(b, b)))
    rotation = times(a, u[0]), times(a, u[1]), times(a, u[2])
    rotation = add_outer(rotation, v, b)
    # Taking both third vectors as cross products rules out a reflection and covers rank 2.
    return add_outer(rotation, cross(u, v), cross(a, b)), determined


@triton.jit
def _best_yaw(h: Mat, up: tl.tensor) -> tuple[Mat, tl.tensor]:
    """As `_best_rotation`, among the rotations about axis number `up`."""
    zero = h[0][0] * 0.0
    axis = (
        zero + (up == 0).to(zero.dtype),
        zero + (up == 1).to(zero.dtype),
        zero + (up == 2).to(zero.dtype),
    )
    cosine = dot((h[0][0], h[1][1], h[2][2]), (1.0 - axis[0], 1.0 - axis[1], 1.0 - axis[2]))
    sine = dot((h[2][1] - h[1][2], h[0][2] - h[2][0], h[1][0] - h[0][1]), axis)
    squared_norm = cosine * cosine + sine * sine
    cosine = cosine * tl.rsqrt(squared_norm)
    k = times(axis, sine * tl.rsqrt(squared_norm))
    rotation = (
        (tl.where(axis[0] > 0, 1.0, cosine), -k[2], k[1]),
        (k[2], tl.where(axis[1] > 0, 1.0, cosine), -k[0]),
        (-k[1], k[0], tl.where(axis[2] > 0, 1.0, cosine)),
    )
    return rotation, squared_norm > layout.RANK_TOLERANCE * layout.RANK_TOLERANCE


@triton.jit
def solve(sums_ptr: tl.tensor, model: Tuple) -> Tuple:
    """The fit to a row of `layout.MOMENTS`, or to a block of rows.

    `model` is (lowest scale, highest scale, Umeyama's scale?, the axis of a yaw-only fit or -1).
    Returns the linear part, the scale, both means, both variances, and whether it is determined.
    """
    scale_low, scale_high, umeyama, up = model
    per_weight = 1.0 / tl.load(sums_ptr + layout.WEIGHT)
    s = times(load3(sums_ptr + layout.SOURCE_SUM), per_weight)
    t = times(load3(sums_ptr + layout.TARGET_SUM), per_weight)
    source_variance = tl.load(sums_ptr + layout.SOURCE_SQUARES) * per_weight - dot(s, s)
    target_variance = tl.load(sums_ptr + layout.TARGET_SQUARES) * per_weight - dot(t, t)

    # The cross-covariance, scaled to about unit size.
    norm = tl.rsqrt(source_variance) * tl.rsqrt(target_variance)
    h = times33(load33(sums_ptr + layout.CROSS), per_weight * norm)
    h = add_outer(h, times(t, -norm), s)
    if up < 0:
        rotation, has_rank = _best_rotation(h)
    else:
        rotation, has_rank = _best_yaw(h, up)

    scale = target_variance * norm * tl.where(umeyama != 0, inner(rotation, h), 1.0)
    scale = tl.minimum(tl.maximum(scale, scale_low), scale_high)
    linear = times33(rotation, scale)
    determined = has_rank & (source_variance > 0) & (target_variance > 0) & (scale > 0)
    return linear, scale, s, t, source_variance, target_variance, determined
