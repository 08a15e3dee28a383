"""Piecewise polynomials on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from regcli_kernels.cpu.compiled import loop

Array = NDArray[Any]
_ABREAST = 64  # searches that advance together, so that their cache misses overlap


@loop
def evaluate(
    knots: Array, coeffs: Array, factors: Array, x: Array, spline: Array, clamp: bool, beyond: float, fill: bool,
    y: Array, piece: Array,
) -> None:  # fmt: skip
    """`factors` scale the leading terms, and the others are dropped. If `fill`, y is `beyond` outside the knots."""
    pieces, last_row = coeffs.shape[1], len(knots) - 1
    for first in range(0, len(x), _ABREAST):
        end, span = min(first + _ABREAST, len(x)), pieces
        piece[first:end] = 0
        while span > 1:
            half = span >> 1
            for i in range(first, end):
                piece[i] += half * (x[i] >= knots[min(spline[i], last_row), piece[i] + half])
            span -= half
        for i in range(first, end):
            row, j = min(spline[i], last_row), piece[i]
            start, stop = knots[row, j], knots[row, j + 1]
            d = np.float64(min(max(x[i], start), stop) if clamp else x[i]) - start
            total = 0.0
            for term in range(len(factors)):
                c = coeffs[spline[i], j, term] * factors[term]
                total = total * d + c if term else c
            y[i] = x[i] if np.isnan(x[i]) else beyond if fill and (x[i] < start or x[i] > stop) else total
