"""Spline evaluation on the CPU, in Numba's loop or in whole-array operations."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.spline.inputs import Settings, library_of
from regcli.core.arrays import Array, blocks

_BLOCK = 1 << 15  # queries that a thread takes at a time


def evaluate(
    knots: Array, coeffs: Array, x: Array, settings: Settings, compiled: bool
) -> tuple[Array, Array]:
    """The value and the segment of each query. `x` is flat, with each spline's queries together."""
    y = np.empty_like(x)
    segment = np.empty(len(x), np.int32)

    def splines_of(rows: slice) -> Array:
        return np.arange(rows.start, rows.stop) // (len(x) // len(coeffs))

    def with_numpy(rows: slice) -> None:
        with np.errstate(all="ignore"):  # far queries overflow to infinity, as they should
            y[rows], segment[rows] = vectorized(knots, coeffs, x[rows], splines_of(rows), settings)

    def with_numba(rows: slice) -> None:
        loops.evaluate(
            knots,
            coeffs,
            np.array(settings.factors(coeffs.shape[2])),
            x[rows],
            splines_of(rows),
            settings.outside == "clamp",
            settings.fill_value or 0.0,
            settings.fill_value is not None,
            y[rows],
            segment[rows],
        )

    if compiled:
        from regcli_kernels.cpu import spline as loops
    in_parallel(with_numba if compiled else with_numpy, blocks(len(x), _BLOCK))
    return y, segment


def vectorized(knots: Any, coeffs: Any, x: Any, spline: Any, settings: Settings) -> tuple[Any, Any]:
    """The value and the segment of each x[i] in spline[i].

    `knots` is (S, K) or (1, K), and `coeffs` is (S, K-1, D+1). NumPy and torch share all of these
    operations, so this also runs on any device that torch has.
    """
    library = library_of(x)
    _, segments, terms = coeffs.shape
    flat_knots = knots.reshape(-1)
    first_knot = spline * (segments + 1 if len(knots) > 1 else 0)

    # Bisect for the knot on the left of each query.
    left = first_knot
    span = segments
    while span > 1:
        half = span // 2
        left = left + half * (x >= flat_knots[left + half])
        span -= half
    segment = left - first_knot

    start = flat_knots[left]
    clamped = x
    if settings.outside != "extrapolate":
        stop = flat_knots[left + 1]
        clamped = library.where(x < start, start, library.where(x > stop, stop, x))

    # Horner's rule.
    polynomial = coeffs.reshape(-1, terms)[spline * segments + segment]
    offset = clamped - start
    y = library.zeros_like(x)
    for term, factor in enumerate(settings.factors(terms)):
        if term:
            y = y * offset
        y = y + polynomial[:, term] * factor
    if settings.fill_value is not None:
        y = library.where(clamped == x, y, settings.fill_value)
    return library.where(library.isnan(x), x, y), segment
