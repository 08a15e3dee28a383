"""Piecewise polynomials on the CPU."""

from __future__ import annotations

import numpy as np

from regcli_kernels.cpu.vec3 import Array
from regcli_kernels.runtime.cpu_loop import loop

_ABREAST = 64  # searches that advance together, so that their cache misses overlap


def evaluate(
    knots: Array, coeffs: Array, factors: Array, x: Array, spline: Array, clamp: bool, beyond: float, fill: bool,
    y: Array, piece: Array,
) -> None:  # fmt: skip
    """`factors` scale the leading terms, and the others are dropped. If `fill`, y is `beyond` outside the knots."""
    at, seen = np.empty(_ABREAST, np.int64), np.empty(_ABREAST, x.dtype)
    stride = knots.shape[1] if len(knots) > 1 else 0
    _evaluate(
        knots.reshape(-1),
        stride,
        coeffs,
        factors,
        x,
        spline,
        clamp,
        float(beyond),
        fill,
        at,
        seen,
        y,
        piece,
    )


@loop
def _evaluate(
    flat: Array, stride: int, coeffs: Array, factors: Array, x: Array, spline: Array, clamp: bool, beyond: float,
    fill: bool, at: Array, seen: Array, y: Array, piece: Array,
) -> None:  # fmt: skip
    for first in range(0, len(x), _ABREAST):
        queries, span = x[first : first + _ABREAST], coeffs.shape[1]
        for lane in range(len(queries)):
            at[lane] = spline[first + lane] * stride
        while span > 1:
            half = span >> 1
            for lane in range(
                len(queries)
            ):  # in one loop with the comparison, this compiles to an erratic branch
                seen[lane] = flat[np.uint64(at[lane] + half)]
            for lane in range(len(queries)):
                at[lane] += half * (queries[lane] >= seen[lane])
            span -= half
        for lane in range(len(queries)):
            i = first + lane
            j = piece[i] = at[lane] - spline[i] * stride
            start, stop = flat[at[lane]], flat[at[lane] + 1]
            d = np.float64(min(max(x[i], start), stop) if clamp else x[i]) - start
            total = 0.0
            for term in range(len(factors)):
                c = coeffs[spline[i], j, term] * factors[term]
                total = total * d + c if term else c
            y[i] = (
                x[i]
                if np.isnan(x[i])
                else beyond
                if fill and (x[i] < start or x[i] > stop)
                else total
            )
