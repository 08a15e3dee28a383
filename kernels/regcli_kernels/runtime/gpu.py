"""A real GPU as a `KernelDevice`: one stream of work on one card."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from ctypes import c_float, c_uint64, c_void_p
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from regcli_kernels.runtime import staging
from regcli_kernels.runtime.card import MAILBOX_BYTES, card
from regcli_kernels.runtime.device import Argument, DeviceArray, KernelDevice, Variant, finished
from regcli_kernels.runtime.driver import GpuError, call, get
from regcli_kernels.runtime.function import Launch

# Small blocks are reused within their stream without a word to the driver, whose calls cost more than a small kernel.
_SHELVED_BYTES, _SHELVED_BLOCKS = 4 << 20, 24


class _Allocation:
    __slots__ = ("address", "gpu", "shelf")

    def __init__(self, gpu: Gpu, address: int, shelf: list[int] | None) -> None:
        self.gpu, self.address, self.shelf = gpu, address, shelf

    def __del__(self) -> None:
        if self.shelf is not None and len(self.shelf) < _SHELVED_BLOCKS:
            self.shelf.append(self.address)
            return
        with (
            contextlib.suppress(Exception),
            self.gpu.card,
        ):  # the context may be broken, or Python exiting
            call("cuMemFreeAsync", self.address, self.gpu.stream)


class Gpu(KernelDevice):
    """`before_compiling` hears the name of each kernel that the cache lacks, and may raise `GpuError` to decline."""

    def __init__(
        self,
        ordinal: int = 0,
        stream: int | None = None,
        before_compiling: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.card, self.stream, self._before_compiling = (
            card(ordinal),
            stream or 0,
            before_compiling,
        )
        self._shelves = self.card.shelves.setdefault(self.stream, {})
        self.name = f"cuda:{ordinal}"
        self.multiprocessors = self.card.multiprocessors

    def __enter__(self) -> Self:
        self.card.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.card.__exit__()

    def free_bytes(self) -> float:
        return self.card.memory()[0]

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.stream)

    def run(self, launches: Sequence[Any]) -> None:
        self.card.graphs.run(launches, self.stream)

    def fill_bytes(self, array: DeviceArray, byte: int) -> None:
        call("cuMemsetD8Async", array.address, byte, array.nbytes, self.stream)

    def copy(self, destination: DeviceArray, source: DeviceArray) -> None:
        call(
            "cuMemcpyDtoDAsync_v2", destination.address, source.address, source.nbytes, self.stream
        )

    def write(self, copies: Sequence[staging.Copy]) -> Future[None]:
        if staged := self._staged(staging.Stager.send, copies):
            return staged
        for (
            array,
            host,
        ) in copies:  # the driver has read ordinary memory by the time that this call returns
            packed = np.ascontiguousarray(host, array.dtype)
            call(
                "cuMemcpyHtoDAsync_v2",
                array.address,
                packed.ctypes.data,
                packed.nbytes,
                self.stream,
            )
        return finished()

    def download(self, array: DeviceArray) -> NDArray[Any]:
        card, size = self.card, array.nbytes
        if size <= MAILBOX_BYTES and card.mailbox_lock.acquire(blocking=False):
            try:
                call("cuMemcpyDtoHAsync_v2", card.mailbox, array.address, size, self.stream)
                self.synchronize()
                return np.ndarray(array.shape, array.dtype, memoryview(card.mailbox)).copy()
            finally:
                card.mailbox_lock.release()
        host = np.empty(array.shape, array.dtype)
        if staged := self._staged(staging.Stager.fetch, [(array, host)]):
            staged.result()
        else:
            call("cuMemcpyDtoHAsync_v2", host.ctypes.data, array.address, size, self.stream)
            self.synchronize()
        return host

    def _staged(
        self, way: Callable[..., Future[None]], copies: Sequence[staging.Copy]
    ) -> Future[None] | None:
        size = sum([array.nbytes for array, _ in copies])
        if size < 2 * staging.LEAST_BYTES or not all(staging.fits(array) for array, _ in copies):
            return None
        if not (lanes := staging.stager(self.card).lanes_for(size)):
            return None
        self.synchronize()  # the lanes' streams do not wait for this one
        return way(staging.stager(self.card), copies, lanes)

    def seconds(self, work: Callable[[], object]) -> float:
        """The time that this stream spends on what `work` queues."""
        start, stop = (get(c_void_p, "cuEventCreate", 0) for _ in range(2))
        try:
            call("cuEventRecord", start, self.stream)
            work()
            call("cuEventRecord", stop, self.stream)
            call("cuEventSynchronize", stop)
            return get(c_float, "cuEventElapsedTime", start, stop) / 1e3
        finally:
            for event in (start, stop):
                call("cuEventDestroy_v2", event)

    def _allocate(self, size: int) -> tuple[int, object]:
        shelf = None
        if size <= _SHELVED_BYTES:
            size = max(1 << (size - 1).bit_length(), 4096)
            shelf = self._shelves.setdefault(size, [])
            try:
                address = shelf.pop()
                return address, _Allocation(self, address, shelf)
            except IndexError:
                pass
        try:
            address = get(c_uint64, "cuMemAllocFromPoolAsync", size, self.card.pool, self.stream)
        except GpuError as error:
            raise GpuError(
                f"{self.name} cannot provide another {size / 1e6:,.0f} MB: {error}"
            ) from None
        return address, _Allocation(self, address, shelf)

    def bind_variant(
        self, variant: Variant, programs: int, arguments: Sequence[Argument]
    ) -> Callable[[], None]:
        function = self.card.function(variant, self._before_compiling)
        values = [a.address if type(a) is DeviceArray else a for a in arguments]
        return Launch(function, function.describe(programs, self.stream, values), arguments)
