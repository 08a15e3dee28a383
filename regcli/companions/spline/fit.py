"""Spline coefficients from values at the knots, or from SciPy's objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.choices import SPLINE_ENDS, SPLINE_KINDS
from regcli.companions.spline import inputs
from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError


def interpolate(knots: Array, values: Array, kind: str, ends: str) -> Array:
    """The coefficients, computed in float64 and stored in the wider of the two arrays' types."""
    inputs.check_choice("kind", kind, SPLINE_KINDS)
    inputs.check_choice("ends", ends, SPLINE_ENDS)
    count = inputs.count_knots(knots.shape)
    if values.ndim not in (1, 2) or values.shape[-1] != count:
        raise InputError(
            f"values: expected shape (S, {count}), one value at each knot, and got {values.shape}"
        )
    splines = inputs.count_splines(knots.shape, "values", values.shape[:-1])
    inputs.check_knots(knots)
    inputs.check_finite("values", values)
    terms = 2 if kind == "linear" else 4
    coeffs = np.empty((splines, count - 1, terms), np.result_type(knots, values))
    knot_rows = knots.reshape(-1, count)
    value_rows = values.reshape(-1, count)

    def fit_block(rows: slice) -> None:
        own_knots = knot_rows[rows] if len(knot_rows) > 1 else knot_rows
        with np.errstate(all="ignore"):
            y = value_rows[rows].astype(np.float64)
            h = np.diff(own_knots.astype(np.float64))
            slope = np.diff(y) / h
            if kind == "cubic":
                m = _second_derivatives(h, slope, ends)
                coeffs[rows, :, 0] = np.diff(m) / (6 * h)
                coeffs[rows, :, 1] = m[:, :-1] / 2
                slope -= h * (2 * m[:, :-1] + m[:, 1:]) / 6
            coeffs[rows, :, -2] = slope
            coeffs[rows, :, -1] = y[:, :-1]
        if not np.isfinite(coeffs[rows]).all():
            raise InputError(
                f"values: the slopes between them overflow {coeffs.dtype}; "
                "rescale them or the knots"
            )

    in_parallel(fit_block, blocks(splines, max((1 << 16) // count, 1)))
    return coeffs if values.ndim == 2 else coeffs[0]


def _second_derivatives(h: Array, slope: Array, ends: str) -> Array:
    """A cubic spline's second derivative at each knot, from its segments' widths and slopes."""
    segments = h.shape[1]
    m = np.zeros((len(slope), segments + 1))
    if segments == 1:
        return m
    below = h[:, :-1].copy()
    diagonal = 2 * (h[:, :-1] + h[:, 1:])
    above = h[:, 1:].copy()
    right = 6 * np.diff(slope)
    if ends == "not-a-knot" and segments == 2:  # the parabola through three points
        return m + right / (1.5 * diagonal)
    below[:, 0] = above[:, -1] = 0
    if ends == "natural":
        m[:, 1:-1] = _solve_tridiagonal(below, diagonal, above, right)
        return m

    # Not-a-knot: the two segments at each end share their third derivative. That expresses the
    # end's unknown by the next two, so it is eliminated before the solve and recovered after it.
    for end, inward, off_diagonal in ((0, 1, above), (-1, -1, below)):
        ratio = h[:, end] / h[:, end + inward]
        diagonal[:, end] += h[:, end] * (1 + ratio)
        off_diagonal[:, end] -= h[:, end] * ratio
    m[:, 1:-1] = _solve_tridiagonal(below, diagonal, above, right)
    for end, inward in ((0, 1), (-1, -1)):
        near = m[:, end + inward]
        far = m[:, end + 2 * inward]
        m[:, end] = near + (near - far) * h[:, end] / h[:, end + inward]
    return m


def _solve_tridiagonal(below: Array, diagonal: Array, above: Array, right: Array) -> Array:
    """Cyclic reduction along the last axis, which suits one long spline and many short ones alike.

    It needs no pivoting, because the diagonal dominates.
    """
    size = right.shape[1]
    if size == 1:
        return right / diagonal
    if size % 2 == 0:  # add the equation x = 0, to make the size odd
        below = _with_column(below, 0)
        diagonal = _with_column(diagonal, 1)
        above = _with_column(above, 0)
        right = _with_column(right, 0)

    # Eliminate the even unknowns from the odd equations, and solve those.
    before, odd, after = np.s_[:, :-1:2], np.s_[:, 1::2], np.s_[:, 2::2]
    up = -below[odd] / diagonal[before]
    down = -above[odd] / diagonal[after]
    solution = np.zeros((len(right), right.shape[1] + 2))  # with a zero beyond each end
    solution[:, 2:-1:2] = _solve_tridiagonal(
        up * below[before],
        diagonal[odd] + up * above[before] + down * below[after],
        down * above[after],
        right[odd] + up * right[before] + down * right[after],
    )

    even = np.s_[:, ::2]
    remainder = right[even] - below[even] * solution[:, :-1:2] - above[even] * solution[:, 2::2]
    solution[:, 1::2] = remainder / diagonal[even]
    return solution[:, 1 : size + 1]


def _with_column(array: Array, value: int) -> Array:
    return np.hstack([array, np.full((len(array), 1), value)])


def unpack(polynomials: Sequence[Any]) -> tuple[Array, Array]:
    """The knots and coeffs of PPoly objects. Each column of a vector-valued one is a spline."""
    unpacked = [_unpack_one(polynomial) for polynomial in polynomials]
    all_knots = [knots for knots, _ in unpacked]
    all_coeffs = [coeffs for _, coeffs in unpacked]
    counts = sorted({len(knots) for knots in all_knots})
    if len(counts) != 1:
        raise InputError(
            f"PPoly: expected one or more with equally many knots, and got {counts}; "
            "group them by that"
        )
    terms = max(coeffs.shape[2] for coeffs in all_coeffs)
    padded = [
        np.pad(coeffs, ((0, 0), (0, 0), (terms - coeffs.shape[2], 0))) for coeffs in all_coeffs
    ]
    stacked = np.concatenate(padded)
    if all(np.array_equal(knots, all_knots[0]) for knots in all_knots):
        return all_knots[0], stacked
    return np.repeat(all_knots, [len(coeffs) for coeffs in all_coeffs], axis=0), stacked


def _unpack_one(polynomial: Any) -> tuple[Array, Array]:
    # BPoly has the same attributes in another basis, so the class decides.
    if not any(base.__name__ == "PPoly" for base in type(polynomial).__mro__):
        raise InputError(
            f"expected SciPy's PPoly, and got {type(polynomial).__name__}; convert it with "
            "PPoly.from_spline or PPoly.from_bernstein_basis, or pass knots and coeffs"
        )
    knots = inputs.real_array(polynomial.x, "PPoly.x")
    coeffs = inputs.real_array(polynomial.c, "PPoly.c")
    coeffs = coeffs.reshape(*coeffs.shape[:2], -1).T
    nonempty = np.diff(knots) != 0  # a B-spline's repeated knots leave empty segments
    return np.append(knots[:-1][nonempty], knots[-1]), coeffs[:, nonempty]


def outside_of(polynomials: Sequence[Any]) -> str:
    """The value of `outside` that does what these PPoly objects do."""
    modes = {polynomial.extrapolate for polynomial in polynomials}
    if modes not in ({True}, {False}):
        raise InputError(
            "PPoly: expected extrapolate to be True in all or False in all; pass outside=, "
            "and wrap x into the period yourself if they are periodic"
        )
    return "extrapolate" if modes == {True} else "nan"
