"""The loss on torch tensors: CUDA ones in place and in the caller's stream, and autograd.

Ten million reflections take the GPU under 0.1 ms, so the host does as little as it can before the
first launch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np
import torch

from regcli.backends.tensors import is_tensor, to_host
from regcli.backends.torch_streams import current_device, current_stream
from regcli.companions import dispatch
from regcli.companions.xray import gpu, inputs
from regcli.companions.xray.inputs import FLAGS, Evaluation, Terms, check_shape
from regcli.core.errors import InputError
from regcli_kernels.runtime.card import card
from regcli_kernels.runtime.driver import GpuError
from regcli_kernels.runtime.relaunch import Relaunch

# Evaluates tensors that the kernel cannot use in place. Its argument asks for the gradient.
HostPath = Callable[[bool], Evaluation]

_FITS_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)
_SCALAR_TYPES = {float: "fp64", bool: "i32", NoneType: "i32"}
_TRITON_TYPES: dict[Any, str] = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.bool: "*u8",
    **_SCALAR_TYPES,
}
# For each working type, the dtype that the kernel needs of each term.
_TERM_DTYPES = {
    real: [torch.bool if name in FLAGS else real for name in Terms._fields]
    for real in (torch.float32, torch.float64)
}
_graph_is_kept = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def evaluate(terms: Terms, gradient: bool, losses: bool, check: bool) -> Evaluation:
    """`terms.fc` is a CUDA tensor, and so are the results."""
    result = _enqueue(terms, gradient, losses, check, torch.float64)
    if check:
        _check_total(result.total, terms)
    return result


def from_arrays(result: Evaluation, device: Any) -> Evaluation:
    total, *arrays = result
    tensors = [None if array is None else torch.from_numpy(array).to(device) for array in arrays]
    return Evaluation(torch.tensor(total, dtype=torch.float64, device=device), *tensors)


def loss(terms: Terms, check: bool, host_path: HostPath | None) -> Any:
    """The total as a tensor of the working type. Without `host_path`, the kernel works in place."""
    if torch.is_grad_enabled():
        for name, value in zip(terms._fields, terms, strict=True):
            if name != "fc" and getattr(value, "requires_grad", False):
                raise InputError(
                    f"{name} requires a gradient, and only fc gets one; pass {name}.detach()"
                )
        if terms.fc.requires_grad:
            return FusedLoss.apply(terms.fc, (terms, check, host_path))
    result = host_path(False) if host_path else evaluate(terms, False, False, check)
    return result.total.to(_working_type(terms))


class FusedLoss(torch.autograd.Function):  # type: ignore[misc]
    """The forward pass also computes the gradient, so the backward pass only scales it."""

    @staticmethod
    def forward(ctx: Any, fc: Any, call: tuple[Terms, bool, HostPath | None]) -> Any:
        terms, check, host_path = call
        dtype = _working_type(terms)
        ctx.deferred_check = None
        if host_path:
            total, gradient, _ = host_path(True)
            total = total.to(dtype)
        else:
            total, gradient, _ = _enqueue(terms, True, False, check, dtype)
            if check:  # reading the total would wait for the GPU, so the backward pass does it
                ctx.deferred_check = (total.detach(), terms)
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> tuple[Any, None]:
        if torch.is_grad_enabled():
            raise InputError(
                "the X-ray loss has no second derivative; differentiate it without create_graph"
            )
        (gradient,) = ctx.saved_tensors
        deferred_check = ctx.deferred_check
        if deferred_check:
            ctx.deferred_check = None
            _check_total(*deferred_check)
            # The check has waited for the GPU, so reading `upstream` costs less than the
            # multiplication that it may save.
            if not _graph_is_kept() and upstream.item() == 1:
                return gradient, None
        return gradient * upstream, None


def _working_type(terms: Terms) -> Any:
    if terms.fc.dtype in _FITS_FLOAT32 and getattr(terms.fo, "itemsize", 8) <= 4:
        return torch.float32
    return torch.float64


def _check_total(total: Any, terms: Terms) -> None:
    if not math.isfinite(total.item()):
        raise inputs.why_not_finite(inputs.host_terms(terms))


def _enqueue(
    terms: Terms, gradient: bool, losses: bool, check: bool, total_type: Any
) -> Evaluation:
    """Launch both kernels, without waiting. Contiguous tensors of the right type are not copied."""
    fo, fc = terms.fo, terms.fc
    dtype = _working_type(terms)
    ordinal = fc.get_device()
    shape = fc.shape
    if len(shape) != 1 or type(fo) is not torch.Tensor or fo.shape != shape:
        check_shape("fc", shape, fo.shape if is_tensor(fo) else inputs.real_array("fo", fo).shape)

    arguments = []  # a number, or a tensor's address
    kinds: list[Any] = []  # the number's type, or the tensor's dtype
    copies = []  # kept alive until the launch
    address_bits = 0
    for name, needed, value in zip(Terms._fields, _TERM_DTYPES[dtype], terms, strict=True):
        kind = type(value)
        if kind in _SCALAR_TYPES:
            arguments.append(value or 0)
            kinds.append(kind)
            continue
        usable = (
            isinstance(value, torch.Tensor)
            and value.dtype is needed
            and value.shape == shape
            and value.device == fc.device
            and value.is_contiguous()
        )
        if not usable:
            value = _converted(name, value, fc, needed, check)
            copies.append(value)
        address = value.data_ptr()
        address_bits |= address
        arguments.append(address)
        kinds.append(needed)

    try:
        launch_loss, launch_total = _launches(
            ordinal, shape[0], tuple(kinds), losses, gradient, total_type
        )
        row_losses = fc.new_empty(shape, dtype=dtype) if losses else None
        slopes = torch.empty_like(fc, dtype=dtype) if gradient else None
        partials = fc.new_empty(launch_loss.programs, dtype=torch.float64)
        is_current = current_device() == ordinal
        stream = current_stream(ordinal)
        launch_loss(
            is_current,
            stream,
            *arguments,
            0 if row_losses is None else row_losses.data_ptr(),
            0 if slopes is None else slopes.data_ptr(),
            partials.data_ptr(),
            gpu.whole_blocks(shape[0], address_bits),
        )
        total = fc.new_empty((), dtype=total_type)
        launch_total(is_current, stream, partials.data_ptr(), total.data_ptr())
    except GpuError as error:
        raise dispatch.gpu_failure(error) from error
    return Evaluation(total, slopes, row_losses)


@functools.lru_cache(256)
def _launches(
    ordinal: int, count: int, kinds: tuple[Any, ...], losses: bool, gradient: bool, total_type: Any
) -> tuple[Relaunch, Relaunch]:
    """`kinds` has a tensor's dtype, or a number's type, for each of the terms."""
    terms = Terms(*kinds)
    outputs = (terms.fo if losses else bool, terms.fo if gradient else bool)
    types = [_TRITON_TYPES[kind] for kind in (*kinds, *outputs)]
    loss, total = gpu.variants(types, terms.beta is not NoneType, _TRITON_TYPES[total_type])
    programs = gpu.programs(count)
    launch_loss = Relaunch(card(ordinal), loss, programs, count)
    launch_total = Relaunch(card(ordinal), total, 1, programs)
    return launch_loss, launch_total


def _converted(name: str, value: Any, fc: Any, dtype: Any, check: bool) -> Any:
    """`value` as a contiguous tensor of `dtype`, with the shape and the device of `fc`."""
    if not isinstance(value, torch.Tensor) or value.is_complex():
        value = torch.from_numpy(inputs.real_array(name, value).astype(np.float64))
    elif value.device != fc.device and value.ndim:
        raise InputError(
            f"{name}: expected a tensor on {fc.device} as fc is, and it is on {value.device}; "
            "move it"
        )
    check_shape(name, value.shape, fc.shape)
    if check and name in FLAGS and value.dtype != torch.bool:
        inputs.as_flags(name, to_host(value[(value != 0) & (value != 1)], name))
    return value.detach().to(fc.device, dtype).expand(fc.shape).contiguous()
