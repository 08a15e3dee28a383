"""Other libraries' arrays and clouds as ours. Those libraries are never imported here: the caller has done that."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from regcli.backends.device import Request
from regcli.backends.paired.base import Data
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli_kernels.runtime.device import DeviceArray, KernelDevice

_STAND_INS = {"bool": "uint8", "bfloat16": "uint16"}


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def follow_tensors(request: Request, *values: Any) -> Request:
    """Data that is on a GPU is worked on there, in the caller's stream, unless another device was asked for."""
    for value in values:
        on_gpu = is_tensor(value) and value.is_cuda
        if (
            on_gpu
            and request.kind in ("auto", "cuda")
            and request.ordinal in (None, value.device.index)
        ):
            stream = sys.modules["torch"].cuda.current_stream(value.device).cuda_stream
            return replace(request, kind="cuda", ordinal=value.device.index, stream=stream)
    return request


def stays_on_gpu(value: Any, request: Request) -> bool:
    return (
        is_tensor(value)
        and value.is_cuda
        and request.kind == "cuda"
        and value.device.index == request.ordinal
    )


def borrow(tensor: Any, shape: tuple[int, ...]) -> Data:
    """A CUDA tensor's own memory, if it is contiguous float32 or float64; else that of a copy on the GPU."""
    return view(_widened(tensor).reshape(shape).contiguous())


def view(tensor: Any) -> DeviceArray:
    """A contiguous tensor's own memory. Bools appear as uint8, and bfloat16 as its bits in uint16."""
    name = str(tensor.dtype)[6:]
    return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), _STAND_INS.get(name, name), tensor)


def gpu_of(tensor: Any) -> KernelDevice:
    from regcli.backends import torch_streams

    return torch_streams.gpu_of(tensor)


def to_host(value: Any, role: str) -> Array:
    if is_tensor(value):
        return _widened(value).cpu().numpy()
    if type(value).__module__.startswith("open3d"):
        if hasattr(value, "point"):  # the tensor API's cloud
            value = value.point.positions
        value = value.cpu().numpy() if hasattr(value, "numpy") else getattr(value, "points", value)
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        value = np.where(np.ma.getmaskarray(value), np.nan, value.data)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{role}: not an array of numbers ({error})") from None
    if array.dtype.kind not in "fiub" and not array.dtype.names:
        raise InputError(
            f"{role}: expected real numbers, and got {type(value).__name__} of {array.dtype}"
        )
    return array


def _widened(tensor: Any) -> Any:
    tensor = tensor.detach()
    if tensor.is_complex():
        raise InputError("expected real numbers, and got a complex tensor")
    if tensor.is_floating_point():
        return tensor.float() if tensor.element_size() < 4 else tensor
    return tensor.double()
