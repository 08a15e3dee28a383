"""A normal per point, from the covariance of its neighbours."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import (
    Mat,
    Vec,
    add,
    add_outer,
    cast,
    cross,
    dot,
    keep,
    load_rows,
    own_rows,
    select,
    store_rows,
    sub,
    times,
)


@triton.jit
def _thinnest(m: Mat) -> Vec:
    """The eigenvector of the least eigenvalue of a covariance of trace 1; zero if there is none."""
    a, b, c = m
    minors = a[0] * b[1] + a[0] * c[2] + b[1] * c[2] - a[1] * a[1] - a[2] * a[2] - b[2] * b[2]
    determinant, least = dot(a, cross(b, c)), minors * 0.0
    for _ in tl.static_range(8):  # from zero, Newton's method climbs to the least root
        slope = minors + least * (3.0 * least - 2.0)
        least += (determinant - least * (minors + least * (least - 1.0))) / tl.maximum(slope, 1e-9)
    a, b, c = (a[0] - least, a[1], a[2]), (b[0], b[1] - least, b[2]), (c[0], c[1], c[2] - least)
    best, second, third = cross(a, b), cross(a, c), cross(b, c)
    best = select(dot(second, second) > dot(best, best), second, best)
    best = select(dot(third, third) > dot(best, best), third, best)
    return keep(dot(best, best) > 1e-10, times(best, tl.rsqrt(dot(best, best))))


@triton.jit
def fit_kernel(
    points_ptr: tl.tensor,
    neighbours_ptr: tl.tensor,
    count: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Of either sign; zero where the neighbours are too few or lie on a line."""
    rows, zero = own_rows(BLOCK), tl.zeros((BLOCK,), tl.float64)
    centre, found, total = load_rows(points_ptr, rows, rows < count), zero, (zero, zero, zero)
    m, k = (total, total, total), 0
    while k < layout.NEIGHBOURS:
        j = tl.load(neighbours_ptr + rows * layout.NEIGHBOURS + k, rows < count, other=-1).to(
            tl.int64
        )
        d = cast(keep(j >= 0, sub(load_rows(points_ptr, j, j >= 0), centre)), tl.float64)
        found, total, m = found + (j >= 0).to(tl.float64), add(total, d), add_outer(m, d, d)
        k += 1
    m = add_outer(m, times(total, -1.0 / found), total)
    norm = tl.where(
        found >= layout.FEWEST_NEIGHBOURS, 1.0 / tl.maximum(m[0][0] + m[1][1] + m[2][2], 1e-36), 0.0
    )
    store_rows(
        out_ptr,
        rows,
        _thinnest((times(m[0], norm), times(m[1], norm), times(m[2], norm))),
        rows < count,
    )
