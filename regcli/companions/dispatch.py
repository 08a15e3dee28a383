"""Where a companion's work is done.

| Input        | Place                                                                   |
|--------------|-------------------------------------------------------------------------|
| NumPy arrays | `run` opens the device that `device=` or `--device` asks for            |
| CUDA tensors | Their own GPU, without a copy and in torch's current stream             |
| CPU tensors  | As NumPy arrays, or by torch's own operations; the results are tensors  |

Only a companion's `tensors` module imports torch, and `tensor_module` loads it on first use. A call
on CUDA tensors takes the host longer than the GPU, so the functions on that path are cached.
"""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from regcli.backends import device as devices
from regcli.backends.device import Device, Request
from regcli.backends.tensors import follow_tensors, is_tensor
from regcli.core.errors import MachineError
from regcli.core.options import Options
from regcli.core.stages import Listener
from regcli_kernels.runtime.driver import GpuError

R = TypeVar("R")


def silent(message: str) -> None:
    """The progress listener of Python callers."""


def device_name(device: str | None) -> str:
    """`device`, else REGCLI_DEVICE, else "auto"."""
    return str(Options(device=device).device)


def request(device: str | None, *inputs: Any) -> Request:
    """Parse `device`. A CUDA tensor among `inputs` selects its GPU, if `device` allows that."""
    return follow_tensors(Request.parse(device_name(device)), *inputs)


def run(
    job: Callable[[Device], R],
    request: Request,
    large: bool,
    tell: Listener = silent,
    warn: Listener | None = None,
) -> R:
    """Call `job` with the device that `request` asks for.

    Under `auto`, a `large` job gets the GPU or else Numba, and a small one gets NumPy. Warnings go
    to Python's `warnings` by default.
    """
    return devices.run(job, request, large, tell, warn or warnings.warn)


def backend_name(device: Device) -> str:
    if device.gpu:
        return "triton"
    return "numba" if device.compiled else "numpy"


@functools.cache
def tensor_module(companion: str) -> ModuleType:
    """The `tensors` module of the package `companion`. This imports torch."""
    return importlib.import_module(f"{companion}.tensors")


def torch_device(*inputs: Any) -> Any:
    """The device of the first tensor among `inputs`, or None if there is no tensor."""
    for value in inputs:
        if is_tensor(value):
            return value.device
    return None


def works_in_place(tensor: Any, device: str | None) -> bool:
    """Whether `tensor` is on a GPU that `device` allows."""
    return tensor.is_cuda and (device is None or _allows_gpu(device, tensor.get_device()))


@functools.lru_cache(64)
def _allows_gpu(device: str, ordinal: int) -> bool:
    asked = Request.parse(device)
    return asked.kind in ("auto", "cuda") and asked.ordinal in (None, ordinal)


def gpu_failure(error: GpuError) -> MachineError:
    """The error for work that cannot move to the CPU, because its data is on the GPU."""
    return MachineError(f"cannot use the GPU: {error}; see `regcli doctor`, or use device='cpu'")
