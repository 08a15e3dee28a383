"""Triton's interpreter as a `KernelDevice`: the real kernels on host memory, with no GPU.

`TRITON_INTERPRET=1` must be set before triton is first imported.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle

from regcli_kernels.runtime.device import (
    Argument,
    Copy,
    DeviceArray,
    KernelDevice,
    Variant,
    finished,
)
from regcli_kernels.runtime.gpu_compiler import source_of

_HOST_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}
_TRITON_NAMES = {
    f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def _view(array: DeviceArray) -> NDArray[Any]:
    memory = (ctypes.c_char * array.nbytes).from_address(array.address)
    return np.ndarray(array.shape, array.dtype, memoryview(memory))


def _typed(kind: str, argument: Argument) -> Any:
    """The argument with exactly the type that a compiled kernel would give it."""
    name = kind.lstrip("*")
    element = tl.dtype(_TRITON_NAMES.get(name, name))
    if isinstance(argument, DeviceArray):
        pointer = tl.pointer_type(element)
        return tl.tensor(TensorHandle(np.array([argument.address], np.uint64), pointer), pointer)
    return tl.tensor(TensorHandle(np.array([argument], _HOST_TYPES[kind]), element), element)


class Interpreter(KernelDevice):
    """`launched` collects every variant that has run."""

    name = "interpreter"
    multiprocessors = 1

    def __init__(self) -> None:
        self.launched: set[Variant] = set()

    def fill_bytes(self, array: DeviceArray, byte: int) -> None:
        ctypes.memset(array.address, byte, array.nbytes)

    def write(self, copies: Sequence[Copy]) -> Future[None]:
        for array, host in copies:
            _view(array)[...] = host
        return finished()

    def download(self, array: DeviceArray) -> NDArray[Any]:
        return _view(array).copy()

    def _allocate(self, size: int) -> tuple[int, object]:
        memory = np.full(size, 0xFE, np.uint8)  # so that reading what was never written shows
        return memory.ctypes.data, memory

    def bind_variant(
        self, variant: Variant, programs: int, arguments: Sequence[Argument]
    ) -> Callable[[], None]:
        def launch() -> None:
            self.launched.add(variant)
            with np.errstate(all="ignore"):
                typed = map(_typed, variant.types, arguments)
                source_of(variant.name)[(programs,)](*typed, **dict(variant.constants))

        return launch
