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
    LendableDevice,
    Span,
    Variant,
    finished,
    packing_of,
    values_of,
)
from regcli_kernels.runtime.gpu_compiler import source_of

_HOST_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}
_TRITON_NAMES = {
    f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def _view(array: DeviceArray) -> NDArray[Any]:
    memory = (ctypes.c_char * array.nbytes).from_address(array.address)
    return np.ndarray(array.shape, array.dtype, memoryview(memory))


def _typed(kind: str, value: Any) -> Any:
    """The value with exactly the type that a compiled kernel would give it."""
    name = kind.lstrip("*")
    element = tl.dtype(_TRITON_NAMES.get(name, name))
    if kind.startswith("*"):
        pointer = tl.pointer_type(element)
        return tl.tensor(TensorHandle(np.array([value], np.uint64), pointer), pointer)
    return tl.tensor(TensorHandle(np.array([value], _HOST_TYPES[kind]), element), element)


class Interpreter(LendableDevice):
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
        return lambda: self._launch(variant, programs, values_of(arguments))

    def _launch(self, variant: Variant, programs: int, values: Sequence[Any]) -> None:
        self.launched.add(variant)
        with np.errstate(all="ignore"):
            typed = map(_typed, variant.types, values)
            source_of(variant.name)[(programs,)](*typed, **dict(variant.constants))

    def with_own_stream(self) -> Interpreter:
        return self

    def close(self) -> None:
        return None

    def launcher(self, variant: Variant) -> Callable[[int, bytes], None]:
        unpack = packing_of(variant).unpack
        return lambda programs, slots: self._launch(variant, programs, unpack(slots))

    def write_bytes(self, address: int, content: bytes) -> None:
        ctypes.memmove(address, content, len(content))

    def begin_reading(self, spans: Sequence[Span]) -> Callable[[], list[bytes] | None]:
        return lambda: [ctypes.string_at(address, size) for address, size in spans]
