"""What an alignment returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.crs import Crs
from regcli.core.errors import Refusal
from regcli.core.sim3 import Sim3


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` residuals lie in [edges[i], edges[i + 1]).

    The first edge is 0, and the others grow geometrically.
    """

    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Residuals:
    """Unweighted statistics of the distances, in target units. Inliers lie within `threshold`."""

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
    """A solver's run. `moves[i]` is the RMS motion of the source in step i, in target units."""

    name: str
    moves: list[float]

    @classmethod
    def along(cls, name: str, path: Sequence[Sim3], points: Array, unit: float = 1.0) -> Descended:
        """`path` holds the start, then the transform after each step.

        `unit` is the length unit of the moved `points`.
        """
        moves = []
        for before, after in pairwise(transform.apply(points) for transform in path):
            mean_square = np.square(after - before).sum() / max(len(points), 1)
            moves.append(unit * float(np.sqrt(mean_square)))
        return cls(name, moves)


def percent(chance: float) -> str:
    """A chance in words. It is rounded down, so it never reads as certain, or as meeting a bar that
    it misses."""
    if chance > 0.999:
        return "over 99.9%"
    if chance < 0.001:
        return "under 0.1%"
    return f"{math.floor(1000 * chance + 1e-9) / 10:g}%"


@dataclass(frozen=True, eq=False)
class Alternative:
    """A distinct pose that was considered, and the chance that it is the right one."""

    transform: Sim3
    confidence: float

    @property
    def matrix(self) -> Array:
        return self.transform.matrix


@dataclass(frozen=True)
class ControlPoint:
    """A named point. `offset` is the moved source less the target, and `residual` its length."""

    name: str
    status: str  # inlier, suspect, outlier, check, unused, source_only or target_only
    residual: float | None = None
    offset: tuple[float, ...] | None = None

    @property
    def doubted(self) -> bool:
        return self.status in ("suspect", "outlier")


@dataclass(eq=False)
class Result:
    """`transform` maps the source onto the target. In a refusal it is None, unless forced."""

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
    # Without pairs: the share of source points that have a target point nearby, and the 6x6
    # information matrix, rotation first.
    fitness: float | None = None
    information: Array | None = field(default=None, repr=False)
    # On request: a residual per source row, NaN where the row was left out.
    point_residuals: Array | None = field(default=None, repr=False)
    convergence: list[Descended] = field(default_factory=list, repr=False)  # only for pictures
    refusal: Refusal | None = field(default=None, repr=False)  # `reason`, in its parts
    confidence: float | None = None  # the chance, 0 to 1, that the best pose found is right
    alternatives: list[Alternative] = field(default_factory=list, repr=False)  # likeliest first
    # Only for pictures: the points that stood in for a coarse mesh or a cropped cloud, by role,
    # and the source's residuals there.
    mesh_samples: dict[str, Array] = field(default_factory=dict, repr=False)
    sample_residuals: Array | None = field(default=None, repr=False)
    control_points: list[ControlPoint] = field(default_factory=list, repr=False)
    source_crs: Crs | None = field(default=None, repr=False)
    target_crs: Crs | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.refusal and self.reason is None:
            self.reason = str(self.refusal)

    def refused(self, refusal: Refusal) -> Result:
        """A copy that is refused for this reason.

        A later check that overrules a trusted result also voids its confidence.
        """
        overruled = self.ok and self.confidence is not None and refusal.code != "low_confidence"
        confidence = 0.0 if overruled else self.confidence
        return replace(self, reason=str(refusal), refusal=refusal, confidence=confidence)

    @property
    def ok(self) -> bool:
        return self.reason is None

    @property
    def code(self) -> str | None:
        """A stable word for the kind of refusal."""
        return self.refusal.code if self.refusal else None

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
