"""Torch tensors: CUDA ones in place and in the caller's stream, and autograd.

Ten million reflections take the GPU under 0.1 ms, so as little as possible is done before the first launch.
"""

from __future__ import annotations

import functools
import math
from types import NoneType
from typing import Any

import numpy as np
import torch

from regcli.backends import tensors
from regcli.backends.device import Request
from regcli.backends.torch_streams import current_device, current_stream
from regcli.companions.xray import host, on_device
from regcli.companions.xray.terms import FLAGS, Evaluation, Terms, as_flags, check_shape, explain
from regcli.core.errors import InputError, MachineError
from regcli_kernels.runtime.card import card
from regcli_kernels.runtime.driver import GpuError
from regcli_kernels.runtime.relaunch import Relaunch

_SINGLE = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN = {float: "fp64", bool: "i32", NoneType: "i32"}
_TYPES: dict[Any, str] = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.bool: "*u8",
    **_PLAIN,
}
_WANTED = {
    real: [torch.bool if name in FLAGS else real for name in Terms._fields]
    for real in (torch.float32, torch.float64)
}
_graph_is_kept = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def evaluate(
    terms: Terms, gradient: bool, losses: bool, check: bool, device: str | None
) -> Evaluation:
    """`terms.fc` is a tensor, and so are the results."""
    fc = terms.fc
    if _in_place(fc, device):
        found = _on_gpu(terms, gradient, losses, check, torch.float64)
        if check:
            _check(found.total, terms)
        return found
    total, *rows = host.evaluate(terms, gradient, losses, check, device)[0]
    rows = [None if each is None else torch.from_numpy(each).to(fc.device) for each in rows]
    return Evaluation(torch.tensor(total, dtype=torch.float64, device=fc.device), *rows)


def loss(terms: Terms, check: bool, device: str | None) -> Any:
    if torch.is_grad_enabled():
        for name, value in zip(terms._fields, terms, strict=True):
            if name != "fc" and getattr(value, "requires_grad", False):
                raise InputError(
                    f"{name} requires a gradient, and only fc gets one; pass {name}.detach()"
                )
        if terms.fc.requires_grad:
            return FusedLoss.apply(terms.fc, (terms, check, device))
    return evaluate(terms, False, False, check, device).total.to(_working_type(terms))


class FusedLoss(torch.autograd.Function):  # type: ignore[misc]
    """The forward pass leaves the gradient behind, so the backward pass only scales it."""

    @staticmethod
    def forward(context: Any, fc: Any, call: tuple[Terms, bool, str | None]) -> Any:
        terms, check, device = call
        dtype, context.unchecked = _working_type(terms), None
        if _in_place(fc, device):
            total, gradient, _ = _on_gpu(terms, True, False, check, dtype)
            context.unchecked = (total.detach(), terms) if check else None
        else:
            total, gradient, _ = evaluate(terms, True, False, check, device)
            total = total.to(dtype)
        context.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(context: Any, upstream: Any) -> tuple[Any, None]:
        if torch.is_grad_enabled():
            raise InputError(
                "the X-ray loss has no second derivative; differentiate it without create_graph"
            )
        (gradient,), unchecked, context.unchecked = context.saved_tensors, context.unchecked, None
        if unchecked:
            _check(*unchecked)
            # The check has waited for the GPU, so a look at `upstream` costs less than the pass that it may spare.
            if not _graph_is_kept() and upstream.item() == 1:
                return gradient, None
        return gradient * upstream, None


def _in_place(fc: Any, device: str | None) -> bool:
    return fc.is_cuda and (device is None or _allows(device, fc.get_device()))


@functools.lru_cache(64)
def _allows(device: str, ordinal: int) -> bool:
    request = Request.parse(device)
    return request.kind in ("auto", "cuda") and request.ordinal in (None, ordinal)


def _working_type(terms: Terms) -> Any:
    return (
        torch.float32
        if terms.fc.dtype in _SINGLE and getattr(terms.fo, "itemsize", 8) <= 4
        else torch.float64
    )


def _check(total: Any, terms: Terms) -> None:
    if not math.isfinite(total.item()):
        raise explain(host.prepared(terms))


def _on_gpu(terms: Terms, gradient: bool, losses: bool, check: bool, total_type: Any) -> Evaluation:
    """Queues the work. Contiguous tensors of the right type are not copied."""
    fc, dtype = terms.fc, _working_type(terms)
    ordinal, shape = fc.get_device(), fc.shape
    if len(shape) != 1 or type(terms.fo) is not torch.Tensor or terms.fo.shape != shape:
        check_shape(
            "fc",
            shape,
            terms.fo.shape if tensors.is_tensor(terms.fo) else host.real("fo", terms.fo).shape,
        )
    kept, values, kinds, addresses = [], [], list[Any](), 0
    for name, wanted, value in zip(Terms._fields, _WANTED[dtype], terms, strict=True):
        if (kind := type(value)) in _PLAIN:
            values.append(value or 0)
        else:
            ready = (
                isinstance(value, torch.Tensor) and value.dtype is wanted and value.shape == shape
            )
            if not (ready and value.device == fc.device and value.is_contiguous()):
                kept.append(value := _converted(name, value, fc, wanted, check))
            kind, addresses = wanted, addresses | (address := value.data_ptr())
            values.append(address)
        kinds.append(kind)
    try:
        rows, adding = _launches(ordinal, shape[0], tuple(kinds), losses, gradient, total_type)
        each = fc.new_empty(shape, dtype=dtype) if losses else None
        slopes = torch.empty_like(fc, dtype=dtype) if gradient else None
        partials, where = (
            fc.new_empty(rows.programs, dtype=torch.float64),
            (current_device() == ordinal, current_stream(ordinal)),
        )
        outputs = 0 if each is None else each.data_ptr(), 0 if slopes is None else slopes.data_ptr()
        rows(
            *where,
            *values,
            *outputs,
            partials.data_ptr(),
            on_device.whole_blocks(shape[0], addresses),
        )
        total = fc.new_empty((), dtype=total_type)
        adding(*where, partials.data_ptr(), total.data_ptr())
    except GpuError as error:
        raise MachineError(
            f"cannot use the GPU: {error}; see `regcli doctor`, or use device='cpu'"
        ) from error
    return Evaluation(total, slopes, each)


@functools.lru_cache(256)
def _launches(
    ordinal: int, count: int, kinds: tuple[Any, ...], losses: bool, gradient: bool, total_type: Any
) -> tuple[Relaunch, Relaunch]:
    """`kinds` has a tensor's dtype, or a plain value's type, for each of the terms."""
    types = [
        _TYPES[kind]
        for kind in (*kinds, kinds[0] if losses else bool, kinds[0] if gradient else bool)
    ]
    rows, adding = on_device.variants(types, Terms(*kinds).beta is not NoneType, _TYPES[total_type])
    programs = on_device.programs(count)
    return Relaunch(card(ordinal), rows, programs, count), Relaunch(
        card(ordinal), adding, 1, programs
    )


def _converted(name: str, value: Any, fc: Any, dtype: Any, check: bool) -> Any:
    if not isinstance(value, torch.Tensor) or value.is_complex():
        value = torch.from_numpy(host.real(name, value).astype(np.float64))
    elif value.device != fc.device and value.ndim:
        raise InputError(
            f"{name}: expected a tensor on {fc.device} as fc is, and it is on {value.device}; move it"
        )
    check_shape(name, value.shape, fc.shape)
    if check and name in FLAGS and value.dtype != torch.bool:
        as_flags(name, tensors.to_host(value[(value != 0) & (value != 1)], name))
    return value.detach().to(fc.device, dtype).expand(fc.shape).contiguous()
