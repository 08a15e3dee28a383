"""The k-d tree in Numba's loops, on the CPU's threads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.backends.distances import HostDistances
from regcli.backends.nearest.base import Nearest, PointTree, points_of
from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks
from regcli_kernels.cpu import tree
from regcli_kernels.layout import BOUNDS, NODE, NODE_CHILD, NODE_START, NODE_STOP

_BRANCH = 1 << 15  # points; one thread finishes a node of up to this many, within its cache
_QUERIES = 1 << 13  # to a task


class _Branch(NamedTuple):
    """Nodes that are numbered from their root. Those after the first `finished` have no bounds."""

    bounds: Array
    nodes: Array
    finished: int


class NumbaTree(PointTree):
    def __init__(self, points: Array) -> None:
        super().__init__(points)
        self._points = np.array(points, np.float64, order="C")
        self._rows = np.arange(len(points))
        self._bounds, self._nodes = self._build()

    @property
    def points(self) -> Array:
        return self._points

    @property
    def rows(self) -> Array:
        return self._rows

    def _search(self, queries: Array | PointTree, above: float) -> Nearest:
        points = points_of(queries)
        distances, places = np.empty(len(points)), np.empty(len(points), np.int64)
        arrays = self.points, self._bounds, self._nodes

        def search(rows: slice) -> None:
            scratch = np.empty(tree.MAX_DEPTH, np.int64), np.empty(tree.MAX_DEPTH)
            tree.nearest(arrays, points[rows], above, *scratch, places[rows], distances[rows])

        in_parallel(search, blocks(len(points), _QUERIES))
        return Nearest(HostDistances(distances), lambda: places)

    def _build(self) -> tuple[Array, Array]:
        """Level by level, since the nodes of a level can grow side by side."""
        waiting = {0: (0, len(self.points))}  # by node, where its points start and stop
        count = 1
        placed = []
        while waiting:
            grown = zip(waiting, in_parallel(self._grow, waiting.values()), strict=True)
            waiting = {}
            for root, branch in grown:
                numbers = np.r_[root, count : count + len(branch.nodes) - 1]
                count += len(branch.nodes) - 1
                children = branch.nodes[:, NODE_CHILD]
                children[children > 0] = numbers[children[children > 0]]
                placed.append((numbers, branch))
                for node in range(branch.finished, len(numbers)):
                    row = branch.nodes[node]
                    waiting[numbers[node]] = row[NODE_START], row[NODE_STOP]

        bounds = np.empty((count, BOUNDS))
        nodes = np.empty((count, NODE), np.int64)
        for numbers, branch in placed:
            bounds[numbers], nodes[numbers] = branch.bounds, branch.nodes
        return bounds, nodes

    def _grow(self, span: tuple[int, int]) -> _Branch:
        """A small node's whole branch, and of a large one only the first split."""
        size = span[1] - span[0]
        room = 3 if size > _BRANCH else size // 4 + 3
        bounds = np.empty((room, BOUNDS))
        nodes = np.zeros((room, NODE), np.int64)
        nodes[0, NODE_START], nodes[0, NODE_STOP] = span
        used = np.empty(2, np.int64)
        tree.grow(self.points, self.rows, bounds, nodes, used)
        finished, made = used.tolist()
        return _Branch(bounds[:made].copy(), nodes[:made].copy(), finished)
