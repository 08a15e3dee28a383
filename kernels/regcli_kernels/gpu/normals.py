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
    times33,
)


@triton.jit
def _least_eigenvector(covariance: Mat) -> tuple[Vec, tl.tensor]:
    """Of a covariance with trace 1, with its eigenvalue; zero if that is not a single one."""
    a, b, c = covariance
    minors = a[0] * b[1] + a[0] * c[2] + b[1] * c[2] - a[1] * a[1] - a[2] * a[2] - b[2] * b[2]
    determinant = dot(a, cross(b, c))
    # From zero, Newton's method climbs to the least root of the characteristic polynomial.
    least = minors * 0.0
    for _ in tl.static_range(8):
        slope = minors + least * (3.0 * least - 2.0)
        least += (determinant - least * (minors + least * (least - 1.0))) / tl.maximum(slope, 1e-9)

    # The eigenvector is normal to the rows of (covariance - least I): take their longest product.
    a = a[0] - least, a[1], a[2]
    b = b[0], b[1] - least, b[2]
    c = c[0], c[1], c[2] - least
    best, second, third = cross(a, b), cross(a, c), cross(b, c)
    best = select(dot(second, second) > dot(best, best), second, best)
    best = select(dot(third, third) > dot(best, best), third, best)
    return keep(dot(best, best) > 1e-10, times(best, tl.rsqrt(dot(best, best)))), least


@triton.jit
def fit_kernel(
    points_ptr: tl.tensor,
    neighbours_ptr: tl.tensor,
    count: tl.tensor,
    out_ptr: tl.tensor,
    on_surface_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Normals of either sign; zero where the neighbours are too few or lie on a line."""
    rows = own_rows(BLOCK)
    zero = tl.zeros((BLOCK,), tl.float64)
    centre = load_rows(points_ptr, rows, rows < count)
    found = zero
    total = zero, zero, zero
    scatter = total, total, total
    k = 0
    while k < layout.NEIGHBOURS:
        j = tl.load(neighbours_ptr + rows * layout.NEIGHBOURS + k, rows < count, other=-1)
        j = j.to(tl.int64)
        offset = cast(keep(j >= 0, sub(load_rows(points_ptr, j, j >= 0), centre)), tl.float64)
        found += (j >= 0).to(tl.float64)
        total = add(total, offset)
        scatter = add_outer(scatter, offset, offset)
        k += 1
    scatter = add_outer(scatter, times(total, -1.0 / found), total)
    enough = found >= layout.FEWEST_NEIGHBOURS
    trace = scatter[0][0] + scatter[1][1] + scatter[2][2]
    per_trace = tl.where(enough, 1.0 / tl.maximum(trace, 1e-36), 0.0)
    normal, variation = _least_eigenvector(times33(scatter, per_trace))
    store_rows(out_ptr, rows, normal, rows < count)
    on_surface = (variation < layout.SURFACE_VARIATION).to(tl.float32)
    tl.store(on_surface_ptr + rows, on_surface, rows < count)
