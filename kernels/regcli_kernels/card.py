"""One GPU, and what a process keeps for it: context, memory pool and loaded kernels."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from regcli_kernels import cache, driver
from regcli_kernels.device import Variant
from regcli_kernels.driver import GpuError, call, get

OLDEST_CAPABILITY = 75
KEPT_BYTES = 512 << 20  # freed memory that the pool keeps for the next job; the rest goes back to the driver

# Values of the driver's enumerations.
_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76
_RELEASE_THRESHOLD, _RESERVED_HIGH = 4, 6
_MAX_DYNAMIC_SHARED = 8

# Triton appends scratch pointers to a kernel's arguments, how many depending on its version. Ours use none of them
# (the compiler checks), and the driver reads only as many arguments as a kernel has, so spare nulls suit every version.
_SPARE_ARGUMENTS = 4
_SLOTS = {"i32": "i4x", "i64": "q", "fp32": "f4x", "fp64": "d"}


class Function:
    """A loaded kernel."""

    def __init__(self, variant: Variant, binary: cache.Binary) -> None:
        module = get(c_void_p, "cuModuleLoadData", binary.cubin)
        self._handle = get(c_void_p, "cuModuleGetFunction", module, binary.symbol.encode())
        if binary.shared_bytes > 48 << 10:
            call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED, binary.shared_bytes)
        self._block = (binary.threads, 1, 1, binary.shared_bytes)
        self._pack = struct.Struct("<" + "".join(_SLOTS.get(kind, "Q") for kind in variant.types)).pack_into
        count = len(variant.types) + _SPARE_ARGUMENTS
        self._slots = (c_uint64 * count)()
        self._pointers = (c_void_p * count)(*(ctypes.addressof(self._slots) + 8 * i for i in range(count)))
        self._lock = threading.Lock()

    def launch(self, programs: int, values: Sequence[object], stream: int | None, _owners: object) -> None:
        """`_owners` lets a bound launch keep alive the memory that `values` point to."""
        with self._lock:
            self._pack(self._slots, 0, *values)
            call("cuLaunchKernel", self._handle, programs, 1, 1, *self._block, stream, self._pointers, None)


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

        self.capability = 10 * attribute(_MAJOR) + attribute(_MINOR)
        self.multiprocessors = attribute(_MULTIPROCESSORS)
        if self.capability < OLDEST_CAPABILITY:
            raise GpuError(f"the {self.name} is too old: it is sm_{self.capability}, and the kernels need sm_75")
        self._functions: dict[Variant, Function] = {}
        self.shelves: dict[int, dict[int, list[int]]] = {}  # idle blocks, by stream and size
        with self:
            # CUmemPoolProps: pinned memory, no sharing, on this device; the rest is reserved.
            self.pool = get(c_void_p, "cuMemPoolCreate", struct.pack("<4i72x", 1, 0, 1, ordinal))
            call("cuMemPoolSetAttribute", self.pool, _RELEASE_THRESHOLD, byref(c_uint64(KEPT_BYTES)))

    def __enter__(self) -> None:
        """Pushed and popped, so that the caller's current device (torch's, say) is left as it was."""
        call("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *_: object) -> None:
        get(c_void_p, "cuCtxPopCurrent_v2")

    def function(self, variant: Variant, before_compiling: Callable[[str], None]) -> Function:
        if (function := self._functions.get(variant)) is None:
            binary = cache.load(variant, self.capability)
            if binary is None:
                from regcli_kernels.compiler import build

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
            call("cuMemPoolGetAttribute", self.pool, _RESERVED_HIGH, byref(peak))
            call("cuMemPoolTrimTo", self.pool, 0)
            call("cuMemPoolSetAttribute", self.pool, _RESERVED_HIGH, byref(c_uint64(0)))
        return peak.value


@functools.cache
def card(ordinal: int) -> Card:
    return Card(ordinal)
