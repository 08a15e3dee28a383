"""Exact nearest points at any distance, in float64, on the CPU's threads.

`PointTree` is all that `compare` asks of a device.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks
from regcli_kernels.cpu import tree
from regcli_kernels.cpu.tree import CHILD, START, STOP

_BRANCH = 1 << 15  # points; one thread finishes a node of up to this many, within its cache
_QUERIES = 1 << 13  # to a task
_SPACING_QUERIES = 10_000


class _Branch(NamedTuple):
    """Nodes that are numbered from their root. Those after the first `finished` have no bounds."""

    bounds: Array
    nodes: Array
    finished: int


class PointTree:
    """Takes over `points`, which are finite, float64 and contiguous, and reorders them.

    Neighbours end up near each other, and `rows` has each point's earlier row.
    """

    def __init__(self, points: Array) -> None:
        self.points = points
        self.rows = np.arange(len(points))
        self._bounds, self._nodes = self._build()

    def nearest(self, queries: Array) -> tuple[Array, Array]:
        """Each query's distance, and the place in `points` of its nearest point.

        It is fastest for the `points` of another tree.
        """
        return self._search(queries, -1.0)

    def spacing(self) -> float:
        """The median distance to the nearest point elsewhere, on a sample. Inf if there is none."""
        count = min(len(self.points), _SPACING_QUERIES)
        places = np.sort(np.random.default_rng(0).choice(len(self.points), count, replace=False))
        return float(np.median(self._search(self.points[places], 0.0)[0]))

    def _search(self, queries: Array, above: float) -> tuple[Array, Array]:
        distances, places = np.empty(len(queries)), np.empty(len(queries), np.int64)
        arrays = self.points, self._bounds, self._nodes

        def search(rows: slice) -> None:
            scratch = np.empty(tree.MAX_DEPTH, np.int64), np.empty(tree.MAX_DEPTH)
            tree.nearest(arrays, queries[rows], above, *scratch, places[rows], distances[rows])

        in_parallel(search, blocks(len(queries), _QUERIES))
        return distances, places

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
                children = branch.nodes[:, CHILD]
                children[children > 0] = numbers[children[children > 0]]
                placed.append((numbers, branch))
                for node in range(branch.finished, len(numbers)):
                    waiting[numbers[node]] = branch.nodes[node, START], branch.nodes[node, STOP]

        bounds = np.empty((count, tree.BOUNDS_COLUMNS))
        nodes = np.empty((count, tree.NODE_COLUMNS), np.int64)
        for numbers, branch in placed:
            bounds[numbers], nodes[numbers] = branch.bounds, branch.nodes
        return bounds, nodes

    def _grow(self, span: tuple[int, int]) -> _Branch:
        """A small node's whole branch, and of a large one only the first split."""
        size = span[1] - span[0]
        room = 3 if size > _BRANCH else size // 4 + 3
        bounds = np.empty((room, tree.BOUNDS_COLUMNS))
        nodes = np.zeros((room, tree.NODE_COLUMNS), np.int64)
        nodes[0, START], nodes[0, STOP] = span
        used = np.empty(2, np.int64)
        tree.grow(self.points, self.rows, bounds, nodes, used)
        finished, made = used.tolist()
        return _Branch(bounds[:made].copy(), nodes[:made].copy(), finished)
