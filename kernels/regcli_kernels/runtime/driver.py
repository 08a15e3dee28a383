"""The few calls of the CUDA driver API that the launcher needs.

They go through ctypes and not `cuda.bindings`, whose import alone is a visible share of a command's
run time. This module does not import NumPy, so a command can start the driver while NumPy loads.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_ubyte,
    c_uint,
    c_uint64,
    c_void_p,
)
from typing import Any


class GpuError(RuntimeError):
    """The GPU cannot do the job; the message says why."""


class NoGpuError(GpuError):
    """This machine has no NVIDIA driver, or no card."""


class Enum:
    """The driver's enumerations, named as in cuda.h less its prefix. A test compares the two."""

    ERROR_STUB_LIBRARY = 34
    ERROR_NO_DEVICE = 100
    ERROR_NOT_READY = 600
    DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115
    MEM_ALLOCATION_TYPE_PINNED = 1
    MEM_HANDLE_TYPE_NONE = 0
    MEM_LOCATION_TYPE_DEVICE = 1
    MEMPOOL_ATTR_RELEASE_THRESHOLD = 4
    MEMPOOL_ATTR_RESERVED_MEM_HIGH = 6
    FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    STREAM_NON_BLOCKING = 1
    EVENT_DISABLE_TIMING = 2


_HANDLE = POINTER(c_void_p)
PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuCtxSynchronize": [],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuMemPoolCreate": [_HANDLE, c_void_p],
    "cuMemPoolSetAttribute": [c_void_p, c_int, c_void_p],
    "cuMemPoolGetAttribute": [c_void_p, c_int, c_void_p],
    "cuMemPoolTrimTo": [c_void_p, c_size_t],
    "cuMemAllocFromPoolAsync": [POINTER(c_uint64), c_size_t, c_void_p, c_void_p],
    "cuMemFreeAsync": [c_uint64, c_void_p],
    "cuMemHostAlloc": [_HANDLE, c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuStreamCreate": [_HANDLE, c_uint],
    "cuStreamQuery": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuModuleLoadData": [_HANDLE, c_char_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernelEx": [c_void_p, c_void_p, c_void_p, c_void_p],
    "cuGraphCreate": [_HANDLE, c_uint],
    "cuGraphAddKernelNode_v2": [_HANDLE, c_void_p, _HANDLE, c_size_t, c_void_p],
    "cuGraphInstantiateWithFlags": [_HANDLE, c_void_p, c_uint64],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
}
_context_lock = threading.Lock()


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise NoGpuError("no NVIDIA driver is installed") from None
    for name, arguments in PROTOTYPES.items():
        if not hasattr(library, name):
            raise GpuError(
                f"the NVIDIA driver is too old (it lacks {name}); install version 580 or later"
            )
        getattr(library, name).argtypes = arguments
    status = library.cuInit(0)
    if status in (Enum.ERROR_NO_DEVICE, Enum.ERROR_STUB_LIBRARY):
        raise NoGpuError("the NVIDIA driver sees no GPU")
    if status:
        raise GpuError(f"the NVIDIA driver does not start: {_explain(library, status)}")
    return library


def _explain(library: ctypes.CDLL, status: int) -> str:
    text = c_char_p()
    library.cuGetErrorString(status, byref(text))
    return (text.value or b"error %d" % status).decode()


def call(name: str, *arguments: Any) -> None:
    """Call the driver, and raise `GpuError` unless it succeeds."""
    status = getattr(_library(), name)(*arguments)
    if status:
        raise failure(name, status)


def call_holding_gil(name: str, *arguments: Any) -> None:
    """`call` for a function that never waits. Busy threads would be slow to hand the GIL back."""
    status = _function_holding_gil(name)(*arguments)
    if status:
        raise failure(name, status)


def is_idle(stream: int) -> bool:
    status = _function_holding_gil("cuStreamQuery")(stream)
    if status not in (0, Enum.ERROR_NOT_READY):
        raise failure("cuStreamQuery", status)
    return not status


@functools.cache
def _function_holding_gil(name: str) -> Any:
    return ctypes.PYFUNCTYPE(c_int, *PROTOTYPES[name])((name, _library()))


def failure(name: str, status: int) -> GpuError:
    return GpuError(f"{_explain(_library(), status)} (CUDA, in {name})")


def without_prototype(name: str) -> Any:
    """A function that is quicker to call, as its arguments must be ctypes objects or bytes."""
    return _library()[name]


def get(kind: Any, name: str, *arguments: Any) -> Any:
    """Call a function whose first parameter receives the result, of ctypes type `kind`."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value


def version() -> int:
    """The newest CUDA that the driver supports, as 12040 for 12.4."""
    return get(c_int, "cuDriverGetVersion")


def context(ordinal: int) -> int:
    """The primary context of a GPU: the one that torch and the CUDA runtime use as well."""
    with _context_lock:
        return _retain(ordinal)


@functools.cache
def _retain(ordinal: int) -> int:
    count = get(c_int, "cuDeviceGetCount")
    if ordinal >= count:
        raise NoGpuError(
            f"there is no cuda:{ordinal}; this machine shows {count} GPU(s), counted from 0"
        )
    return get(c_void_p, "cuDevicePrimaryCtxRetain", get(c_int, "cuDeviceGet", ordinal))


def wake(ordinal: int) -> None:
    """Start creating the context in the background. The first real use reports any failure."""

    def work() -> None:
        with contextlib.suppress(GpuError):
            context(ordinal)

    threading.Thread(target=work, name="cuda-start").start()
