"""Splines on torch tensors: by the kernel on CUDA, and by torch's own operations elsewhere.

A small job takes the GPU less time than its launch takes the host. So everything that follows from
shapes, types and options is checked and prepared once. A later call only looks the launch up,
allocates the result and launches.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch

from regcli.backends.tensors import is_tensor, to_host
from regcli.backends.torch_streams import current_device, current_stream
from regcli.companions import dispatch
from regcli.companions.spline import cpu, gpu
from regcli.companions.spline.inputs import Settings, real_array, result_shape, table_shape
from regcli.core.arrays import Array
from regcli.core.errors import InputError, MachineError
from regcli_kernels.runtime.card import card
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.relaunch import Relaunch

_TRITON_TYPES = {torch.float32: "*fp32", torch.float64: "*fp64"}
_MAX_CACHED_LAUNCHES = 256

_launches: dict[tuple[Any, ...], Relaunch] = {}


def real_tensor(value: Any, name: str, device: Any) -> Any:
    """`value` as a contiguous float32 or float64 tensor on `device`. A tensor is never moved."""
    if not is_tensor(value):
        with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which we only read
            value = torch.from_numpy(real_array(value, name))
        if device.type == "mps":
            value = value.float()
        return value.to(device)
    if value.device != device:
        raise InputError(
            f"{name}: expected a tensor on {device} like the others, and it is on {value.device}; "
            "move it"
        )
    if value.is_complex() or value.layout != torch.strided:
        raise InputError(
            f"{name}: expected a dense tensor of real numbers, "
            f"and got {value.layout} of {value.dtype}"
        )
    if value.dtype not in _TRITON_TYPES:
        single = value.element_size() < 4 or device.type == "mps"
        value = value.float() if single else value.double()
    return value.contiguous()


def guide_of(knots: Any) -> Any:
    """The kernel's guide to these knots, or None where the kernel does not run."""
    if not knots.is_cuda:
        return None
    count = knots.shape[-1]
    return knots.detach().reshape(-1, count)[:, gpu.guide_columns(count)].T.contiguous()


def evaluate(knots: Any, coeffs: Any, guide: Any, x: Any, options: tuple[int, str, bool]) -> Any:
    """y, or y and the segments. `options` are the fields of `Settings`."""
    try:
        launch = _launches.get(_cache_key(knots, coeffs, guide, x, options))
    except (AttributeError, TypeError, RuntimeError):  # not all dense tensors, or a strange option
        launch = None
    if launch:
        requires_grad = x.requires_grad or coeffs.requires_grad or knots.requires_grad
        if not (requires_grad and torch.is_grad_enabled()):
            return _run(launch, knots, coeffs, guide, x, options[2])

    settings = Settings(*options).checked()
    device = dispatch.torch_device(coeffs, knots, x)
    knots = real_tensor(knots, "knots", device)
    coeffs = real_tensor(coeffs, "coeffs", device)
    dtype = torch.promote_types(knots.dtype, coeffs.dtype)
    if type(x) in (int, float):
        x = torch.tensor(x, dtype=dtype, device=device)
    else:
        x = real_tensor(x, "x", device)
    table = table_shape(tuple(knots.shape), tuple(coeffs.shape))
    splines, segments, _ = table
    shape = result_shape(tuple(x.shape), splines)
    x = x.to(torch.promote_types(dtype, x.dtype)).expand(shape).contiguous()

    recording = torch.is_grad_enabled()
    tables_need_grad = recording and (knots.requires_grad or coeffs.requires_grad)
    if not x.is_cuda or not x.numel() or tables_need_grad:
        return _with_torch(knots.reshape(-1, segments + 1), coeffs.reshape(table), x, settings)
    if recording and x.requires_grad:
        return _Evaluate.apply(x, knots, coeffs, guide, settings)

    key = _cache_key(knots, coeffs, guide, x, settings)
    launch = _launches.get(key)
    if launch is None:
        if len(_launches) >= _MAX_CACHED_LAUNCHES:
            _launches.clear()
        launch = _launches[key] = _prepare(knots, coeffs, guide is not None, x, table, settings)
    return _run(launch, knots, coeffs, guide, x, settings.indices)


def round_trip(
    knots: Array, coeffs: Array, x: Array, settings: Settings, device: str
) -> tuple[Array, Array | None]:
    """Evaluate host arrays on one of torch's devices."""
    if device == "mps":
        for name, array in (("knots", knots), ("coeffs", coeffs), ("x", x)):
            if array.itemsize > 4:
                raise InputError(
                    f"{name}: expected float32, as mps has no float64; convert it (--dtype float32)"
                )
        if not torch.backends.mps.is_available():
            raise MachineError(
                "cannot use mps: torch finds no Apple GPU on this machine; use --device cpu"
            )
    result = evaluate(knots, coeffs, None, real_tensor(x, "x", torch.device(device)), settings)
    if not settings.indices:
        return to_host(result, "y"), None
    y, segment = result
    return to_host(y, "y"), segment.cpu().numpy()


def _cache_key(
    knots: Any, coeffs: Any, guide: Any, x: Any, options: tuple[int, str, bool]
) -> tuple[Any, ...]:
    """Written out in full, because a loop would slow every call."""
    return (
        options,
        guide is None,
        knots.shape,
        knots.dtype,
        knots.device,
        knots.is_contiguous(),
        coeffs.shape,
        coeffs.dtype,
        coeffs.device,
        coeffs.is_contiguous(),
        x.shape,
        x.dtype,
        x.device,
        x.is_contiguous(),
    )


def _prepare(
    knots: Any, coeffs: Any, guided: bool, x: Any, table: tuple[int, ...], settings: Settings
) -> Relaunch:
    plan = gpu.plan(table, math.prod(knots.shape[:-1]), x.numel(), settings, guided)
    # The kernel takes knots, coeffs, guide, x, y and the segments, and then the plan's four sizes.
    real_types = [_TRITON_TYPES[tensor.dtype] for tensor in (knots, coeffs, knots, x, x)]
    types = (*real_types, "*i32", "i64", "i64", "i64", "i32")
    variant = Variant(gpu.KERNEL, types, tuple(plan.constants.items()), gpu.WARPS)
    return Relaunch(card(x.device.index), variant, plan.programs, *plan.sizes)


def _run(launch: Relaunch, knots: Any, coeffs: Any, guide: Any, x: Any, indices: bool) -> Any:
    ordinal = launch.card.ordinal
    y = torch.empty_like(x)
    segment = torch.empty_like(x, dtype=torch.int32) if indices else None
    launch(
        current_device() == ordinal,
        current_stream(ordinal),
        knots.data_ptr(),
        coeffs.data_ptr(),
        0 if guide is None else guide.data_ptr(),
        x.data_ptr(),
        y.data_ptr(),
        0 if segment is None else segment.data_ptr(),
    )
    return (y, segment) if indices else y


def _with_torch(knots: Any, coeffs: Any, x: Any, settings: Settings) -> Any:
    queries_per_spline = max(x.numel() // len(coeffs), 1)
    spline = torch.arange(x.numel(), device=x.device) // queries_per_spline
    y, segment = cpu.vectorized(knots, coeffs, x.reshape(-1), spline, settings)
    y = y.reshape(x.shape)
    return (y, segment.reshape(x.shape).int()) if settings.indices else y


class _Evaluate(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass evaluates the next derivative, which is itself differentiable."""

    @staticmethod
    def forward(ctx: Any, x: Any, knots: Any, coeffs: Any, guide: Any, settings: Settings) -> Any:
        ctx.save_for_backward(x, knots, coeffs, guide)
        ctx.next_derivative = (settings.derivative + 1, settings.outside, False)
        return evaluate(knots, coeffs, guide, x, settings)

    @staticmethod
    def backward(ctx: Any, upstream: Any, *_: Any) -> tuple[Any, ...]:
        x, knots, coeffs, guide = ctx.saved_tensors
        slope = evaluate(knots, coeffs, guide, x, ctx.next_derivative)
        return upstream * slope, None, None, None, None
