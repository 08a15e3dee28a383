"""Surface normals on the CPU: the twin of `gpu/normals.py`."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, Vec, add_times, cross, dot, row, sub, times
from regcli_kernels.runtime.cpu_loop import helper, loop


@helper
def _thinnest(a: Vec, b: Vec, c: Vec) -> Vec:
    """The eigenvector of the least eigenvalue of a covariance with rows a, b, c and trace 1; zero if there is none."""
    minors = a[0] * b[1] + a[0] * c[2] + b[1] * c[2] - a[1] * a[1] - a[2] * a[2] - b[2] * b[2]
    determinant, least = dot(a, cross(b, c)), 0.0
    for _ in range(8):  # from zero, Newton's method climbs to the least root
        slope = minors + least * (3 * least - 2)
        step = (determinant - least * (minors + least * (least - 1))) / max(slope, 1e-9)
        least += step
        if abs(step) < 1e-9 * slope:  # the next step would be lost in rounding
            break
    a, b, c = (a[0] - least, a[1], a[2]), (b[0], b[1] - least, b[2]), (c[0], c[1], c[2] - least)
    best, second, third = cross(a, b), cross(a, c), cross(b, c)
    best = second if dot(second, second) > dot(best, best) else best
    best = third if dot(third, third) > dot(best, best) else best
    return times(best, 1 / np.sqrt(dot(best, best))) if dot(best, best) > 1e-10 else (0.0, 0.0, 0.0)


@loop
def fit(points: Array, neighbours: Array, out: Array) -> None:
    """The normal of each row of neighbours, of either sign; zero where they are too few or lie on a line."""
    for i in range(len(neighbours)):
        centre, count = row(points, neighbours[i, 0]), 0
        total = a = b = c = (0.0, 0.0, 0.0)
        for j in neighbours[i]:
            if j >= 0:
                d = sub(row(points, j), centre)
                total, count = add_times(total, d, 1.0), count + 1
                a, b, c = add_times(a, d, d[0]), add_times(b, d, d[1]), add_times(c, d, d[2])
        mean = times(total, -1 / count)
        a, b, c = (
            add_times(a, total, mean[0]),
            add_times(b, total, mean[1]),
            add_times(c, total, mean[2]),
        )
        norm = 1 / max(a[0] + b[1] + c[2], 1e-60) if count >= layout.FEWEST_NEIGHBOURS else 0.0
        out[i, 0], out[i, 1], out[i, 2] = _thinnest(times(a, norm), times(b, norm), times(c, norm))
