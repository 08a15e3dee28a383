"""A normal per point, from the covariance of its neighbours."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, Vec, add_times, cross, dot, row, sub, times
from regcli_kernels.runtime.cpu_loop import helper, loop


@helper
def _least_eigenvector(a: Vec, b: Vec, c: Vec) -> tuple[Vec, float]:
    """Of a covariance with these rows and trace 1, with its eigenvalue; zero if not single."""
    minors = a[0] * b[1] + a[0] * c[2] + b[1] * c[2] - a[1] * a[1] - a[2] * a[2] - b[2] * b[2]
    determinant = dot(a, cross(b, c))
    # From zero, Newton's method climbs to the least root of the characteristic polynomial.
    least = 0.0
    for _ in range(8):
        slope = minors + least * (3 * least - 2)
        step = (determinant - least * (minors + least * (least - 1))) / max(slope, 1e-9)
        least += step
        if abs(step) < 1e-9 * slope:  # the next step would be lost in rounding
            break

    # The eigenvector is normal to the rows of (covariance - least I): take their longest product.
    a = a[0] - least, a[1], a[2]
    b = b[0], b[1] - least, b[2]
    c = c[0], c[1], c[2] - least
    best, second, third = cross(a, b), cross(a, c), cross(b, c)
    best = second if dot(second, second) > dot(best, best) else best
    best = third if dot(third, third) > dot(best, best) else best
    if dot(best, best) > 1e-10:
        return times(best, 1 / np.sqrt(dot(best, best))), least
    return (0.0, 0.0, 0.0), least


@loop
def fit(points: Array, neighbours: Array, out: Array, on_surface: Array) -> None:
    """Normals of either sign; zero where a row's neighbours are too few or lie on a line."""
    for i in range(len(neighbours)):
        centre = row(points, neighbours[i, 0])
        count = 0
        total = (0.0, 0.0, 0.0)
        a = b = c = (0.0, 0.0, 0.0)  # the rows of the scatter matrix
        for j in neighbours[i]:
            if j >= 0:
                offset = sub(row(points, j), centre)
                total = add_times(total, offset, 1.0)
                count += 1
                a = add_times(a, offset, offset[0])
                b = add_times(b, offset, offset[1])
                c = add_times(c, offset, offset[2])
        minus_mean = times(total, -1 / count)
        a = add_times(a, total, minus_mean[0])
        b = add_times(b, total, minus_mean[1])
        c = add_times(c, total, minus_mean[2])
        enough = count >= layout.FEWEST_NEIGHBOURS
        per_trace = 1 / max(a[0] + b[1] + c[2], 1e-60) if enough else 0.0
        normal, variation = _least_eigenvector(
            times(a, per_trace), times(b, per_trace), times(c, per_trace)
        )
        out[i, 0], out[i, 1], out[i, 2] = normal
        on_surface[i] = variation < layout.SURFACE_VARIATION
