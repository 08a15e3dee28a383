"""Torch tensors, Open3D clouds and other arrays as our own.

Those libraries are never imported here: a caller who passes their objects has imported them.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np

from regcli.backends.device import Request
from regcli.backends.paired.base import Data
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli_kernels.runtime.device import DeviceArray, KernelDevice

# Torch's types that a kernel receives as integers of the same width.
_INTEGER_VIEWS = {"bool": "uint8", "bfloat16": "uint16"}


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def follow_tensors(request: Request, *values: Any) -> Request:
    """Work on a CUDA tensor's own GPU and stream, unless another device was asked for."""
    if request.kind not in ("auto", "cuda"):
        return request
    for value in values:
        if is_tensor(value) and value.is_cuda and request.ordinal in (None, value.get_device()):
            from regcli.backends.torch_streams import current_stream

            return Request("cuda", value.get_device(), current_stream(value.get_device()))
    return request


def stays_on_gpu(value: Any, request: Request) -> bool:
    return (
        is_tensor(value)
        and value.is_cuda
        and request.kind == "cuda"
        and value.get_device() == request.ordinal
    )


def borrow(tensor: Any, shape: tuple[int, ...]) -> Data:
    """A CUDA tensor's own memory if it is contiguous float32 or float64, or else a GPU copy's.

    `shape` begins with -1.
    """
    if tensor.dtype not in _float_types() or not tensor.is_contiguous():
        tensor = _as_float(tensor).contiguous()
    rows = tensor.numel() // math.prod(shape[1:])
    return DeviceArray(tensor.data_ptr(), (rows, *shape[1:]), _float_types()[tensor.dtype], tensor)


@functools.cache
def _float_types() -> dict[Any, np.dtype[Any]]:
    torch = sys.modules["torch"]
    return {torch.float32: np.dtype(np.float32), torch.float64: np.dtype(np.float64)}


def view(tensor: Any) -> DeviceArray:
    """A contiguous tensor's own memory. Bools appear as uint8, and bfloat16 as uint16."""
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = _INTEGER_VIEWS.get(name, name)
    return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor)


def gpu_of(tensor: Any) -> KernelDevice:
    from regcli.backends import torch_streams

    return torch_streams.gpu_of(tensor)


def to_host(value: Any, role: str) -> Array:
    """A NumPy array, with masked entries as NaN. `role` names the value in errors."""
    if is_tensor(value):
        return _as_float(value).cpu().numpy()
    if type(value).__module__.startswith("open3d"):
        value = _open3d_points(value)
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


def poses_to_host(poses: Any, role: str) -> Array:
    """`to_host`, also for a list of `Sim3`s or tensors. None in a list is a matrix of NaN."""
    if isinstance(poses, list | tuple):
        missing = np.full((4, 4), np.nan)
        poses = [
            missing
            if pose is None
            else to_host(pose.matrix if isinstance(pose, Sim3) else pose, role)
            for pose in poses
        ]
    return to_host(poses, role)


def unconverted(value: Any) -> Array:
    """A NumPy array of the value's own type, as a mask or a field needs."""
    if not is_tensor(value):
        return np.asarray(value)
    return (_as_float(value) if value.is_floating_point() else value).cpu().numpy()


def _open3d_points(value: Any) -> Any:
    if hasattr(value, "point"):  # a cloud of the tensor API
        value = value.point.positions
    if hasattr(value, "numpy"):  # a tensor
        return value.cpu().numpy()
    return getattr(value, "points", value)  # a legacy cloud, or its vector of points


def _as_float(tensor: Any) -> Any:
    """Detached, in float32 or float64."""
    tensor = tensor.detach()
    if tensor.is_complex():
        raise InputError("expected real numbers, and got a complex tensor")
    if tensor.is_floating_point():
        return tensor.float() if tensor.element_size() < 4 else tensor
    return tensor.double()
