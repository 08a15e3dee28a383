"""The Python entry points."""

from __future__ import annotations

import functools
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from regcli.backends.tensors import is_tensor
from regcli.companions.spline import arrays, fit
from regcli.companions.spline.job import (
    OUTSIDE,
    Wanted,
    check_finite,
    check_knots,
    one_of,
    table_shape,
)
from regcli.core.errors import InputError


class Splines:
    """S piecewise polynomials, checked and indexed once to be evaluated many times.

    `knots` is (S, K), or (K,) if shared. `coeffs` is (S, K-1, D+1), highest power first, about each piece's left knot.
    Contiguous float32 and float64 arrays are not copied, and the knots must not change afterwards. `outside` is
    "extrapolate", "clamp" or "nan". `device` says where NumPy arrays are evaluated; tensors stay where they lie.
    """

    def __init__(
        self, knots: Any, coeffs: Any, *, outside: str = "extrapolate", device: object = None
    ) -> None:
        self.outside, self.device = one_of("outside", outside, OUTSIDE), device
        if where := _torch_device(coeffs, knots):
            knots, coeffs = (
                _tensors().real(knots, "knots", where),
                _tensors().real(coeffs, "coeffs", where),
            )
        else:
            knots, coeffs = arrays.real(knots, "knots"), arrays.real(coeffs, "coeffs")
        self._count, _, terms = table_shape(tuple(knots.shape), tuple(coeffs.shape))
        check_knots(knots)
        check_finite("coeffs", coeffs)
        self._knots, self._coeffs, self.degree = knots, coeffs, terms - 1
        self._guide = _tensors().guide_of(knots) if where else None

    @classmethod
    def from_values(
        cls,
        knots: Any,
        values: Any,
        kind: str = "cubic",
        *,
        ends: str = "not-a-knot",
        **options: Any,
    ) -> Splines:
        """The "linear" or "cubic" splines through `values` (S, K). A cubic's `ends` may also be "natural"."""
        for name, array in (("knots", knots), ("values", values)):
            if getattr(array, "requires_grad", False):
                raise InputError(
                    f"{name}: the fit is not differentiable; detach it, or compute coeffs in torch"
                )
        coeffs = fit.through(arrays.real(knots, "knots"), arrays.real(values, "values"), kind, ends)
        where = _torch_device(values, knots)
        return cls(knots, _tensors().real(coeffs, "coeffs", where) if where else coeffs, **options)

    @classmethod
    def from_ppoly(
        cls, polynomials: Any, *, outside: str | None = None, device: object = None
    ) -> Splines:
        """From a SciPy PPoly (a CubicSpline, say) or a list of them. `outside` defaults to what they do."""
        polynomials = polynomials if isinstance(polynomials, list | tuple) else [polynomials]
        return cls(
            *fit.unpack(polynomials), outside=outside or fit.outside_of(polynomials), device=device
        )

    @property
    def knots(self) -> Any:
        return self._knots

    @property
    def coeffs(self) -> Any:
        return self._coeffs

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<{self._count:,} spline(s) of degree {self.degree} with {self._knots.shape[-1]:,} knots>"

    def to(self, device: Any, dtype: Any = None) -> Splines:
        """The same splines as tensors on one of torch's devices."""
        import torch

        tables = (
            torch.as_tensor(table, dtype=dtype, device=device)
            for table in (self._knots, self._coeffs)
        )
        return Splines(*tables, outside=self.outside)

    def __call__(self, x: Any, derivative: int = 0, *, indices: bool = False) -> Any:
        """y, or with `indices` y and each query's piece. x is (S,), (S, Q), or (1, Q) to ask all splines the same."""
        return _evaluate(
            self._knots,
            self._coeffs,
            self._guide,
            x,
            (derivative, self.outside, indices),
            self.device,
        )


def evaluate(
    knots: Any, coeffs: Any, x: Any, derivative: int = 0, *,
    outside: str = "extrapolate", indices: bool = False, device: object = None, check: bool = True,
) -> Any:  # fmt: skip
    """`Splines(knots, coeffs)(x)` in one call.

    Checking the tables' values takes far longer than a few queries per spline. With `check=False` only shapes and
    types are checked; knots out of order then give meaningless results, but no read outside the arrays.
    """
    if check:
        return Splines(knots, coeffs, outside=outside, device=device)(
            x, derivative, indices=indices
        )
    return _evaluate(knots, coeffs, None, x, (derivative, outside, indices), device)


def _evaluate(
    knots: Any, coeffs: Any, guide: Any, x: Any, options: tuple[int, str, bool], device: object
) -> Any:
    if is_tensor(x) or is_tensor(coeffs) or is_tensor(knots):
        if device is not None:
            raise InputError(
                "device: tensors are evaluated where they lie; leave it out, and move them with .to()"
            )
        return _tensors().evaluate(knots, coeffs, guide, x, options)
    knots, coeffs, wanted = (
        arrays.real(knots, "knots"),
        arrays.real(coeffs, "coeffs"),
        Wanted(*options).checked(),
    )
    x = (
        np.array(x, np.result_type(knots, coeffs))
        if type(x) in (int, float)
        else arrays.real(x, "x")
    )
    y, piece, *_ = arrays.run(
        knots, coeffs, x, wanted, arrays.parse_device(device), lambda _: None, warnings.warn
    )
    return (y, piece) if wanted.indices else y


def _torch_device(*values: Any) -> Any:
    return next((value.device for value in values if is_tensor(value)), None)


@functools.cache
def _tensors() -> ModuleType:
    """It imports torch, which only callers who have tensors should pay for."""
    from regcli.companions.spline import tensors

    return tensors
