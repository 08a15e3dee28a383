"""Evaluation of torch tensors where they lie: by the kernel on CUDA, and by torch's own operations elsewhere.

A small job takes the GPU less time than its launch takes the host. So all that follows from shapes, types and options
is checked and worked out once, and a later call only looks it up, allocates the result and launches.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch

from regcli.backends import tensors
from regcli.backends.tensors import is_tensor
from regcli.backends.torch_streams import current_device, current_stream
from regcli.companions.spline import arrays, kernel, portable
from regcli.companions.spline.job import Wanted, result_shape, table_shape
from regcli.core.arrays import Array
from regcli.core.errors import InputError, MachineError
from regcli_kernels.runtime.card import card
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.relaunch import Relaunch

_TYPES = {torch.float32: "*fp32", torch.float64: "*fp64"}
_MOST_READY = 256

_ready: dict[tuple[Any, ...], Relaunch] = {}


def real(value: Any, name: str, device: Any) -> Any:
    """As a contiguous float32 or float64 tensor on `device`. Tensors are never moved there unasked."""
    if not is_tensor(value):
        with warnings.catch_warnings(action="ignore"):  # of read-only arrays, which are only read
            value = torch.from_numpy(arrays.real(value, name))
        return (value.float() if device.type == "mps" else value).to(device)
    if value.device != device:
        raise InputError(
            f"{name}: expected a tensor on {device} like the others, and it is on {value.device}; move it"
        )
    if value.is_complex() or value.layout != torch.strided:
        raise InputError(
            f"{name}: expected a dense tensor of real numbers, and got {value.layout} of {value.dtype}"
        )
    if value.dtype not in _TYPES:
        value = (
            value.float() if value.element_size() < 4 or device.type == "mps" else value.double()
        )
    return value.contiguous()


def guide_of(knots: Any) -> Any:
    """None where the kernel does not run."""
    if not knots.is_cuda:
        return None
    count = knots.shape[-1]
    return knots.detach().reshape(-1, count)[:, kernel.guide_columns(count)].T.contiguous()


def evaluate(knots: Any, coeffs: Any, guide: Any, x: Any, options: tuple[int, str, bool]) -> Any:
    """`options` are the fields of `Wanted`. Returns y, or y and the pieces."""
    try:
        ready = _ready.get(_key(knots, coeffs, guide, x, options))
    except (AttributeError, TypeError, RuntimeError):  # not all dense tensors, or a strange option
        ready = None
    if ready and not (
        (x.requires_grad or coeffs.requires_grad or knots.requires_grad) and torch.is_grad_enabled()
    ):
        return _launch(ready, knots, coeffs, guide, x, options[2])

    wanted = Wanted(*options).checked()
    device = next(value.device for value in (coeffs, knots, x) if is_tensor(value))
    knots, coeffs = real(knots, "knots", device), real(coeffs, "coeffs", device)
    dtype = torch.promote_types(knots.dtype, coeffs.dtype)
    x = (
        torch.tensor(x, dtype=dtype, device=device)
        if type(x) in (int, float)
        else real(x, "x", device)
    )
    table = table_shape(tuple(knots.shape), tuple(coeffs.shape))
    x = (
        x.to(torch.promote_types(dtype, x.dtype))
        .expand(result_shape(tuple(x.shape), table[0]))
        .contiguous()
    )
    learning = torch.is_grad_enabled()
    if (
        not x.is_cuda
        or not x.numel()
        or (learning and (knots.requires_grad or coeffs.requires_grad))
    ):
        return _portable(knots.reshape(-1, table[1] + 1), coeffs.reshape(table), x, wanted)
    if learning and x.requires_grad:
        return _Evaluate.apply(x, knots, coeffs, guide, wanted)
    key = _key(knots, coeffs, guide, x, wanted)
    if (ready := _ready.get(key)) is None:
        if len(_ready) >= _MOST_READY:
            _ready.clear()
        ready = _ready[key] = _prepare(knots, coeffs, guide is not None, x, table, wanted)
    return _launch(ready, knots, coeffs, guide, x, wanted.indices)


def round_trip(
    knots: Array, coeffs: Array, x: Array, wanted: Wanted, device: str
) -> tuple[Array, Array | None]:
    """Host arrays through one of torch's devices."""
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
    found = evaluate(knots, coeffs, None, real(x, "x", torch.device(device)), wanted)
    y, piece = found if wanted.indices else (found, None)
    return tensors.to_host(y, "y"), None if piece is None else piece.cpu().numpy()


def _key(
    knots: Any, coeffs: Any, guide: Any, x: Any, options: tuple[int, str, bool]
) -> tuple[Any, ...]:
    return (
        options, guide is None,
        knots.shape, knots.dtype, knots.device, knots.is_contiguous(),
        coeffs.shape, coeffs.dtype, coeffs.device, coeffs.is_contiguous(),
        x.shape, x.dtype, x.device, x.is_contiguous(),
    )  # fmt: skip


def _prepare(
    knots: Any, coeffs: Any, guided: bool, x: Any, table: tuple[int, ...], wanted: Wanted
) -> Relaunch:
    launch = kernel.plan(table, math.prod(knots.shape[:-1]), x.numel(), wanted, guided)
    types = (
        *(_TYPES[array.dtype] for array in (knots, coeffs, knots, x, x)),
        "*i32",
        "i64",
        "i64",
        "i64",
        "i32",
    )
    variant = Variant(kernel.NAME, types, tuple(launch.constants.items()), kernel.WARPS)
    return Relaunch(card(x.device.index), variant, launch.programs, *launch.sizes)


def _launch(ready: Relaunch, knots: Any, coeffs: Any, guide: Any, x: Any, indices: bool) -> Any:
    ordinal, y = ready.card.ordinal, torch.empty_like(x)
    piece = torch.empty_like(x, dtype=torch.int32) if indices else None
    ready(
        current_device() == ordinal, current_stream(ordinal),
        knots.data_ptr(), coeffs.data_ptr(), 0 if guide is None else guide.data_ptr(),
        x.data_ptr(), y.data_ptr(), 0 if piece is None else piece.data_ptr(),
    )  # fmt: skip
    return (y, piece) if indices else y


def _portable(knots: Any, coeffs: Any, x: Any, wanted: Wanted) -> Any:
    spline = torch.arange(x.numel(), device=x.device) // max(x.numel() // len(coeffs), 1)
    y, piece = portable.evaluate(knots, coeffs, x.reshape(-1), spline, wanted)
    return (
        (y.reshape(x.shape), piece.reshape(x.shape).int()) if wanted.indices else y.reshape(x.shape)
    )


class _Evaluate(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass is the next derivative, which is itself differentiable."""

    @staticmethod
    def forward(context: Any, x: Any, knots: Any, coeffs: Any, guide: Any, wanted: Wanted) -> Any:
        context.save_for_backward(x, knots, coeffs, guide)
        context.slope = (wanted.derivative + 1, wanted.outside, False)
        return evaluate(knots, coeffs, guide, x, wanted)

    @staticmethod
    def backward(context: Any, upstream: Any, *_: Any) -> tuple[Any, ...]:
        x, knots, coeffs, guide = context.saved_tensors
        return upstream * evaluate(knots, coeffs, guide, x, context.slope), None, None, None, None
