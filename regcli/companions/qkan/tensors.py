"""The circuits as a torch autograd function. CUDA tensors are used in place, on the current stream.

Python takes longer than the kernels do, so everything that follows from types, shapes and addresses
is cached.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from regcli.backends.tensors import to_host
from regcli.backends.torch_streams import gpu_of
from regcli.companions.qkan import cpu, gpu
from regcli.companions.qkan.inputs import Circuit, check_arccos, describe, precision_of
from regcli.core.errors import InputError
from regcli_kernels.runtime.device import DeviceArray, KernelDevice

# For each working type, the NumPy types of the data and of the gradients on the device.
_DEVICE_TYPES = {
    torch.bfloat16: ("u2", "f4"),
    torch.float32: ("f4", "f4"),
    torch.float64: ("f8", "f8"),
}


def activations(
    x: Any,
    theta: Any,
    w: Any,
    b: Any,
    ansatz: str,
    fast_measure: bool,
    outputs: int | None,
    dtype: Any,
) -> Any:
    tensors: list[Any] = []
    shapes: list[Any] = []
    for role, value in (("x", x), ("theta", theta), ("w", w), ("b", b)):
        if value is None and role in ("w", "b"):
            shapes.append(None)
            continue
        if not isinstance(value, torch.Tensor) or value.is_complex():
            its_dtype = getattr(value, "dtype", "no dtype")
            raise InputError(
                f"{role}: expected a real tensor, and got {type(value).__name__} ({its_dtype}); "
                "convert it"
            )
        if value.device != x.device:
            raise InputError(
                f"{role}: expected a tensor on {x.device}, as x is, and got {value.device}; move it"
            )
        tensors.append(value)
        shapes.append(tuple(value.shape))
    circuit = describe(ansatz, bool(fast_measure), outputs, *shapes)
    dtype = _working_type(dtype, x.dtype)
    if circuit.ansatz.arccos and len(x):
        extremes = torch.stack(x.detach().aminmax(dim=0))
        check_arccos(circuit, *_on_host(_contiguous([extremes, *tensors[2:]], dtype)))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Circuits.apply(circuit, dtype, *tensors)
    return _forward(circuit, _contiguous(tensors, dtype))


class _Circuits(torch.autograd.Function):  # type: ignore[misc]
    """Only the inputs are kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, circuit: Circuit, dtype: Any, *tensors: Any) -> Any:
        ctx.circuit = circuit
        ctx.dtype = dtype
        ctx.save_for_backward(*tensors)
        return _forward(circuit, _contiguous(tensors, dtype))

    @staticmethod
    def backward(ctx: Any, gy: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "the QKAN circuits have first derivatives only; leave out create_graph=True"
            )
        gradients = _backward(ctx.circuit, _contiguous(ctx.saved_tensors, ctx.dtype), gy)
        return None, None, *gradients


def _forward(circuit: Circuit, tensors: Sequence[Any]) -> Any:
    x = tensors[0]
    if not x.is_cuda:
        return torch.from_numpy(cpu.forward(circuit, *_on_host(tensors))).to(x)
    y = x.new_empty(circuit.shape)
    _launch(gpu_of(x), circuit, tensors, [y])
    return y


def _backward(circuit: Circuit, tensors: Sequence[Any], gy: Any) -> list[Any]:
    if not gy.is_cuda:
        arrays = cpu.backward(circuit, *_on_host([gy, *tensors]))
        return [torch.from_numpy(array).to(gy.device) for array in arrays]
    device = gpu_of(gy)
    double = gy.dtype == torch.float64
    dtype = torch.float64 if double else torch.float32
    gradients = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    scratch = gy.new_empty(gpu.scratch_size(device, circuit, double), dtype=dtype)
    _launch(device, circuit, [*tensors, gy.contiguous()], [*gradients, scratch])
    return gradients


def _launch(
    device: KernelDevice, circuit: Circuit, inputs: Sequence[Any], outputs: Sequence[Any]
) -> None:
    """Run one pass.

    Forward, the only output is y. Backward, gy is the last input, and the outputs are the gradients
    and the scratch space.
    """
    input_addresses = tuple(map(torch.Tensor.data_ptr, inputs))
    output_addresses = tuple(map(torch.Tensor.data_ptr, outputs))
    with device:
        for launch in _bind(device, circuit, inputs[0].dtype, input_addresses, output_addresses):
            launch()


@functools.lru_cache(1024)
def _bind(
    device: KernelDevice,
    circuit: Circuit,
    dtype: Any,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
) -> list[gpu.Launch]:
    """The launches for these addresses, which torch hands out again on each step of a loop.

    The cache keeps no tensor alive.
    """
    data_type, gradient_type = _DEVICE_TYPES[dtype]
    arrays = [DeviceArray(address, (), data_type, None) for address in inputs]
    if len(outputs) == 1:
        y = DeviceArray(outputs[0], (), data_type, None)
        return [gpu.forward_launch(device, circuit, arrays, y)]
    gy = arrays.pop()
    gradients = [DeviceArray(address, (), gradient_type, None) for address in outputs[:-1]]
    size = gpu.scratch_size(device, circuit, gradient_type == "f8")
    scratch = DeviceArray(outputs[-1], (size,), gradient_type, None)
    return gpu.backward_launches(device, circuit, arrays, gy, gradients, scratch)


@functools.lru_cache(64)
def _working_type(dtype: Any, x_dtype: Any) -> Any:
    return getattr(torch, precision_of(dtype, x_dtype))


def _on_host(tensors: Sequence[Any]) -> list[Any]:
    return [to_host(tensor, "tensor") for tensor in tensors]


def _contiguous(tensors: Sequence[Any], dtype: Any) -> list[Any]:
    return [
        (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous() for tensor in tensors
    ]
