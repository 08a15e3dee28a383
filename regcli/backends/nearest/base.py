"""What `compare` asks of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from regcli.backends.distances import Distances
from regcli.core.arrays import Array

_SPACING_QUERIES = 10_000


class Nearest(NamedTuple):
    distances: Distances
    places: Callable[[], Array]  # in the tree's `points`, of each query's nearest


class PointTree(ABC):
    """A k-d tree on its own copy of some finite points, of which there is at least one."""

    def __init__(self, points: Array) -> None:
        self._count = count = len(points)
        # Taken by row, so that every device has the same sample.
        rows = np.random.default_rng(0).choice(count, min(count, _SPACING_QUERIES), replace=False)
        self._sample = points[rows].astype(np.float64)

    def __len__(self) -> int:
        return self._count

    @property
    @abstractmethod
    def points(self) -> Array:
        """In float64, and in an order that keeps neighbours together."""

    @property
    @abstractmethod
    def rows(self) -> Array:
        """The row that each of `points` had."""

    def nearest(self, queries: Array | PointTree) -> Nearest:
        """Each query's nearest point. A tree stands for its `points`, the quickest queries."""
        return self._search(queries, -1.0)

    def spacing(self) -> float:
        """The median distance to the nearest point elsewhere, on a sample. Inf if there is none."""
        return float(np.median(self._search(self._sample, 0.0).distances.host))

    @abstractmethod
    def _search(self, queries: Array | PointTree, above: float) -> Nearest:
        """As `nearest`, among the points whose squared distance is over `above`."""


def points_of(queries: Array | PointTree) -> Array:
    """Contiguous, and in float64."""
    if isinstance(queries, PointTree):
        return queries.points
    return np.ascontiguousarray(queries, np.float64)
