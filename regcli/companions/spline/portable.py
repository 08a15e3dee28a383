"""The evaluation in whole-array operations that NumPy and torch share, so it runs on any device that torch has."""

from __future__ import annotations

from typing import Any

from regcli.companions.spline.job import Wanted, library


def evaluate(knots: Any, coeffs: Any, x: Any, spline: Any, wanted: Wanted) -> tuple[Any, Any]:
    """The value and piece of each x[i] in spline[i]. `knots` is (S, K) or (1, K), and `coeffs` (S, K-1, D+1)."""
    xp, (_, pieces, terms) = library(x), coeffs.shape
    flat, row = knots.reshape(-1), spline * (pieces + 1 if len(knots) > 1 else 0)
    at, span = row, pieces
    while span > 1:
        half = span >> 1
        at = at + half * (x >= flat[at + half])
        span -= half
    piece, start, within = at - row, flat[at], x
    if wanted.outside != "extrapolate":
        stop = flat[at + 1]
        within = xp.where(x < start, start, xp.where(x > stop, stop, x))
    own, d = coeffs.reshape(-1, terms)[spline * pieces + piece], within - start
    y = xp.zeros_like(x)
    for term, factor in enumerate(wanted.factors(terms)):
        y = (y * d if term else y) + own[:, term] * factor
    if wanted.beyond is not None:
        y = xp.where(within == x, y, wanted.beyond)
    return xp.where(xp.isnan(x), x, y), piece
