"""One GPU, and what a process keeps for it: context, memory pool and loaded kernels."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from regcli_kernels.runtime import cache, driver
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.driver import Enum, GpuError, call, call_briefly, get
from regcli_kernels.runtime.function import Function
from regcli_kernels.runtime.graphs import Graphs

OLDEST_CAPABILITY = 75
MAILBOX_BYTES = (
    512 << 10
)  # of pinned memory, through which a small download takes a third less time
KEPT_BYTES = (
    512 << 20
)  # freed memory that the pool keeps for the next job; the rest goes back to the driver


class Card:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.context = driver.context(ordinal)
        device = get(c_int, "cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode()

        def attribute(code: int) -> int:
            return get(c_int, "cuDeviceGetAttribute", code, device)

        self.capability = 10 * attribute(Enum.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        self.capability += attribute(Enum.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.multiprocessors = attribute(Enum.DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        if self.capability < OLDEST_CAPABILITY:
            raise GpuError(
                f"the {self.name} is too old: it is sm_{self.capability}, and the kernels need sm_75"
            )
        if not attribute(Enum.DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
            raise GpuError(
                f"the {self.name} has no memory pools here; a virtual GPU needs unified memory turned on"
            )
        self.graphs = Graphs()
        self._functions: dict[Variant, Function] = {}
        self.shelves: dict[int, dict[int, list[int]]] = {}  # idle blocks, by stream and size
        with self:
            kind = (
                Enum.MEM_ALLOCATION_TYPE_PINNED,
                Enum.MEM_HANDLE_TYPE_NONE,
                Enum.MEM_LOCATION_TYPE_DEVICE,
            )
            self.pool = get(
                c_void_p, "cuMemPoolCreate", struct.pack("<4i72x", *kind, ordinal)
            )  # CUmemPoolProps
            call(
                "cuMemPoolSetAttribute",
                self.pool,
                Enum.MEMPOOL_ATTR_RELEASE_THRESHOLD,
                byref(c_uint64(KEPT_BYTES)),
            )
            self.mailbox = (ctypes.c_char * MAILBOX_BYTES).from_address(
                get(c_void_p, "cuMemHostAlloc", MAILBOX_BYTES, 0)
            )
        self.mailbox_lock = threading.Lock()

    def __enter__(self) -> None:
        """Pushed and popped, so that the caller's current device (torch's, say) is left as it was."""
        call_briefly("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *_: object) -> None:
        call_briefly("cuCtxPopCurrent_v2", c_void_p())

    def function(self, variant: Variant, before_compiling: Callable[[str], None]) -> Function:
        if (function := self._functions.get(variant)) is None:
            binary = cache.load(variant, self.capability)
            if binary is None:
                from regcli_kernels.runtime.gpu_compiler import build

                before_compiling(variant.name)
                binary = build(variant, self.capability)
                cache.store(variant, self.capability, binary)
            function = self._functions[variant] = Function(variant, binary)
        return function

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        with self:
            call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def take_peak(self) -> int:
        """The most bytes that the pool has held since the last call. Also gives the idle ones back."""
        peak = c_uint64()
        with self:
            call("cuCtxSynchronize")
            for shelf in (shelf for by_size in self.shelves.values() for shelf in by_size.values()):
                while shelf:
                    call("cuMemFreeAsync", shelf.pop(), None)
            call("cuStreamSynchronize", None)
            call(
                "cuMemPoolGetAttribute", self.pool, Enum.MEMPOOL_ATTR_RESERVED_MEM_HIGH, byref(peak)
            )
            call("cuMemPoolTrimTo", self.pool, 0)
            call(
                "cuMemPoolSetAttribute",
                self.pool,
                Enum.MEMPOOL_ATTR_RESERVED_MEM_HIGH,
                byref(c_uint64(0)),
            )
        return peak.value


@functools.cache
def card(ordinal: int) -> Card:
    return Card(ordinal)
