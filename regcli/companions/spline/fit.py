"""Coefficients from values at the knots, or from SciPy's objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.spline.arrays import real
from regcli.companions.spline.job import (
    check_finite,
    check_knots,
    count_knots,
    count_splines,
    one_of,
)
from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError

KINDS, ENDS = ("linear", "cubic"), ("not-a-knot", "natural")


def through(knots: Array, values: Array, kind: str, ends: str) -> Array:
    """Worked out in float64, and stored in the wider of the two arrays' types."""
    one_of("kind", kind, KINDS), one_of("ends", ends, ENDS)
    count = count_knots(knots.shape)
    if values.ndim not in (1, 2) or values.shape[-1] != count:
        raise InputError(
            f"values: expected shape (S, {count}), one value at each knot, and got {values.shape}"
        )
    splines = count_splines(knots.shape, "values", values.shape[:-1])
    check_knots(knots)
    check_finite("values", values)
    coeffs = np.empty(
        (splines, count - 1, 2 if kind == "linear" else 4), np.result_type(knots, values)
    )
    rows, heights = knots.reshape(-1, count), values.reshape(-1, count)

    def work(some: slice) -> None:
        with np.errstate(all="ignore"):
            f = heights[some].astype(np.float64)
            h = np.diff((rows[some] if len(rows) > 1 else rows).astype(np.float64))
            slope = np.diff(f) / h
            if kind == "cubic":
                m = _curvatures(h, slope, ends)
                coeffs[some, :, 0], coeffs[some, :, 1] = np.diff(m) / (6 * h), m[:, :-1] / 2
                slope -= h * (2 * m[:, :-1] + m[:, 1:]) / 6
            coeffs[some, :, -2], coeffs[some, :, -1] = slope, f[:, :-1]
        if not np.isfinite(coeffs[some]).all():
            raise InputError(
                f"values: the slopes between them overflow {coeffs.dtype}; rescale them or the knots"
            )

    in_parallel(work, blocks(splines, max((1 << 16) // count, 1)))
    return coeffs if values.ndim == 2 else coeffs[0]


def _curvatures(h: Array, slope: Array, ends: str) -> Array:
    """The second derivative at each knot, for pieces of widths `h`."""
    m = np.zeros((len(slope), h.shape[1] + 1))
    if h.shape[1] == 1:
        return m
    below, diagonal, above, jumps = (
        h[:, :-1].copy(),
        2 * (h[:, :-1] + h[:, 1:]),
        h[:, 1:].copy(),
        6 * np.diff(slope),
    )
    if ends == "not-a-knot" and h.shape[1] == 2:  # the parabola through three points
        return m + jumps / (1.5 * diagonal)
    below[:, 0] = above[:, -1] = 0
    # The third derivative is the same in the two pieces at each end, which gives the end's unknown from the next two.
    sides = [(0, 1, above), (-1, -1, below)] if ends == "not-a-knot" else []
    for end, inward, neighbour in sides:
        ratio = h[:, end] / h[:, end + inward]
        diagonal[:, end] += h[:, end] * (1 + ratio)
        neighbour[:, end] -= h[:, end] * ratio
    m[:, 1:-1] = _solve_tridiagonal(below, diagonal, above, jumps)
    for end, inward, _ in sides:
        near, far = m[:, end + inward], m[:, end + 2 * inward]
        m[:, end] = near + (near - far) * h[:, end] / h[:, end + inward]
    return m


def _solve_tridiagonal(below: Array, diagonal: Array, above: Array, right: Array) -> Array:
    """Cyclic reduction along the last axis, which suits one long spline as well as many short ones.

    It needs no pivoting, because the diagonal dominates.
    """
    size = right.shape[1]
    if size == 1:
        return right / diagonal
    if size % 2 == 0:
        padding = zip((below, diagonal, above, right), (0, 1, 0, 0), strict=True)
        below, diagonal, above, right = (
            np.hstack([part, np.full((len(part), 1), pad)]) for part, pad in padding
        )
    before, odd, after = np.s_[:, :-1:2], np.s_[:, 1::2], np.s_[:, 2::2]
    up, down = -below[odd] / diagonal[before], -above[odd] / diagonal[after]
    solved = np.zeros((len(right), right.shape[1] + 2))  # with a zero beyond each end
    solved[:, 2:-1:2] = _solve_tridiagonal(
        up * below[before],
        diagonal[odd] + up * above[before] + down * below[after],
        down * above[after],
        right[odd] + up * right[before] + down * right[after],
    )
    even = np.s_[:, ::2]
    solved[:, 1::2] = (
        right[even] - below[even] * solved[:, :-1:2] - above[even] * solved[:, 2::2]
    ) / diagonal[even]
    return solved[:, 1 : size + 1]


def unpack(polynomials: Sequence[Any]) -> tuple[Array, Array]:
    """The knots and coefficients of PPoly objects. Each column of a vector-valued one is a spline."""
    parts = [_unpack_one(polynomial) for polynomial in polynomials]
    if len(counts := sorted({len(knots) for knots, _ in parts})) != 1:
        raise InputError(
            f"PPoly: expected one or more with equally many knots, and got {counts}; group them by that"
        )
    terms = max(coeffs.shape[2] for _, coeffs in parts)
    stacked = np.concatenate(
        [np.pad(coeffs, ((0, 0), (0, 0), (terms - coeffs.shape[2], 0))) for _, coeffs in parts]
    )
    if all(np.array_equal(knots, parts[0][0]) for knots, _ in parts):
        return parts[0][0], stacked
    return np.repeat(
        [knots for knots, _ in parts], [len(coeffs) for _, coeffs in parts], axis=0
    ), stacked


def _unpack_one(polynomial: Any) -> tuple[Array, Array]:
    # BPoly has the same attributes in another basis, so the class decides.
    if not any(kind.__name__ == "PPoly" for kind in type(polynomial).__mro__):
        raise InputError(
            f"expected SciPy's PPoly, and got {type(polynomial).__name__}; convert it with PPoly.from_spline or "
            "PPoly.from_bernstein_basis, or pass knots and coeffs"
        )
    knots, coeffs = real(polynomial.x, "PPoly.x"), real(polynomial.c, "PPoly.c")
    wide = np.diff(knots) != 0  # a B-spline's repeated knots leave empty pieces
    return np.append(knots[:-1][wide], knots[-1]), coeffs.reshape(*coeffs.shape[:2], -1).T[:, wide]


def outside_of(polynomials: Sequence[Any]) -> str:
    modes = {polynomial.extrapolate for polynomial in polynomials}
    if modes not in ({True}, {False}):
        raise InputError(
            "PPoly: expected extrapolate to be True in all or False in all; pass outside=, and wrap x into the period "
            "yourself if they are periodic"
        )
    return "extrapolate" if modes == {True} else "nan"
