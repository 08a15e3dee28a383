"""The interface of a device that runs Triton kernels: memory, copies and launches."""

from __future__ import annotations

import functools
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

Constant = int | bool | str
Shape = int | tuple[int, ...]

# Triton's names for the types of a kernel's arguments.
_POINTERS = {
    np.dtype(f"{kind}{size}"): f"*{prefix}{8 * size}"
    for kind, prefix, sizes in (
        ("f", "fp", (2, 4, 8)),
        ("i", "i", (1, 2, 4, 8)),
        ("u", "u", (1, 2, 4, 8)),
    )
    for size in sizes
}
_SCALARS = {
    int: "i64",
    float: "fp64",
    np.float64: "fp64",
    np.float32: "fp32",
    np.int32: "i32",
    bool: "i32",
}
_SLOTS = {"i32": "i4x", "i64": "q", "fp32": "f4x", "fp64": "d"}  # of 8 bytes; a pointer's is "Q"


class DeviceArray:
    """A C-contiguous array in a device's memory, which lives as long as `owner` does."""

    __slots__ = ("address", "dtype", "owner", "shape")

    def __init__(
        self, address: int, shape: tuple[int, ...], dtype: DTypeLike, owner: object
    ) -> None:
        self.address = address
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.owner = owner

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> DeviceArray:
        start, stop, _ = rows.indices(len(self))
        row_shape = self.shape[1:]
        address = self.address + start * math.prod(row_shape) * self.dtype.itemsize
        return DeviceArray(address, (max(stop - start, 0), *row_shape), self.dtype, self.owner)


Argument = DeviceArray | int | float | np.float32 | np.int32
Span = tuple[int, int]  # an address, and a number of bytes
Copy = tuple[DeviceArray, NDArray[Any]]  # the two ends of a transfer


def types_of(arguments: Sequence[Argument]) -> tuple[str, ...]:
    """Python ints travel as int64, floats as float64 and bools as int32."""
    return tuple(
        [_POINTERS[a.dtype] if type(a) is DeviceArray else _SCALARS[type(a)] for a in arguments]
    )


class Variant(NamedTuple):
    """One compiled form of a kernel."""

    name: str  # "file.operation"
    types: tuple[str, ...]  # Triton's, one for each run-time argument
    constants: tuple[tuple[str, Constant], ...]
    warps: int


def values_of(arguments: Sequence[Argument]) -> list[Any]:
    """With addresses in place of arrays."""
    return [each.address if type(each) is DeviceArray else each for each in arguments]


def packing_of(variant: Variant) -> struct.Struct:
    """Of `values_of` its arguments."""
    return struct.Struct("<" + "".join(_SLOTS.get(kind, "Q") for kind in variant.types))


class Block:
    """Owns some of a device's memory, and passes its address to `release` when it is collected."""

    __slots__ = ("address", "release")

    def __init__(self, address: int, release: Callable[[int], None]) -> None:
        self.address = address
        self.release = release

    def __del__(self) -> None:
        self.release(self.address)


class KernelDevice(ABC):
    """Use it inside `with device:`. Work is queued in order, and `download` waits for it."""

    name: str
    multiprocessors: int

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def free_bytes(self) -> float:
        return math.inf

    def empty(self, shape: Shape, dtype: DTypeLike) -> DeviceArray:
        shape = (shape,) if isinstance(shape, int) else shape
        dtype = np.dtype(dtype)
        address, owner = self._allocate(max(math.prod(shape) * dtype.itemsize, 16))
        return DeviceArray(address, shape, dtype, owner)

    def zeros(self, shape: Shape, dtype: DTypeLike) -> DeviceArray:
        array = self.empty(shape, dtype)
        self.fill_bytes(array, 0)
        return array

    def upload(self, host: NDArray[Any], dtype: DTypeLike | None = None) -> DeviceArray:
        array = self.empty(host.shape, dtype or host.dtype)
        self.write([(array, host)]).result()
        return array

    def launch(
        self, name: str, programs: int, *arguments: Argument, warps: int = 4, **constants: Constant
    ) -> None:
        self.bind(name, programs, *arguments, warps=warps, **constants)()

    def bind(
        self, name: str, programs: int, *arguments: Argument, warps: int = 4, **constants: Constant
    ) -> Callable[[], None]:
        """A launch that can be repeated."""
        variant = Variant(name, types_of(arguments), tuple(constants.items()), warps)
        return self.bind_variant(variant, max(programs, 1), arguments)

    def run(self, launches: Sequence[Callable[[], None]]) -> None:
        """Queue the results of `bind`, in order."""
        for launch in launches:
            launch()

    def download_all(self, arrays: Sequence[DeviceArray]) -> list[NDArray[Any]]:
        """With one wait, where the device can."""
        return [self.download(array) for array in arrays]

    @abstractmethod
    def fill_bytes(self, array: DeviceArray, byte: int) -> None: ...

    @abstractmethod
    def write(self, copies: Sequence[Copy]) -> Future[None]:
        """Upload arrays of any layout and type. Wait for the result before a kernel reads them."""

    @abstractmethod
    def download(self, array: DeviceArray) -> NDArray[Any]: ...

    @abstractmethod
    def _allocate(self, size: int) -> tuple[int, object]:
        """An address, and the object whose life the memory shares."""

    @abstractmethod
    def bind_variant(
        self, variant: Variant, programs: int, arguments: Sequence[Argument]
    ) -> Callable[[], None]: ...


class LendableDevice(KernelDevice):
    """It also works on bare addresses and bytes, and without waiting; see `remote`."""

    @abstractmethod
    def with_own_stream(self) -> LendableDevice:
        """The same device, for work that runs beside this one's until `close`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def launcher(self, variant: Variant) -> Callable[[int, bytes], None]:
        """It takes the number of programs, and the arguments in `packing_of` the variant."""

    @abstractmethod
    def write_bytes(self, address: int, content: bytes) -> None: ...

    @abstractmethod
    def begin_reading(self, spans: Sequence[Span]) -> Callable[[], list[bytes] | None]:
        """The result gives None until the queued work is done, and then each span's bytes."""


@functools.cache
def finished() -> Future[None]:
    """What `write` returns when the copy is already done."""
    future: Future[None] = Future()
    future.set_result(None)
    return future
