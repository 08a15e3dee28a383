"""A kernel loaded on a GPU, and its launches."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import c_void_p

from regcli_kernels.runtime import driver
from regcli_kernels.runtime.cache import Binary
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.driver import Enum, call, get

# Triton appends scratch pointers to a kernel's arguments, how many depending on its version. Ours use none of them
# (the compiler checks), and the driver reads only as many arguments as a kernel has, so spare nulls suit every version.
_SPARE_ARGUMENTS = 4
_SLOTS = {"i32": "i4x", "i64": "q", "fp32": "f4x", "fp64": "d"}
_SHAPE = "7I4x"  # grid, block and shared bytes
_CONFIG = struct.Struct(f"<{_SHAPE}Q16x")  # CUlaunchConfig: the shape, a stream and no attributes
_NODE = struct.Struct(
    f"<Q{_SHAPE}Q24x"
)  # CUDA_KERNEL_NODE_PARAMS_v2: a function, the shape and its arguments


class Function:
    """A launch is described by one string of bytes: the driver's configuration, then eight bytes for each argument."""

    def __init__(self, variant: Variant, binary: Binary) -> None:
        module = get(c_void_p, "cuModuleLoadData", binary.cubin)
        self._handle = c_void_p(
            get(c_void_p, "cuModuleGetFunction", module, binary.symbol.encode())
        )
        if binary.shared_bytes > 48 << 10:
            call(
                "cuFuncSetAttribute",
                self._handle,
                Enum.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                binary.shared_bytes,
            )
        self._threads, self._shared_bytes = binary.threads, binary.shared_bytes
        layout = struct.Struct(
            _CONFIG.format + "".join(_SLOTS.get(kind, "Q") for kind in variant.types)
        )
        memory = ctypes.create_string_buffer(layout.size + 8 * _SPARE_ARGUMENTS)
        slots = range(_CONFIG.size, len(memory), 8)
        self._pack, self._current = layout.pack, memoryview(memory).cast("B")[: layout.size]
        self._arguments = (c_void_p * len(slots))(
            *(ctypes.addressof(memory) + offset for offset in slots)
        )
        self._launch, self._lock = driver.unconverted("cuLaunchKernelEx"), threading.Lock()

    def describe(self, programs: int, stream: int, values: Sequence[object]) -> bytes:
        return self._pack(programs, 1, 1, self._threads, 1, 1, self._shared_bytes, stream, *values)

    def launch(self, description: bytes) -> None:
        with self._lock:
            self._current[:] = description
            if status := self._launch(description, self._handle, self._arguments, None):
                raise driver.failure("cuLaunchKernelEx", status)

    def add_to(self, graph: int, after: int | None, description: bytes) -> int:
        """A new node of a CUDA graph, which runs after the node `after`."""
        shape = _CONFIG.unpack_from(description)[:-1]
        node = _NODE.pack(self._handle.value, *shape, ctypes.addressof(self._arguments))
        earlier = (c_void_p(after), 1) if after else (None, 0)
        with self._lock:
            self._current[:] = description
            return get(c_void_p, "cuGraphAddKernelNode_v2", graph, *earlier, node)


class Launch:
    """A kernel with its arguments. `owners` keeps alive the memory that they point to."""

    __slots__ = ("description", "function", "owners")

    def __init__(self, function: Function, description: bytes, owners: object) -> None:
        self.function, self.description, self.owners = function, description, owners

    def __call__(self) -> None:
        self.function.launch(self.description)
