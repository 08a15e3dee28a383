"""Kernels loaded on a GPU, their launches, and CUDA graphs of the sequences that recur."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import c_void_p

from regcli_kernels.runtime import driver
from regcli_kernels.runtime.cache import Binary
from regcli_kernels.runtime.device import Variant, packing_of
from regcli_kernels.runtime.driver import Enum, call, get

# Triton appends scratch pointers to a kernel's arguments: one in 3.4, and two from 3.5 on. Our
# kernels use none, and the driver reads only as many arguments as a kernel has, so spare null
# pointers suit every version. `gpu_compiler` refuses a kernel that would need more.
SPARE_ARGUMENTS = 4
_SLOT_BYTES = 8
_SHAPE = "7I4x"  # the grid (x, y, z), the block (x, y, z) and the bytes of shared memory
# CUlaunchConfig: the shape, a stream and no attributes.
_CONFIG = struct.Struct(f"<{_SHAPE}Q16x")
# CUDA_KERNEL_NODE_PARAMS_v2: a function, the shape and the address of the arguments.
_NODE = struct.Struct(f"<Q{_SHAPE}Q24x")
_DEFAULT_SHARED_BYTES = 48 << 10  # a kernel has to ask for more

_MAX_SEQUENCES = 64
_MIN_GRAPH_LAUNCHES = 4


class Function:
    """A loaded kernel.

    A launch of it is described by one string of bytes: a CUlaunchConfig, then a slot for each
    argument. The driver wants a pointer to each argument, so a launch copies its description into
    one buffer, whose slots' addresses are worked out once.
    """

    def __init__(self, variant: Variant, binary: Binary) -> None:
        module = get(c_void_p, "cuModuleLoadData", binary.cubin)
        handle = get(c_void_p, "cuModuleGetFunction", module, binary.symbol.encode())
        self._handle = c_void_p(handle)
        if binary.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = Enum.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self._handle, limit, binary.shared_bytes)
        self._threads = binary.threads
        self._shared_bytes = binary.shared_bytes

        layout = struct.Struct(_CONFIG.format + packing_of(variant).format.removeprefix("<"))
        buffer = ctypes.create_string_buffer(layout.size + _SLOT_BYTES * SPARE_ARGUMENTS)
        offsets = range(_CONFIG.size, len(buffer), _SLOT_BYTES)
        addresses = [ctypes.addressof(buffer) + offset for offset in offsets]
        self._pack = layout.pack
        self._buffer = memoryview(buffer).cast("B")[: layout.size]
        self._arguments = (c_void_p * len(addresses))(*addresses)
        self._launch = driver.without_prototype("cuLaunchKernelEx")
        self._lock = threading.Lock()

    def describe(self, programs: int, stream: int, values: Sequence[object]) -> bytes:
        return self._pack(programs, 1, 1, self._threads, 1, 1, self._shared_bytes, stream, *values)

    def launch_packed(self, stream: int, programs: int, slots: bytes) -> None:
        shape = programs, 1, 1, self._threads, 1, 1, self._shared_bytes
        self.launch(_CONFIG.pack(*shape, stream) + slots)

    def launch(self, description: bytes) -> None:
        with self._lock:
            self._buffer[:] = description
            status = self._launch(description, self._handle, self._arguments, None)
        if status:
            raise driver.failure("cuLaunchKernelEx", status)

    def add_to(self, graph: int, after: int | None, description: bytes) -> int:
        """A new node of a CUDA graph, which runs after the node `after`."""
        *shape, _stream = _CONFIG.unpack_from(description)
        node = _NODE.pack(self._handle.value, *shape, ctypes.addressof(self._arguments))
        dependencies = (c_void_p(after), 1) if after else (None, 0)
        with self._lock:
            self._buffer[:] = description
            return get(c_void_p, "cuGraphAddKernelNode_v2", graph, *dependencies, node)


class Launch:
    """A kernel with its arguments. `owners` keeps alive the memory that they point to."""

    __slots__ = ("description", "function", "owners")

    def __init__(self, function: Function, description: bytes, owners: object) -> None:
        self.function = function
        self.description = description
        self.owners = owners

    def __call__(self) -> None:
        self.function.launch(self.description)


class Graphs:
    """Runs a sequence that recurs as a CUDA graph: one call to the driver, and shorter gaps.

    Making a graph takes longer than its launches do, so a sequence becomes one only when it comes
    a second time. A graph is looked up by all of its arguments, addresses included. So it need not
    keep any memory alive: it runs only when the same addresses are in use again.
    """

    def __init__(self) -> None:
        # The least recently used comes first. A sequence that has come only once maps to None.
        self._graphs: dict[tuple[object, ...], int | None] = {}
        self._lock = threading.Lock()

    def run(self, launches: Sequence[Launch], stream: int) -> None:
        if len(launches) >= _MIN_GRAPH_LAUNCHES and self._run_as_graph(launches, stream):
            return
        for launch in launches:
            launch()

    def _run_as_graph(self, launches: Sequence[Launch], stream: int) -> bool:
        """False, with nothing launched, if the sequence is new."""
        functions = [launch.function for launch in launches]
        descriptions = [launch.description for launch in launches]
        key = (*functions, *descriptions)
        with self._lock:
            if key not in self._graphs:
                self._remember(key)
                return False
            graph = self._graphs.pop(key) or _instantiate(launches)
            self._graphs[key] = graph
            call("cuGraphLaunch", graph, stream)
            return True

    def _remember(self, key: tuple[object, ...]) -> None:
        self._graphs[key] = None
        if len(self._graphs) > _MAX_SEQUENCES:
            oldest = self._graphs.pop(next(iter(self._graphs)))
            if oldest:
                call("cuGraphExecDestroy", oldest)  # if it is still running, it is freed at its end


def _instantiate(launches: Sequence[Launch]) -> int:
    graph = get(c_void_p, "cuGraphCreate", 0)
    node = None
    try:
        for launch in launches:
            node = launch.function.add_to(graph, node, launch.description)
        return get(c_void_p, "cuGraphInstantiateWithFlags", graph, 0)
    finally:
        call("cuGraphDestroy", graph)
