"""One GPU, and what a process keeps for it: context, memory pool and loaded kernels."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from regcli_kernels.runtime import cache, driver, toolchain
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.driver import Enum, GpuError, call, call_holding_gil, get
from regcli_kernels.runtime.launch import Function, Graphs

OLDEST_CAPABILITY = 75
# A small download takes a third less time through a pinned buffer.
DOWNLOAD_BUFFER_BYTES = 1 << 20
# The pool keeps this much freed memory for the next job, and returns the rest to the driver.
KEPT_BYTES = 512 << 20


class Card:
    """`with card:` makes its context current. Get one from `card(ordinal)`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.context = driver.context(ordinal)
        device = get(c_int, "cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode()

        def attribute(code: int) -> int:
            return get(c_int, "cuDeviceGetAttribute", code, device)

        major = attribute(Enum.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = attribute(Enum.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.capability = 10 * major + minor
        self.multiprocessors = attribute(Enum.DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        if self.capability < OLDEST_CAPABILITY:
            raise GpuError(
                f"the {self.name} is too old: it is sm_{self.capability}, "
                f"and the kernels need sm_{OLDEST_CAPABILITY}"
            )
        if not attribute(Enum.DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
            raise GpuError(
                f"the {self.name} has no memory pools here; "
                "a virtual GPU needs unified memory turned on"
            )
        problem = toolchain.why_triton_is_too_old()
        if problem:
            raise GpuError(problem)

        self.graphs = Graphs()
        self._functions: dict[Variant, Function] = {}
        # Addresses of small blocks that wait to be reused, by stream and then by size.
        self.free_lists: dict[int, dict[int, list[int]]] = {}
        with self:
            self.pool = _create_pool(ordinal)
        # Both are slow to make, so they wait here to be used again.
        self.spare_streams: list[int] = []
        self._spare_buffers: list[ctypes.Array[ctypes.c_char]] = []

    def __enter__(self) -> None:
        # The context is pushed and popped, so the caller's current device (torch's, say) survives.
        call_holding_gil("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *_: object) -> None:
        call_holding_gil("cuCtxPopCurrent_v2", c_void_p())

    def function(self, variant: Variant, before_compiling: Callable[[str], None]) -> Function:
        """The loaded kernel: from memory, else from the cache on disk, else newly compiled."""
        function = self._functions.get(variant)
        if function is None:
            function = self._load(variant, self._binary(variant, before_compiling))
            self._functions[variant] = function
        return function

    def _binary(self, variant: Variant, before_compiling: Callable[[str], None]) -> cache.Binary:
        binary = cache.load(variant, self.capability)
        if binary is None:
            from regcli_kernels.runtime.gpu_compiler import build

            before_compiling(variant.name)
            binary = build(variant, self.capability)
            cache.store(variant, self.capability, binary)
        return binary

    def _load(self, variant: Variant, binary: cache.Binary) -> Function:
        try:
            return Function(variant, binary)
        except GpuError:
            # A driver that is older than the assembler says only that the image is invalid.
            cause = toolchain.why_driver_is_too_old(binary.cubin, self.capability, driver.version())
            if cause:
                raise GpuError(cause) from None
            raise

    def take_buffer(self) -> ctypes.Array[ctypes.c_char]:
        """Pinned memory of `DOWNLOAD_BUFFER_BYTES`, which is the caller's until it is put back."""
        try:
            return self._spare_buffers.pop()  # not tested first: another thread could take it
        except IndexError:
            pinned = get(c_void_p, "cuMemHostAlloc", DOWNLOAD_BUFFER_BYTES, 0)
            return (ctypes.c_char * DOWNLOAD_BUFFER_BYTES).from_address(pinned)

    def put_back(self, buffer: ctypes.Array[ctypes.c_char]) -> None:
        self._spare_buffers.append(buffer)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        with self:
            call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def take_peak(self) -> int:
        """The most bytes that the pool has held since the last call. Also frees all idle memory."""
        peak = c_uint64()
        high_water_mark = Enum.MEMPOOL_ATTR_RESERVED_MEM_HIGH
        with self:
            call("cuCtxSynchronize")
            for by_size in self.free_lists.values():
                for free_list in by_size.values():
                    while free_list:
                        call("cuMemFreeAsync", free_list.pop(), None)
            call("cuStreamSynchronize", None)
            call("cuMemPoolGetAttribute", self.pool, high_water_mark, byref(peak))
            call("cuMemPoolTrimTo", self.pool, 0)
            call("cuMemPoolSetAttribute", self.pool, high_water_mark, byref(c_uint64(0)))
        return peak.value


def _create_pool(ordinal: int) -> int:
    properties = struct.pack(  # CUmemPoolProps
        "<4i72x",
        Enum.MEM_ALLOCATION_TYPE_PINNED,
        Enum.MEM_HANDLE_TYPE_NONE,
        Enum.MEM_LOCATION_TYPE_DEVICE,
        ordinal,
    )
    pool = get(c_void_p, "cuMemPoolCreate", properties)
    threshold = c_uint64(KEPT_BYTES)
    call("cuMemPoolSetAttribute", pool, Enum.MEMPOOL_ATTR_RELEASE_THRESHOLD, byref(threshold))
    return pool


@functools.cache
def card(ordinal: int) -> Card:
    return Card(ordinal)
