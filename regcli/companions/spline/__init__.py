"""Many piecewise polynomials at once, on NumPy arrays or torch tensors. See docs/spline.md."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.device import Device, Request
from regcli.backends.tensors import is_tensor
from regcli.companions import dispatch
from regcli.companions.choices import SPLINE_OUTSIDE
from regcli.companions.dispatch import tensor_module
from regcli.companions.spline import cpu, fit, gpu, inputs
from regcli.companions.spline.inputs import Settings, real_array, result_shape, table_shape
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.stages import Listener

__all__ = ["Splines", "evaluate"]

LARGE_QUERIES = 8_000_000  # NumPy does about this many while Numba or CUDA starts
# With more numbers per query in the tables, the CPU finishes before they could be uploaded.
_MAX_NUMBERS_PER_QUERY = 16


class Splines:
    """S piecewise polynomials, checked and indexed once to be evaluated many times.

    `knots` is (S, K), or (K,) if shared. `coeffs` is (S, K-1, D+1), highest power first, about each
    segment's left knot. Contiguous float32 and float64 arrays are not copied, and the knots must
    not change afterwards. `outside` is "extrapolate", "clamp" or "nan". `device` says where NumPy
    arrays are evaluated; tensors stay on their own device.
    """

    def __init__(
        self, knots: Any, coeffs: Any, *, outside: str = "extrapolate", device: object = None
    ) -> None:
        inputs.check_choice("outside", outside, SPLINE_OUTSIDE)
        self.outside = outside
        self.device = device
        torch_device = dispatch.torch_device(coeffs, knots)
        self._knots = _real(knots, "knots", torch_device)
        self._coeffs = _real(coeffs, "coeffs", torch_device)
        self._count, _, terms = table_shape(tuple(self._knots.shape), tuple(self._coeffs.shape))
        self.degree = terms - 1
        inputs.check_knots(self._knots)
        inputs.check_finite("coeffs", self._coeffs)
        self._guide = tensor_module(__name__).guide_of(self._knots) if torch_device else None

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
        """The "linear" or "cubic" splines through `values` (S, K). `ends` may also be "natural"."""
        for name, array in (("knots", knots), ("values", values)):
            if getattr(array, "requires_grad", False):
                raise InputError(
                    f"{name}: the fit is not differentiable; detach it, or compute coeffs in torch"
                )
        host_knots = real_array(knots, "knots")
        coeffs = fit.interpolate(host_knots, real_array(values, "values"), kind, ends)
        return cls(knots, _real(coeffs, "coeffs", dispatch.torch_device(values, knots)), **options)

    @classmethod
    def from_ppoly(
        cls, polynomials: Any, *, outside: str | None = None, device: object = None
    ) -> Splines:
        """From a SciPy PPoly, such as a CubicSpline, or a list of them.

        `outside` defaults to what they do.
        """
        if not isinstance(polynomials, list | tuple):
            polynomials = [polynomials]
        knots, coeffs = fit.unpack(polynomials)
        return cls(knots, coeffs, outside=outside or fit.outside_of(polynomials), device=device)

    @property
    def knots(self) -> Any:
        return self._knots

    @property
    def coeffs(self) -> Any:
        return self._coeffs

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        knots = self._knots.shape[-1]
        return f"<{self._count:,} spline(s) of degree {self.degree} with {knots:,} knots>"

    def to(self, device: Any, dtype: Any = None) -> Splines:
        """The same splines as tensors on one of torch's devices."""
        import torch

        knots = torch.as_tensor(self._knots, dtype=dtype, device=device)
        coeffs = torch.as_tensor(self._coeffs, dtype=dtype, device=device)
        return Splines(knots, coeffs, outside=self.outside)

    def __call__(self, x: Any, derivative: int = 0, *, indices: bool = False) -> Any:
        """y, or with `indices` y and each query's segment.

        x is (S,), (S, Q), or (1, Q) for the same queries in all splines.
        """
        options = (derivative, self.outside, indices)
        return _evaluate(self._knots, self._coeffs, self._guide, x, options, self.device)


def evaluate(
    knots: Any,
    coeffs: Any,
    x: Any,
    derivative: int = 0,
    *,
    outside: str = "extrapolate",
    indices: bool = False,
    device: object = None,
    check: bool = True,
) -> Any:
    """`Splines(knots, coeffs)(x)` in one call.

    Checking the tables' values takes far longer than a few queries per spline. With `check=False`
    only shapes and types are checked; knots out of order then give meaningless results, but no read
    outside the arrays.
    """
    if check:
        splines = Splines(knots, coeffs, outside=outside, device=device)
        return splines(x, derivative, indices=indices)
    return _evaluate(knots, coeffs, None, x, (derivative, outside, indices), device)


def _real(value: Any, name: str, torch_device: Any) -> Any:
    if torch_device:
        return tensor_module(__name__).real_tensor(value, name, torch_device)
    return real_array(value, name)


def _evaluate(
    knots: Any, coeffs: Any, guide: Any, x: Any, options: tuple[int, str, bool], device: object
) -> Any:
    """`options` are the fields of `Settings`, in a plain tuple because that is faster to make."""
    if is_tensor(x) or is_tensor(coeffs) or is_tensor(knots):
        if device is not None:
            raise InputError(
                "device: tensors are evaluated where they lie; "
                "leave it out, and move them with .to()"
            )
        return tensor_module(__name__).evaluate(knots, coeffs, guide, x, options)
    knots = real_array(knots, "knots")
    coeffs = real_array(coeffs, "coeffs")
    settings = Settings(*options).checked()
    if type(x) in (int, float):
        x = np.array(x, np.result_type(knots.dtype, coeffs.dtype))
    else:
        x = real_array(x, "x")
    result = evaluate_arrays(knots, coeffs, x, settings, inputs.parse_device(device))
    return (result.y, result.segment) if settings.indices else result.y


class Evaluation(NamedTuple):
    y: Array
    segment: Array | None  # None unless the settings ask for indices
    device: str
    backend: str


def evaluate_arrays(
    knots: Array,
    coeffs: Array,
    x: Array,
    settings: Settings,
    request: Request,
    tell: Listener = dispatch.silent,
    warn: Listener | None = None,
) -> Evaluation:
    """Evaluate NumPy arrays on the device that `request` asks for."""
    if request.kind == "mps":
        y, segment = tensor_module(__name__).round_trip(knots, coeffs, x, settings, "mps")
        return Evaluation(y, segment, "mps", "torch")
    splines, _, _ = table_shape(knots.shape, coeffs.shape)
    queries = math.prod(result_shape(x.shape, splines))
    if request.kind == "auto" and knots.size + coeffs.size > _MAX_NUMBERS_PER_QUERY * queries:
        request = Request("cpu")

    def job(device: Device) -> Evaluation:
        return evaluate_on(device, knots, coeffs, x, settings)

    return dispatch.run(job, request, queries >= LARGE_QUERIES, tell, warn)


def evaluate_on(
    device: Device, knots: Array, coeffs: Array, x: Array, settings: Settings
) -> Evaluation:
    splines, segments, terms = table_shape(knots.shape, coeffs.shape)
    shape = result_shape(x.shape, splines)
    knots = knots.reshape(-1, segments + 1)
    coeffs = coeffs.reshape(splines, segments, terms)
    dtype = np.result_type(knots.dtype, coeffs.dtype, x.dtype)
    x = np.ascontiguousarray(np.broadcast_to(x, shape), dtype).reshape(-1)
    if device.gpu and len(x):
        guided = len(x) >= gpu.MANY_QUERIES * len(knots)  # fewer do not repay making a guide
        y, segment = gpu.evaluate(device.gpu, knots, coeffs, x, settings, guided)
    else:
        y, segment = cpu.evaluate(knots, coeffs, x, settings, device.compiled)
    segment = segment.reshape(shape) if settings.indices and segment is not None else None
    return Evaluation(y.reshape(shape), segment, device.name, dispatch.backend_name(device))
