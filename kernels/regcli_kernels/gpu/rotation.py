"""The rotation R that maximises trace(R^T H), for scalars or for a block of matrices H at once."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import Mat, Vec, add_outer, add_times, cross, dot, select, times


@triton.jit
def _orthogonalise(a: Vec, b: Vec, u: Vec, v: Vec) -> tuple[Vec, Vec, Vec, Vec, tl.tensor]:
    """One Jacobi turn that makes a and b orthogonal, given to u and v too; and whether it was a large one."""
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
    swap = dot(a, a) < dot(b, b)
    return select(swap, b, a), select(swap, a, b), select(swap, v, u), select(swap, u, v)


@triton.jit
def best_rotation(h: Mat) -> tuple[Mat, tl.tensor]:
    """One-sided Jacobi SVD of a float64 H of about unit size. Also says whether H has the rank 2 that R needs."""
    zero = h[0][0] * 0.0
    one = zero + 1.0
    a, b, c = h[0], h[1], h[2]
    u, v, w = (one, zero, zero), (zero, one, zero), (zero, zero, one)
    sweeps = 0
    while sweeps < 12:  # convergence is quadratic, so a sweep of small turns is the last one needed
        a, b, u, v, first = _orthogonalise(a, b, u, v)
        a, c, u, w, second = _orthogonalise(a, c, u, w)
        b, c, v, w, third = _orthogonalise(b, c, v, w)
        large = (first | second | third).to(tl.int32)
        if len(zero.shape) > 0:
            large = tl.max(large)
        sweeps += tl.where(large > 0, 1, 12)
    a, b, u, v = _longer_first(a, b, u, v)
    a, c, u, w = _longer_first(a, c, u, w)
    b, c, v, w = _longer_first(b, c, v, w)
    ranked = dot(b, b) > layout.RANK_TOLERANCE * layout.RANK_TOLERANCE * dot(a, a)
    a, b = times(a, tl.rsqrt(dot(a, a))), times(b, tl.rsqrt(dot(b, b)))
    # Taking both third vectors as cross products rules out a reflection and covers rank 2.
    rotation = add_outer((times(a, u[0]), times(a, u[1]), times(a, u[2])), v, b)
    return add_outer(rotation, cross(u, v), cross(a, b)), ranked


@triton.jit
def best_yaw(h: Mat, up: tl.tensor) -> tuple[Mat, tl.tensor]:
    """The same among rotations about axis number `up`."""
    zero = h[0][0] * 0.0
    axis = (
        zero + (up == 0).to(zero.dtype),
        zero + (up == 1).to(zero.dtype),
        zero + (up == 2).to(zero.dtype),
    )
    cosine = dot((h[0][0], h[1][1], h[2][2]), (1.0 - axis[0], 1.0 - axis[1], 1.0 - axis[2]))
    sine = dot((h[2][1] - h[1][2], h[0][2] - h[2][0], h[1][0] - h[0][1]), axis)
    size = cosine * cosine + sine * sine
    cosine, k = cosine * tl.rsqrt(size), times(axis, sine * tl.rsqrt(size))
    rotation = (
        (tl.where(axis[0] > 0, 1.0, cosine), -k[2], k[1]),
        (k[2], tl.where(axis[1] > 0, 1.0, cosine), -k[0]),
        (-k[1], k[0], tl.where(axis[2] > 0, 1.0, cosine)),
    )
    return rotation, size > layout.RANK_TOLERANCE * layout.RANK_TOLERANCE
