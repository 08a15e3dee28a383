"""The k-d tree in Triton kernels. While it grows, only a count of nodes returns to the host."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from regcli.backends.distances import from_device
from regcli.backends.nearest.base import Nearest, PointTree, points_of
from regcli.backends.paired.gpu import ceil_div
from regcli.backends.unpaired.gpu import prefix_sums
from regcli.core.arrays import Array, working_type
from regcli_kernels import layout
from regcli_kernels.runtime.device import Argument, DeviceArray, KernelDevice
from regcli_kernels.runtime.driver import GpuError

_MAX_POINTS = 1 << 30  # a tree has under two nodes to a point, and numbers them in int32
_POINTS_PER_NODE = 4  # for the first attempt's room; a scan has about 16
_ROWS = 128  # points or nodes to a program, while the tree grows
_QUERIES = 32  # to a program of one warp, so that a search waits only for its own longest path
_STACK_ITEMS = 1 << 25  # of all programs together


class TritonTree(PointTree):
    """`points` and `rows` are downloaded on first use, which must be while the device is open."""

    def __init__(self, points: Array, device: KernelDevice) -> None:
        if len(points) > _MAX_POINTS:
            raise GpuError(f"a cloud of over {_MAX_POINTS:,} points is too large for it")
        super().__init__(points)
        self._device = device
        self._points = device.empty(points.shape, np.float64)
        self._rows = device.empty(len(self), np.int32)
        given = device.upload(points, working_type(points.dtype))
        self._per_point("tree.load", given, self._points, self._rows)
        del given  # the tree needs its memory
        room = len(self) // _POINTS_PER_NODE + 3
        while not self._grow(room):
            room *= 4

    @cached_property
    def points(self) -> Array:
        return self._device.download(self._points)

    @cached_property
    def rows(self) -> Array:
        return self._device.download(self._rows)

    def _grow(self, room: int) -> bool:
        """Level by level. False if `room` nodes may be too few, which only reorders the points."""
        device, count = self._device, len(self)
        self._bounds = bounds = device.empty((room, layout.BOUNDS), np.float64)
        self._nodes = nodes = device.empty((room, layout.NODE), np.int32)
        empty_box = np.zeros((1, layout.BOUNDS))
        empty_box[0, layout.BOX_LOW : layout.BOX_LOW + 3] = np.inf
        empty_box[0, layout.BOX_HIGH : layout.BOX_HIGH + 3] = -np.inf
        root = np.zeros((1, layout.NODE), np.int32)
        root[0, layout.NODE_STOP] = count
        device.write([(bounds[:1], empty_box), (nodes[:1], root)]).result()
        made = device.upload(np.ones(1, np.int32))
        owners = device.zeros(count, np.int32)
        below = device.empty(count, np.int32)
        current = [self._points, self._rows, owners]
        spare = [device.empty(each.shape, each.dtype) for each in current]

        first, last = 0, 1  # the level's nodes
        self._levels = 0
        while last + 2 * (last - first) <= room:
            self._levels += 1
            self._per_point("tree.boxes", self._points, owners, bounds)
            level = first, last, layout.LEAF_POINTS, self._points, bounds, nodes, made
            device.launch("tree.split", ceil_div(last - first, _ROWS), *level, BLOCK=_ROWS)
            self._per_point("tree.sides", self._points, owners, bounds, below)
            first, last = last, int(device.download(made)[0])
            if first == last:
                return True
            self._per_point("tree.partition", *current, nodes, prefix_sums(device, below), *spare)
            current, spare = spare, current
            self._points, self._rows, owners = current
        return False

    def _per_point(self, kernel: str, *arguments: Argument) -> None:
        """Its programs are one warp each, which reduces a node's points without a barrier."""
        programs = ceil_div(len(self), _ROWS)
        self._device.launch(kernel, programs, len(self), *arguments, warps=1, BLOCK=_ROWS)

    def _search(self, queries: Array | PointTree, above: float) -> Nearest:
        device, count = self._device, len(queries)
        if isinstance(queries, TritonTree):
            on_device: DeviceArray = queries._points
        else:
            on_device = device.upload(points_of(queries))
        per_program = self._levels * _QUERIES
        most = min(64 * device.multiprocessors, _STACK_ITEMS // per_program)
        programs = max(min(ceil_div(count, _QUERIES), most), 1)
        stacks = [device.empty((programs, per_program), dtype) for dtype in (np.int32, np.float64)]
        distances, places = device.empty(count, np.float64), device.empty(count, np.int32)
        tree = self._points, self._bounds, self._nodes
        search = on_device, count, above, self._levels
        results = places, distances
        device.launch(
            "tree.nearest", programs, *tree, *search, *stacks, *results, warps=1, BLOCK=_QUERIES
        )
        return Nearest(from_device(device, distances), lambda: device.download(places))
