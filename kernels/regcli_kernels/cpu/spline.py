"""Piecewise polynomials on the CPU."""

from __future__ import annotations

import numpy as np

from regcli_kernels.cpu.vec3 import Array
from regcli_kernels.runtime.cpu_loop import loop

_LANES = 64  # bisections that advance together, so that their cache misses overlap


def evaluate(
    knots: Array,
    coeffs: Array,
    factors: Array,
    x: Array,
    spline: Array,
    clamp: bool,
    beyond: float,
    fill: bool,
    y: Array,
    piece: Array,
) -> None:
    """Write the value and the piece of each query `x[i]`, on the spline `spline[i]`.

    `factors` scale the leading coefficients, as a derivative does, and the others are dropped.
    Outside the knots, `clamp` moves x to the nearer end, and `fill` makes y `beyond`.
    """
    stride = knots.shape[1] if len(knots) > 1 else 0  # 0 where all splines share their knots
    outside = (clamp, fill, float(beyond))
    scratch = (np.empty(_LANES, np.int64), np.empty(_LANES, x.dtype))  # a loop cannot allocate
    _evaluate(knots.reshape(-1), stride, coeffs, factors, x, spline, outside, scratch, y, piece)


@loop
def _evaluate(
    knots: Array,
    stride: int,
    coeffs: Array,
    factors: Array,
    x: Array,
    spline: Array,
    outside: tuple[bool, bool, float],
    scratch: tuple[Array, Array],
    y: Array,
    piece: Array,
) -> None:
    clamp, fill, beyond = outside
    low, middle_knot = scratch  # for each lane; `low` is an index into the flat `knots`
    for first in range(0, len(x), _LANES):
        queries = x[first : first + _LANES]
        for lane in range(len(queries)):
            low[lane] = spline[first + lane] * stride
        span = coeffs.shape[1]
        while span > 1:
            half = span >> 1
            # Two loops and a product keep the step free of branches. As one loop, it compiles to
            # a branch that cannot be predicted.
            for lane in range(len(queries)):
                middle_knot[lane] = knots[np.uint64(low[lane] + half)]
            for lane in range(len(queries)):
                low[lane] += half * (queries[lane] >= middle_knot[lane])
            span -= half

        for lane in range(len(queries)):
            row = first + lane
            own_piece = low[lane] - spline[row] * stride
            piece[row] = own_piece
            start = knots[low[lane]]
            stop = knots[low[lane] + 1]
            position = min(max(x[row], start), stop) if clamp else x[row]
            offset = np.float64(position) - start
            total = 0.0
            for term in range(len(factors)):  # Horner's rule
                coefficient = coeffs[spline[row], own_piece, term] * factors[term]
                total = total * offset + coefficient if term else coefficient
            if np.isnan(x[row]):
                y[row] = x[row]
            elif fill and (x[row] < start or x[row] > stop):
                y[row] = beyond
            else:
                y[row] = total
