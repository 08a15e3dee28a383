"""What an alignment returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` residuals lie in [edges[i], edges[i + 1]). The first edge is 0; the others grow geometrically."""

    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Residuals:
    """Unweighted statistics of the distances left, in target units. An inlier lies within `threshold`."""

    rmse: float
    mean: float
    median: float
    p95: float
    max: float
    threshold: float
    inlier_fraction: float
    inlier_rmse: float
    histogram: Histogram


@dataclass(frozen=True)
class Descended:
    """One run of a solver. `moves[i]` is how far its step i moved the source: an RMS, in target units."""

    name: str
    moves: list[float]

    @classmethod
    def along(cls, name: str, path: Sequence[Sim3], points: Array, unit: float = 1.0) -> Descended:
        """`path` holds the start, then the transform after each step. `unit` is that of the moved `points`."""
        shifts = (
            after - before
            for before, after in pairwise(transform.apply(points) for transform in path)
        )
        return cls(
            name,
            [
                unit * float(np.sqrt(np.square(shift).sum() / max(len(points), 1)))
                for shift in shifts
            ],
        )


@dataclass(eq=False)
class Result:
    """`transform` maps the source onto the target. It is None in a refusal, unless the refusal was forced."""

    transform: Sim3 | None = None
    reason: str | None = None  # why the result cannot be trusted
    warnings: list[str] = field(default_factory=list)
    pairing: str = "rows"
    model: str = "sim3"
    backend: str = "numpy"
    device: str = "cpu"
    iterations: int = 0
    converged: bool = False
    pairs: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    residuals: Residuals | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)
    fitness: float | None = (
        None  # without pairs: the share of source points that have a target point nearby
    )
    information: Array | None = field(
        default=None, repr=False
    )  # without pairs: 6x6, rotation first
    point_residuals: Array | None = field(
        default=None, repr=False
    )  # per source row, on request; NaN if left out
    convergence: list[Descended] = field(
        default_factory=list, repr=False
    )  # only when a picture is asked for

    @property
    def ok(self) -> bool:
        return self.reason is None

    @property
    def status(self) -> str:
        return "ok" if self.ok else "failed"

    @property
    def matrix(self) -> Array:
        return self._found.matrix

    @property
    def scale(self) -> float:
        return self._found.scale

    @property
    def rotation(self) -> Array:
        return self._found.rotation

    @property
    def translation(self) -> Array:
        return self._found.translation

    @property
    def _found(self) -> Sim3:
        if self.transform is None:
            raise ValueError(f"there is no transform: {self.reason}")
        return self.transform
