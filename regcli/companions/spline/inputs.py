"""The settings of an evaluation, and the checks on its NumPy arrays or torch tensors."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.device import Request
from regcli.backends.tensors import is_tensor, to_host
from regcli.companions import dispatch
from regcli.companions.choices import SPLINE_OUTSIDE
from regcli.core.arrays import Array, blocks, working_type
from regcli.core.errors import InputError

Shape = tuple[int, ...]
_MAX_KNOTS = 1 << 30  # segments are numbered in 32 bits


class Settings(NamedTuple):
    derivative: int = 0
    outside: str = "extrapolate"
    indices: bool = False  # whether each query's segment is returned too

    def checked(self) -> Settings:
        if not isinstance(self.derivative, numbers.Integral) or self.derivative < 0:
            raise InputError(
                f"derivative: expected a whole number from 0 up, and got {self.derivative!r}"
            )
        check_choice("outside", self.outside, SPLINE_OUTSIDE)
        return Settings(int(self.derivative), self.outside, bool(self.indices))

    def factors(self, terms: int) -> list[float]:
        """What differentiation multiplies the leading coefficients by. The others vanish."""
        powers = range(terms - 1, self.derivative - 1, -1)
        return [math.prod(range(power, power - self.derivative, -1), start=1.0) for power in powers]

    @property
    def fill_value(self) -> float | None:
        """The result outside the knots, if that is a constant."""
        if self.outside == "nan":
            return math.nan
        if self.outside == "clamp" and self.derivative:
            return 0.0
        return None


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} cannot be {value!r}; choose from {', '.join(choices)}")


def parse_device(device: object) -> Request:
    """The devices of every other job, and also `mps`."""
    name = dispatch.device_name(None if device is None else str(device))
    if name.strip().lower() in ("mps", "mps:0"):
        return Request("mps")
    try:
        return Request.parse(name)
    except InputError as error:
        raise InputError(f"{error}, mps") from None


def real_array(value: Any, name: str) -> Array:
    """`value` as a contiguous float32 or float64 array."""
    array = to_host(value, name)
    if array.dtype.names:
        raise InputError(
            f"{name}: expected plain numbers, and got records; pass one of their fields"
        )
    return np.require(array, working_type(array.dtype), ["C", "A", "E"])


def library_of(array: Any) -> Any:
    """The module `torch` or `numpy`."""
    return sys.modules["torch"] if is_tensor(array) else np


def count_knots(knots: Shape) -> int:
    if len(knots) not in (1, 2) or not 2 <= knots[-1] <= _MAX_KNOTS or 0 in knots:
        raise InputError(
            f"knots: expected shape (S, K), or (K,) if shared, with K of 2 or more, and got {knots}"
        )
    return knots[-1]


def count_splines(knots: Shape, name: str, leading: Shape) -> int:
    """`leading` is the shape of the array `name` before its axis of knots or segments."""
    splines = math.prod(leading)
    if splines == 0:
        raise InputError(f"{name}: expected at least one spline, and got none")
    if math.prod(knots[:-1]) not in (1, splines):
        raise InputError(
            f"knots: expected shape ({splines}, {knots[-1]}) as {name} has {splines} spline(s), "
            f"or ({knots[-1]},) if shared, and got {knots}"
        )
    return splines


def table_shape(knots: Shape, coeffs: Shape) -> tuple[int, int, int]:
    """The numbers of splines, of segments in each, and of terms in each polynomial."""
    segments = count_knots(knots) - 1
    if len(coeffs) not in (2, 3) or coeffs[-2] != segments or coeffs[-1] == 0:
        transposed = coeffs[1:2] == (segments,) or coeffs[-1:] == (segments,)
        advice = "; transpose it if it is SciPy's PPoly.c" if transposed else ""
        raise InputError(
            f"coeffs: expected shape (S, {segments}, D+1) for {segments + 1} knots and degree D, "
            f"and got {coeffs}{advice}"
        )
    return count_splines(knots, "coeffs", coeffs[:-2]), segments, coeffs[-1]


def result_shape(x: Shape, splines: int) -> Shape:
    if splines == 1:
        return x
    if x and x[0] not in (1, splines):
        raise InputError(
            f"x: expected shape ({splines},) for one query per spline, ({splines}, Q) for Q each, "
            f"or (1, Q) for the same Q in all, and got {x}"
        )
    return (splines, *x[1:])


def check_finite(name: str, array: Any) -> None:
    library = library_of(array)
    flat = array.reshape(-1)
    for block in blocks(len(flat), _block_size(array)):
        # A sum is the fastest test, since it writes nothing. But finite values can overflow it.
        with np.errstate(all="ignore"):
            if library.isfinite(flat[block].sum()):
                continue
        finite = library.isfinite(flat[block])
        if not finite.all():
            first = block.start + _first_false(finite)
            index = ", ".join(map(str, np.unravel_index(first, tuple(array.shape))))
            raise InputError(
                f"{name}: expected finite numbers, and {name}[{index}] is {flat[first].item()}; "
                "replace it"
            )


def check_knots(knots: Any) -> None:
    check_finite("knots", knots)
    rows = knots.reshape(-1, knots.shape[-1])
    for block in blocks(len(rows), max(_block_size(knots) // rows.shape[1], 1)):
        rising = rows[block, 1:] > rows[block, :-1]
        if rising.all():
            continue
        row, knot = divmod(_first_false(rising), rows.shape[1] - 1)
        row += block.start
        before, after = rows[row, knot : knot + 2].tolist()
        index = f"{row}, {knot + 1}" if knots.ndim == 2 else knot + 1
        dtype = str(knots.dtype).removeprefix("torch.")
        raise InputError(
            f"knots: expected each to be above the one before, and in {dtype} knots[{index}] is "
            f"{after:.9g} after {before:.9g}; sort them and drop repeats"
        )


def _block_size(array: Any) -> int:
    """Tensors get large blocks, because a GPU waits for the host after each."""
    return 1 << 26 if is_tensor(array) else 1 << 18


def _first_false(flags: Any) -> int:
    return int(np.argmin(flags.cpu().numpy() if is_tensor(flags) else flags))
