"""A real GPU as a `KernelDevice`: one stream of work on one card."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from ctypes import c_float, c_uint64, c_void_p
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from regcli_kernels.runtime import staging
from regcli_kernels.runtime.card import DOWNLOAD_BUFFER_BYTES, card
from regcli_kernels.runtime.device import (
    Argument,
    Copy,
    DeviceArray,
    LendableDevice,
    Span,
    Variant,
    finished,
    values_of,
)
from regcli_kernels.runtime.driver import Enum, GpuError, call, call_holding_gil, get, is_idle
from regcli_kernels.runtime.launch import Launch

# A call to the driver costs more than a small kernel, so small blocks are rounded up to a power of
# two and reused within their stream, from a free list for each size.
_MAX_REUSED_BYTES = 4 << 20
_MIN_REUSED_BYTES = 4096
_MAX_FREE_LIST_LENGTH = 24


class _Allocation:
    """Owns a block of GPU memory, and frees it when it is collected."""

    __slots__ = ("address", "free_list", "gpu")

    def __init__(self, gpu: Gpu, address: int, free_list: list[int] | None) -> None:
        self.gpu = gpu
        self.address = address
        self.free_list = free_list

    def __del__(self) -> None:
        if self.free_list is not None and len(self.free_list) < _MAX_FREE_LIST_LENGTH:
            self.free_list.append(self.address)
            return
        # The context may be broken, or Python may be exiting.
        with contextlib.suppress(Exception), self.gpu.card:
            call("cuMemFreeAsync", self.address, self.gpu.stream)


class Gpu(LendableDevice):
    """`before_compiling` gets the name of each kernel that the cache lacks.

    It may raise `GpuError` to prevent the compilation.
    """

    def __init__(
        self,
        ordinal: int = 0,
        stream: int | None = None,
        before_compiling: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.card = card(ordinal)
        self.stream = stream or 0
        self.name = f"cuda:{ordinal}"
        self.multiprocessors = self.card.multiprocessors
        self._before_compiling = before_compiling
        self._free_lists = self.card.free_lists.setdefault(self.stream, {})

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
        size = source.nbytes
        call("cuMemcpyDtoDAsync_v2", destination.address, source.address, size, self.stream)

    def write(self, copies: Sequence[Copy]) -> Future[None]:
        transfer = self._start_staged(staging.Worker.upload, copies)
        if transfer is not None:
            return transfer
        for array, host in copies:
            packed = np.ascontiguousarray(host, array.dtype)
            address = packed.ctypes.data
            # The memory is not pinned, so the driver has read it by the time that this returns.
            call("cuMemcpyHtoDAsync_v2", array.address, address, packed.nbytes, self.stream)
        return finished()

    def download(self, array: DeviceArray) -> NDArray[Any]:
        return self.download_all([array])[0]

    def download_all(self, arrays: Sequence[DeviceArray]) -> list[NDArray[Any]]:
        spans = [(array.address, array.nbytes) for array in arrays]
        if sum([size for _, size in spans]) > DOWNLOAD_BUFFER_BYTES:
            return [self._download_large(array) for array in arrays]
        buffer, parts = self._copy_to_buffer(spans)
        self.synchronize()
        found = [
            np.ndarray(array.shape, array.dtype, part).copy()
            for array, part in zip(arrays, parts, strict=True)
        ]
        self.card.put_back(buffer)
        return found

    def _copy_to_buffer(self, spans: Sequence[Span]) -> tuple[Any, list[memoryview]]:
        """Queues the copies into a pinned buffer. Also returns each one's part of it."""
        buffer = self.card.take_buffer()
        first, whole = ctypes.addressof(buffer), memoryview(buffer)
        parts = []
        used = 0
        for address, size in spans:
            call_holding_gil("cuMemcpyDtoHAsync_v2", first + used, address, size, self.stream)
            parts.append(whole[used : used + size])
            used += size
        return buffer, parts

    def _download_large(self, array: DeviceArray) -> NDArray[Any]:
        size = array.nbytes
        host = np.empty(array.shape, array.dtype)
        transfer = self._start_staged(staging.Worker.download, [(array, host)])
        if transfer is not None:
            transfer.result()
        else:
            call("cuMemcpyDtoHAsync_v2", host.ctypes.data, array.address, size, self.stream)
            self.synchronize()
        return host

    def _start_staged(
        self, direction: staging.Direction, copies: Sequence[Copy]
    ) -> Future[None] | None:
        """Start a transfer on several threads, or return None if it is not worth them."""
        size = sum([array.nbytes for array, _ in copies])
        if size < 2 * staging.MIN_BYTES_PER_WORKER:
            return None
        if not all(staging.can_split(array) for array, _ in copies):
            return None
        stager = staging.stager(self.card)
        workers = stager.workers_for(size)
        if not workers:
            return None
        self.synchronize()  # the workers' streams do not wait for this one
        return stager.start(direction, copies, workers)

    def seconds(self, work: Callable[[], object]) -> float:
        """The time that this stream spends on what `work` queues."""
        start = get(c_void_p, "cuEventCreate", 0)
        stop = get(c_void_p, "cuEventCreate", 0)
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
        free_list = None
        if size <= _MAX_REUSED_BYTES:
            size = max(1 << (size - 1).bit_length(), _MIN_REUSED_BYTES)
            free_list = self._free_lists.setdefault(size, [])
            try:
                address = free_list.pop()  # not tested first: another thread could empty it
                return address, _Allocation(self, address, free_list)
            except IndexError:
                pass
        try:
            address = get(c_uint64, "cuMemAllocFromPoolAsync", size, self.card.pool, self.stream)
        except GpuError as error:
            message = f"{self.name} cannot provide another {size / 1e6:,.0f} MB: {error}"
            raise GpuError(message) from None
        return address, _Allocation(self, address, free_list)

    def bind_variant(
        self, variant: Variant, programs: int, arguments: Sequence[Argument]
    ) -> Callable[[], None]:
        function = self.card.function(variant, self._before_compiling)
        description = function.describe(programs, self.stream, values_of(arguments))
        return Launch(function, description, arguments)

    def with_own_stream(self) -> Gpu:
        with self.card:
            spare = self.card.spare_streams
            stream = (
                spare.pop() if spare else get(c_void_p, "cuStreamCreate", Enum.STREAM_NON_BLOCKING)
            )
        return Gpu(self.card.ordinal, stream, self._before_compiling)

    def close(self) -> None:
        with self.card:
            self.synchronize()
        self.card.spare_streams.append(self.stream)

    def launcher(self, variant: Variant) -> Callable[[int, bytes], None]:
        function = self.card.function(variant, self._before_compiling)
        return functools.partial(function.launch_packed, self.stream)

    def write_bytes(self, address: int, content: bytes) -> None:
        call_holding_gil("cuMemcpyHtoDAsync_v2", address, content, len(content), self.stream)

    def begin_reading(self, spans: Sequence[Span]) -> Callable[[], list[bytes] | None]:
        """Spans that exceed the pinned buffer are read at once."""
        if sum([size for _, size in spans]) > DOWNLOAD_BUFFER_BYTES:
            arrays = [DeviceArray(address, (size,), np.uint8, None) for address, size in spans]
            whole = [self.download(array).tobytes() for array in arrays]
            return lambda: whole
        buffer, parts = self._copy_to_buffer(spans)

        def contents() -> list[bytes] | None:
            with self.card:
                if not is_idle(self.stream):
                    return None
            found = [bytes(part) for part in parts]
            self.card.put_back(buffer)
            return found

        return contents
