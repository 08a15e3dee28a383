"""The inputs of the loss, and their checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.tensors import to_host
from regcli.core.arrays import Array, working_type
from regcli.core.errors import InputError

FLAGS = ("centric", "mask")
_SCALARS = (float, int, np.floating, np.integer, np.bool_)


class Domain(NamedTuple):
    description: str
    contains: Callable[[Any], Any]


_NOT_NEGATIVE = Domain("a finite number, 0 or more", lambda x: (x >= 0) & (x < np.inf))
_POSITIVE = Domain("a finite number above 0", lambda x: (x > 0) & (x < np.inf))
DOMAINS = {
    "fo": _NOT_NEGATIVE,
    "fc": Domain("a finite number", np.isfinite),
    "sigma": _NOT_NEGATIVE,
    "alpha": _NOT_NEGATIVE,
    "beta": _POSITIVE,
    "epsilon": _POSITIVE,
}


class Terms(NamedTuple):
    """The inputs, in the kernel's order.

    Each after `fc` is an array like `fo`, or one Python float or bool for all rows.
    """

    fo: Any
    fc: Any
    sigma: Any
    alpha: Any
    beta: Any  # None where the variance is sigma squared
    epsilon: Any
    centric: Any
    mask: Any

    def arrays(self) -> Iterator[tuple[str, Any]]:
        for name, value in zip(self._fields, self, strict=True):
            if _is_array(value):
                yield name, value

    def converted(self, convert: Callable[[str, Any], Any]) -> Terms:
        """With `convert(name, array)` in place of each array."""
        return self._replace(**{name: convert(name, array) for name, array in self.arrays()})


class Evaluation(NamedTuple):
    """The loss, summed in float64, and each reflection's `gradient` in fc and own loss.

    The two arrays are 0 outside the mask.
    """

    total: Any
    gradient: Any
    losses: Any


def _is_array(value: Any) -> bool:
    return value is not None and type(value) not in (float, bool)


def gather(
    fo: Any, fc: Any, sigma: Any, centric: Any, mask: Any, alpha: Any, beta: Any, epsilon: Any
) -> Terms:
    """Fill in the defaults, and check the inputs that are plain numbers."""
    if sigma is None and beta is None:
        raise InputError("there is no variance; give sigma, beta or both")
    if epsilon is not None and beta is None:
        raise InputError("epsilon only multiplies beta; give beta too, or leave epsilon out")
    for name, value in (("fo", fo), ("fc", fc)):
        if value is None or isinstance(value, _SCALARS):
            raise InputError(
                f"{name}: expected an array with one amplitude per reflection, "
                f"and got {value!r:.40}"
            )
    sigma = _term("sigma", sigma, 0.0)
    alpha = _term("alpha", alpha, 1.0)
    beta = _term("beta", beta, None)
    centric = _term("centric", centric, False)
    mask = _term("mask", mask, True)
    epsilon = _term("epsilon", epsilon, 1.0)
    return Terms(fo, fc, sigma, alpha, beta, epsilon, centric, mask)


def _term(name: str, value: Any, default: float | None) -> Any:
    if value is None:
        return default
    if not isinstance(value, _SCALARS):
        return value
    if name in FLAGS:
        return bool(as_flags(name, np.asarray(value)))
    if not DOMAINS[name].contains(value):
        raise InputError(f"{name}: expected {DOMAINS[name].description}, and got {value}")
    return float(value)


def host_terms(terms: Terms) -> Terms:
    """The arrays in NumPy, and of one length.

    Flags become booleans. The rest become float32 if that holds fo and fc, and else float64.
    """
    terms = terms.converted(real_array)
    dtype = working_type(np.result_type(terms.fo.dtype, terms.fc.dtype))

    def conform(name: str, array: Array) -> Array:
        check_shape(name, array.shape, terms.fo.shape)
        with np.errstate(over="ignore"):
            array = as_flags(name, array) if name in FLAGS else array.astype(dtype, copy=False)
        return np.broadcast_to(array, terms.fo.shape)

    return terms.converted(conform)


def real_array(name: str, value: Any) -> Array:
    if "complex" in str(getattr(value, "dtype", "")):
        raise InputError(
            f"{name}: expected real amplitudes, and got complex numbers; take their absolute values"
        )
    array = to_host(value, name)
    if array.dtype.names:
        raise InputError(f"{name}: expected real numbers, and got records; choose one field")
    return array


def check_shape(name: str, shape: tuple[int, ...], fo_shape: tuple[int, ...]) -> None:
    """Every input has the shape of fo, but all except fc may also have no axes."""
    if len(fo_shape) != 1:
        raise InputError(
            f"fo: expected shape (N,), one amplitude per reflection, and got {tuple(fo_shape)}; "
            "flatten it"
        )
    if shape != fo_shape and (shape or name == "fc"):
        raise InputError(
            f"{name}: expected shape {tuple(fo_shape)} as fo has, and got {tuple(shape)}"
        )


def as_flags(name: str, values: Array) -> Array:
    if values.dtype == bool:
        return values
    wrong = (values != 0) & (values != 1)
    if wrong.any():
        raise InputError(f"{name}: expected booleans, or 0 and 1, and got {values[wrong][0]}")
    return values.astype(bool)


def why_not_finite(terms: Terms) -> InputError:
    """The error for host arrays whose total is NaN or infinite."""
    for name, values in terms.arrays():
        if name not in DOMAINS:
            continue
        domain = DOMAINS[name]
        rows = np.flatnonzero(~domain.contains(values) & terms.mask)
        if len(rows):
            return InputError(
                f"{name}[{rows[0]}] is {values[rows[0]]:g}, where {domain.description} was "
                f"expected ({len(rows):,} such in all); correct these rows, "
                "or leave them out with mask"
            )
    return InputError(
        f"the loss overflows {terms.fo.dtype}; check that fo, fc and the variance are on one scale"
    )
