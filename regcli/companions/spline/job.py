"""What an evaluation is asked for, and the checks on its arrays. They serve NumPy arrays and torch tensors alike."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.tensors import is_tensor
from regcli.core.arrays import blocks
from regcli.core.errors import InputError

Shape = tuple[int, ...]
OUTSIDE = ("extrapolate", "clamp", "nan")
_MOST_KNOTS = 1 << 30  # pieces are numbered in 32 bits


class Wanted(NamedTuple):
    derivative: int = 0
    outside: str = "extrapolate"
    indices: bool = False

    def checked(self) -> Wanted:
        if not isinstance(self.derivative, numbers.Integral) or self.derivative < 0:
            raise InputError(
                f"derivative: expected a whole number from 0 up, and got {self.derivative!r}"
            )
        return Wanted(
            int(self.derivative), one_of("outside", self.outside, OUTSIDE), bool(self.indices)
        )

    def factors(self, terms: int) -> list[float]:
        """What differentiation multiplies the leading coefficients by. The others vanish."""
        powers = range(terms - 1, self.derivative - 1, -1)
        return [math.prod(range(power, power - self.derivative, -1), start=1.0) for power in powers]

    @property
    def beyond(self) -> float | None:
        """The result outside the knots, where that is a constant."""
        return (
            math.nan
            if self.outside == "nan"
            else 0.0
            if self.outside == "clamp" and self.derivative
            else None
        )


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")
    return value


def library(array: Any) -> Any:
    return sys.modules["torch"] if is_tensor(array) else np


def count_knots(knots: Shape) -> int:
    if len(knots) not in (1, 2) or not 2 <= knots[-1] <= _MOST_KNOTS or 0 in knots:
        raise InputError(
            f"knots: expected shape (S, K), or (K,) if shared, with K of 2 or more, and got {knots}"
        )
    return knots[-1]


def count_splines(knots: Shape, name: str, leading: Shape) -> int:
    """`leading` is the shape of the array `name` before its axis of knots or pieces."""
    splines = math.prod(leading)
    if splines == 0:
        raise InputError(f"{name}: expected at least one spline, and got none")
    if math.prod(knots[:-1]) not in (1, splines):
        raise InputError(
            f"knots: expected shape ({splines}, {knots[-1]}) as {name} has {splines} spline(s), or ({knots[-1]},) if "
            f"shared, and got {knots}"
        )
    return splines


def table_shape(knots: Shape, coeffs: Shape) -> tuple[int, int, int]:
    """Splines, pieces and terms."""
    pieces = count_knots(knots) - 1
    if len(coeffs) not in (2, 3) or coeffs[-2] != pieces or coeffs[-1] == 0:
        advice = (
            "; transpose it if it is SciPy's PPoly.c"
            if coeffs[1:2] == (pieces,) or coeffs[-1:] == (pieces,)
            else ""
        )
        raise InputError(
            f"coeffs: expected shape (S, {pieces}, D+1) for {pieces + 1} knots and degree D, and got {coeffs}{advice}"
        )
    return count_splines(knots, "coeffs", coeffs[:-2]), pieces, coeffs[-1]


def result_shape(x: Shape, splines: int) -> Shape:
    if splines == 1:
        return x
    if x and x[0] not in (1, splines):
        raise InputError(
            f"x: expected shape ({splines},) for one query per spline, ({splines}, Q) for Q each, or (1, Q) for the "
            f"same Q in all, and got {x}"
        )
    return (splines, *x[1:])


def check_finite(name: str, array: Any) -> None:
    xp, flat = library(array), array.reshape(-1)
    for some in blocks(len(flat), _block(array)):
        with np.errstate(all="ignore"):
            suspect = not xp.isfinite(
                flat[some].sum()
            )  # one pass that writes nothing; it may also just overflow
        if suspect and not (good := xp.isfinite(flat[some])).all():
            at = some.start + _first_false(good)
            place = ", ".join(map(str, np.unravel_index(at, tuple(array.shape))))
            raise InputError(
                f"{name}: expected finite numbers, and {name}[{place}] is {flat[at].item()}; replace it"
            )


def check_knots(knots: Any) -> None:
    check_finite("knots", knots)
    rows = knots.reshape(-1, knots.shape[-1])
    for some in blocks(len(rows), max(_block(knots) // rows.shape[1], 1)):
        if not (good := rows[some, 1:] > rows[some, :-1]).all():
            row, k = divmod(_first_false(good), rows.shape[1] - 1)
            place = f"{some.start + row}, " if knots.ndim == 2 else ""
            before, after = rows[some.start + row, k : k + 2].tolist()
            raise InputError(
                f"knots: expected each to be above the one before, and in {str(knots.dtype).removeprefix('torch.')} "
                f"knots[{place}{k + 1}] is {after:.9g} after {before:.9g}; sort them and drop repeats"
            )


def _block(array: Any) -> int:
    return 1 << 26 if is_tensor(array) else 1 << 18  # a GPU waits for the host after each


def _first_false(good: Any) -> int:
    return int(np.argmin(good.cpu().numpy() if is_tensor(good) else good))
