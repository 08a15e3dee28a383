"""The inputs of the loss, and what makes them wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError

FLAGS = ("centric", "mask")
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)

_NOT_NEGATIVE = ("a finite number, 0 or more", lambda x: (x >= 0) & (x < np.inf))
_POSITIVE = ("a finite number above 0", lambda x: (x > 0) & (x < np.inf))
DOMAINS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "fo": _NOT_NEGATIVE,
    "fc": ("a finite number", np.isfinite),
    "sigma": _NOT_NEGATIVE,
    "alpha": _NOT_NEGATIVE,
    "beta": _POSITIVE,
    "epsilon": _POSITIVE,
}


class Terms(NamedTuple):
    """In the kernel's order. Each after `fc` is an array like `fo`, or one Python float or bool for all rows."""

    fo: Any
    fc: Any
    sigma: Any
    alpha: Any
    beta: Any  # None where the variance is sigma squared
    epsilon: Any
    centric: Any
    mask: Any

    def arrays(self) -> Iterator[tuple[str, Any]]:
        return (
            (name, value)
            for name, value in zip(self._fields, self, strict=True)
            if _is_array(value)
        )

    def converted(self, convert: Callable[[str, Any], Any]) -> Terms:
        pairs = zip(self._fields, self, strict=True)
        return Terms(
            *[convert(name, value) if _is_array(value) else value for name, value in pairs]
        )


class Evaluation(NamedTuple):
    """`total` is summed in float64. `gradient` (in fc) and `losses` are per reflection, and 0 outside the mask."""

    total: Any
    gradient: Any
    losses: Any


def _is_array(value: Any) -> bool:
    return value is not None and type(value) not in (float, bool)


def gather(
    fo: Any, fc: Any, sigma: Any, centric: Any, mask: Any, alpha: Any, beta: Any, epsilon: Any
) -> Terms:
    """Fill in the defaults, and check the plain numbers."""
    if sigma is None and beta is None:
        raise InputError("there is no variance; give sigma, beta or both")
    if epsilon is not None and beta is None:
        raise InputError("epsilon only multiplies beta; give beta too, or leave epsilon out")
    for name, value in (("fo", fo), ("fc", fc)):
        if value is None or isinstance(value, _NUMBERS):
            raise InputError(
                f"{name}: expected an array with one amplitude per reflection, and got {value!r:.40}"
            )
    numbers = (
        _number("sigma", sigma, 0.0),
        _number("alpha", alpha, 1.0),
        _number("beta", beta, None),
    )
    flags = _number("centric", centric, False), _number("mask", mask, True)
    return Terms(fo, fc, *numbers, _number("epsilon", epsilon, 1.0), *flags)


def _number(name: str, value: Any, default: float | None) -> Any:
    if value is None:
        return default
    if not isinstance(value, _NUMBERS):
        return value
    if name in FLAGS:
        return bool(as_flags(name, np.asarray(value)))
    if not DOMAINS[name][1](value):
        raise InputError(f"{name}: expected {DOMAINS[name][0]}, and got {value}")
    return float(value)


def check_shape(name: str, shape: tuple[int, ...], fo: tuple[int, ...]) -> None:
    if len(fo) != 1:
        raise InputError(
            f"fo: expected shape (N,), one amplitude per reflection, and got {tuple(fo)}; flatten it"
        )
    if shape != fo and (shape or name == "fc"):
        raise InputError(f"{name}: expected shape {tuple(fo)} as fo has, and got {tuple(shape)}")


def as_flags(name: str, values: Array) -> Array:
    if values.dtype != bool and (wrong := (values != 0) & (values != 1)).any():
        raise InputError(f"{name}: expected booleans, or 0 and 1, and got {values[wrong][0]}")
    return values.astype(bool, copy=False)


def explain(terms: Terms) -> InputError:
    """Why the total over these host arrays is not finite."""
    for name, values in terms.arrays():
        if name in DOMAINS and len(rows := np.flatnonzero(~DOMAINS[name][1](values) & terms.mask)):
            return InputError(
                f"{name}[{rows[0]}] is {values[rows[0]]:g}, where {DOMAINS[name][0]} was expected ({len(rows):,} such "
                "in all); correct these rows, or leave them out with mask"
            )
    return InputError(
        f"the loss overflows {terms.fo.dtype}; check that fo, fc and the variance are on one scale"
    )
