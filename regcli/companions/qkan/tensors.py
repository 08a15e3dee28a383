"""The circuits as a torch autograd function. CUDA tensors are used in place, on the current stream."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from regcli.backends import tensors as foreign
from regcli.backends.torch_streams import gpu_of
from regcli.companions.qkan import on_cpu, on_device
from regcli.companions.qkan.circuit import Circuit, check_arccos, describe, precision
from regcli.core.errors import InputError
from regcli_kernels.runtime.device import DeviceArray
from regcli_kernels.runtime.gpu import Gpu

# Python takes longer than the kernels do, so all that follows from types, shapes and addresses is remembered.
_ELEMENTS = {
    torch.bfloat16: ("u2", "f4"),
    torch.float32: ("f4", "f4"),
    torch.float64: ("f8", "f8"),
}  # data; gradients


@functools.lru_cache(64)
def _working_type(dtype: Any, of_x: Any) -> Any:
    return getattr(torch, precision(dtype, of_x))


@functools.lru_cache(1024)
def _launches(
    gpu: Gpu, circuit: Circuit, dtype: Any, given: tuple[int, ...], filled: tuple[int, ...]
) -> list[Any]:
    """For these addresses, which torch hands out again on each step of a loop. No tensor is kept alive.

    Forward, the inputs are given and y is filled. Backward, gy is given too, and the gradients and scratch are filled.
    """
    narrow, wide = _ELEMENTS[dtype]
    arrays = [DeviceArray(address, (), narrow, None) for address in given]
    if len(filled) == 1:
        return [on_device.forward(gpu, circuit, arrays, DeviceArray(filled[0], (), narrow, None))]
    gradients = [DeviceArray(address, (), wide, None) for address in filled[:-1]]
    scratch = DeviceArray(
        filled[-1], (on_device.scratch_size(gpu, circuit, wide == "f8"),), wide, None
    )
    return on_device.backward(gpu, circuit, arrays[:-1], arrays[-1], gradients, scratch)


def _launch(gpu: Gpu, circuit: Circuit, given: Sequence[Any], filled: Sequence[Any]) -> None:
    address = torch.Tensor.data_ptr
    with gpu:
        for launch in _launches(
            gpu, circuit, given[0].dtype, tuple(map(address, given)), tuple(map(address, filled))
        ):
            launch()


def _forward(circuit: Circuit, tensors: Sequence[Any]) -> Any:
    x = tensors[0]
    if not x.is_cuda:
        return torch.from_numpy(on_cpu.forward(circuit, *_on_host(tensors))).to(x)
    y = x.new_empty(circuit.shape)
    _launch(gpu_of(x), circuit, tensors, [y])
    return y


def _backward(circuit: Circuit, tensors: Sequence[Any], gy: Any) -> list[Any]:
    if not gy.is_cuda:
        return [
            torch.from_numpy(each).to(gy.device)
            for each in on_cpu.backward(circuit, *_on_host([gy, *tensors]))
        ]
    gpu, double = gpu_of(gy), gy.dtype == torch.float64
    wide = torch.float64 if double else torch.float32
    found = [torch.empty_like(tensor, dtype=wide) for tensor in tensors]
    scratch = gy.new_empty(on_device.scratch_size(gpu, circuit, double), dtype=wide)
    _launch(gpu, circuit, [*tensors, gy.contiguous()], [*found, scratch])
    return found


def _on_host(tensors: Sequence[Any]) -> list[Any]:
    return [foreign.to_host(tensor, "tensor") for tensor in tensors]


def _packed(tensors: Sequence[Any], dtype: Any) -> list[Any]:
    return [
        (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous() for tensor in tensors
    ]


class _Circuits(torch.autograd.Function):  # type: ignore[misc]
    """Only the inputs are kept for the backward pass."""

    @staticmethod
    def forward(context: Any, circuit: Circuit, dtype: Any, *tensors: Any) -> Any:
        context.circuit, context.dtype = circuit, dtype
        context.save_for_backward(*tensors)
        return _forward(circuit, _packed(tensors, dtype))

    @staticmethod
    def backward(context: Any, gy: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "the QKAN circuits have first derivatives only; leave out create_graph=True"
            )
        return (
            None,
            None,
            *_backward(context.circuit, _packed(context.saved_tensors, context.dtype), gy),
        )


def activations(
    x: Any, theta: Any, w: Any, b: Any, ansatz: str, fast: bool, outputs: int | None, dtype: Any
) -> Any:
    tensors: list[Any] = []
    shapes: list[Any] = []
    for role, value in (("x", x), ("theta", theta), ("w", w), ("b", b)):
        if value is None and role in ("w", "b"):
            shapes.append(None)
            continue
        if not isinstance(value, torch.Tensor) or value.is_complex():
            found = getattr(value, "dtype", "no dtype")
            raise InputError(
                f"{role}: expected a real tensor, and got {type(value).__name__} ({found}); convert it"
            )
        if value.device != x.device:
            raise InputError(
                f"{role}: expected a tensor on {x.device}, as x is, and got {value.device}; move it"
            )
        tensors.append(value)
        shapes.append(tuple(value.shape))
    circuit, kind = describe(ansatz, bool(fast), outputs, *shapes), _working_type(dtype, x.dtype)
    if circuit.ansatz.arccos and len(x):
        check_arccos(
            circuit,
            *_on_host(_packed([torch.stack(x.detach().aminmax(dim=0)), *tensors[2:]], kind)),
        )
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Circuits.apply(circuit, kind, *tensors)
    return _forward(circuit, _packed(tensors, kind))
