"""Torch tensors: CUDA ones in place and in the caller's stream, and autograd.

Ten million reflections take the GPU under 0.1 ms, so as little as possible is done before the first launch.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from regcli.backends import foreign
from regcli.backends.choice import Request
from regcli.backends.torch_streams import current_stream, gpu_on
from regcli.companions.xray import host, on_device
from regcli.companions.xray.terms import FLAGS, Evaluation, Terms, as_flags, check_shape, explain
from regcli.core.errors import InputError, MachineError
from regcli_kernels.device import DeviceArray
from regcli_kernels.driver import GpuError

_SINGLE = (torch.float32, torch.float16, torch.bfloat16)
_ELEMENTS: dict[Any, np.dtype[Any]]
_ELEMENTS = {torch.float32: np.dtype("f4"), torch.float64: np.dtype("f8"), torch.bool: np.dtype("u1")}


def evaluate(terms: Terms, gradient: bool, losses: bool, check: bool, device: str | None) -> Evaluation:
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
                raise InputError(f"{name} requires a gradient, and only fc gets one; pass {name}.detach()")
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
            raise InputError("the X-ray loss has no second derivative; differentiate it without create_graph")
        if context.unchecked:
            _check(*context.unchecked)
            context.unchecked = None
        return context.saved_tensors[0] * upstream, None


def _in_place(fc: Any, device: str | None) -> bool:
    return fc.is_cuda and (device is None or _allows(device, fc.get_device()))


@functools.lru_cache(64)
def _allows(device: str, ordinal: int) -> bool:
    request = Request.parse(device)
    return request.kind in ("auto", "cuda") and request.ordinal in (None, ordinal)


def _working_type(terms: Terms) -> Any:
    return torch.float32 if terms.fc.dtype in _SINGLE and getattr(terms.fo, "itemsize", 8) <= 4 else torch.float64


def _check(total: Any, terms: Terms) -> None:
    if not math.isfinite(total.item()):
        raise explain(host.prepared(terms))


def _view(tensor: Any, shape: tuple[int, ...]) -> Any:
    return None if tensor is None else DeviceArray(tensor.data_ptr(), shape, _ELEMENTS[tensor.dtype], tensor)


def _on_gpu(terms: Terms, gradient: bool, losses: bool, check: bool, total_type: Any) -> Evaluation:
    """Queues the work. Contiguous tensors of the right type are not copied."""
    fc, dtype = terms.fc, _working_type(terms)
    ordinal = fc.get_device()
    shape = terms.fo.shape if isinstance(terms.fo, torch.Tensor) else host.real("fo", terms.fo).shape
    check_shape("fc", fc.shape, shape)

    def fit(name: str, value: Any) -> Any:
        wanted = torch.bool if name in FLAGS else dtype
        ready = isinstance(value, torch.Tensor) and value.dtype is wanted and value.shape == shape
        if not (ready and value.is_cuda and value.get_device() == ordinal and value.is_contiguous()):
            value = _converted(name, value, fc, wanted, check)
        return _view(value, shape)

    there, programs = terms.converted(fit), on_device.programs(shape[0])
    slopes = torch.empty_like(there.fc.owner) if gradient else None
    values = torch.empty_like(there.fc.owner) if losses else None
    partials = _view(fc.new_empty(programs, dtype=torch.float64), (programs,))
    try:
        with gpu_on(ordinal, current_stream(ordinal)) as gpu:
            on_device.launch_rows(gpu, there, _view(slopes, shape), _view(values, shape), partials)
            total = fc.new_empty((), dtype=total_type)
            on_device.launch_total(gpu, partials, _view(total, ()))
    except GpuError as error:
        raise MachineError(f"cannot use the GPU: {error}; see `regcli doctor`, or use device='cpu'") from error
    return Evaluation(total, slopes, values)


def _converted(name: str, value: Any, fc: Any, dtype: Any, check: bool) -> Any:
    if not isinstance(value, torch.Tensor) or value.is_complex():
        value = torch.from_numpy(host.real(name, value).astype(np.float64))
    elif value.device != fc.device and value.ndim:
        raise InputError(f"{name}: expected a tensor on {fc.device} as fc is, and it is on {value.device}; move it")
    check_shape(name, value.shape, fc.shape)
    if check and name in FLAGS and value.dtype != torch.bool:
        as_flags(name, foreign.to_host(value[(value != 0) & (value != 1)], name))
    return value.detach().to(fc.device, dtype).expand(fc.shape).contiguous()
