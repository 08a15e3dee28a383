"""The few calls of the CUDA driver API that the launcher needs.

They go through ctypes and not `cuda.bindings`, whose import alone is a visible share of a command's run time
(docs/architecture.md has the figure). This module does not import NumPy, so a command can start the driver first.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any


class GpuError(RuntimeError):
    """The GPU cannot do the job; the message says why."""


class NoGpuError(GpuError):
    """This machine has no NVIDIA driver, or no card."""


_NO_DEVICE, _STUB_LIBRARY = 100, 34
_HANDLE = POINTER(c_void_p)
_PROTOTYPES: dict[str, list[Any]] = {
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
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuStreamCreate": [_HANDLE, c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuModuleLoadData": [_HANDLE, c_char_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}
_starting = threading.Lock()


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise NoGpuError("no NVIDIA driver is installed") from None
    for name, arguments in _PROTOTYPES.items():
        if not hasattr(library, name):
            raise GpuError(f"the NVIDIA driver is too old (it lacks {name}); update it")
        getattr(library, name).argtypes = arguments
    status = library.cuInit(0)
    if status in (_NO_DEVICE, _STUB_LIBRARY):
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
    library = _library()
    if status := getattr(library, name)(*arguments):
        raise GpuError(f"{_explain(library, status)} (CUDA, in {name})")


def get(kind: Any, name: str, *arguments: Any) -> Any:
    """Call a function whose first parameter receives the result, of ctypes type `kind`."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value


def context(ordinal: int) -> int:
    """The primary context of a GPU: the one that torch and the CUDA runtime use as well."""
    with _starting:
        return _retain(ordinal)


@functools.cache
def _retain(ordinal: int) -> int:
    count = get(c_int, "cuDeviceGetCount")
    if ordinal >= count:
        raise NoGpuError(f"there is no cuda:{ordinal}; this machine shows {count} GPU(s), counted from 0")
    return get(c_void_p, "cuDevicePrimaryCtxRetain", get(c_int, "cuDeviceGet", ordinal))


def wake(ordinal: int) -> None:
    """Start creating the context in the background. A failure is left for the first real use to report."""

    def work() -> None:
        with contextlib.suppress(GpuError):
            context(ordinal)

    threading.Thread(target=work, name="cuda-start").start()
