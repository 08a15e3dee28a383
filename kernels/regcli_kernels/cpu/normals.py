"""A normal per point, from the covariance of its neighbours."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import (
    Array,
    Vec,
    block,
    column,
    cross,
    dot,
    lanes_at,
    put_column,
    row,
    sub,
    times,
)
from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime.cpu_loop import helper, parallel_loop

ROWS = 200


@helper
def _least_eigenvector(a: Vec, b: Vec, c: Vec) -> tuple[Vec, float]:
    """Of a covariance with these rows and trace 1, with its eigenvalue; zero if not single."""
    minors = a[0] * b[1] + a[0] * c[2] + b[1] * c[2] - a[1] * a[1] - a[2] * a[2] - b[2] * b[2]
    determinant = dot(a, cross(b, c))
    # From zero, Newton's method climbs to the least root of the characteristic polynomial.
    least = 0.0
    for _ in range(8):
        slope = minors + least * (3 * least - 2)
        least += (determinant - least * (minors + least * (least - 1))) / max(slope, 1e-9)

    # The eigenvector is normal to the rows of (covariance - least I): take their longest product.
    a = a[0] - least, a[1], a[2]
    b = b[0], b[1] - least, b[2]
    c = c[0], c[1], c[2] - least
    best, second, third = cross(a, b), cross(a, c), cross(b, c)
    best = second if dot(second, second) > dot(best, best) else best
    best = third if dot(third, third) > dot(best, best) else best
    squared = abs(dot(best, best))  # without abs the root might fail, and would not vectorise
    return times(best, 1 / np.sqrt(squared) if squared > 1e-10 else 0.0), least


@helper
def _scatter(points: Array, neighbours: Array, offsets: Array) -> tuple[Vec, Vec]:
    """The scatter matrix's diagonal and its xy, xz and yz, with trace 1; zeros for too few."""
    centre = row(points, neighbours[0])
    for k in range(layout.NEIGHBOURS):
        put_column(
            offsets, 0, k, row(points, neighbours[k] if neighbours[k] >= 0 else neighbours[0])
        )
    present = lanes.load(neighbours, 0) >= 0
    count = lanes.count(present)
    x, y, z = sub(lanes_at(offsets, 0, 0), centre)
    x = lanes.where(present, x - lanes.total(x) / count, 0)
    y = lanes.where(present, y - lanes.total(y) / count, 0)
    z = lanes.where(present, z - lanes.total(z) / count, 0)
    squares = lanes.total(x * x), lanes.total(y * y), lanes.total(z * z)
    products = lanes.total(x * y), lanes.total(x * z), lanes.total(y * z)
    trace = np.float64(squares[0]) + squares[1] + squares[2]
    per_trace = (count >= layout.FEWEST_NEIGHBOURS) / max(trace, 1e-60)
    return times(squares, per_trace), times(products, per_trace)


@parallel_loop
def fit(task: int, points: Array, neighbours: Array, out: Array, on_surface: Array) -> None:
    """Normals of either sign; zero where a row's neighbours are too few or lie on a line.

    A task takes `ROWS` rows. The eigenvectors have a loop of their own, which LLVM vectorises.
    """
    offsets = lanes.scratch((3, layout.NEIGHBOURS), np.float32)
    tile = lanes.scratch((10, ROWS), np.float64)
    first, end = block(task, ROWS, len(neighbours))
    for i in range(end - first):
        squares, products = _scatter(points, neighbours[first + i], offsets)
        put_column(tile, 0, i, squares)
        put_column(tile, 3, i, products)
    for i in range(end - first):
        (xx, yy, zz), (xy, xz, yz) = column(tile, 0, i), column(tile, 3, i)
        normal, tile[9, i] = _least_eigenvector((xx, xy, xz), (xy, yy, yz), (xz, yz, zz))
        put_column(tile, 6, i, normal)
    for i in range(end - first):
        out[first + i, 0], out[first + i, 1], out[first + i, 2] = column(tile, 6, i)
        on_surface[first + i] = tile[9, i] < layout.SURFACE_VARIATION
