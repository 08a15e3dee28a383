"""From the distances both ways to the figures of a comparison."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.distances import Distances
from regcli.core.arrays import Array
from regcli.core.crs import Crs
from regcli.core.sim3 import Sim3
from regcli.registration.residuals import median_and_p95


class Statistics(NamedTuple):
    """Of the distances in one direction."""

    mean: float
    median: float
    rmse: float
    p95: float
    max: float

    @classmethod
    def of(cls, distances: Distances) -> Statistics:
        totals = distances.totals
        median, p95 = median_and_p95(distances)
        return cls(totals.mean, median, totals.rms, p95, totals.largest)


class Score(NamedTuple):
    """Shares from 0 to 1. As in Tanks and Temples, a point counts if nearer than the threshold."""

    threshold: float
    precision: float  # of the cloud's points
    recall: float  # of the reference's
    fscore: float

    @classmethod
    def at(cls, threshold: float, accuracy: Distances, completeness: Distances) -> Score:
        precision, recall = (
            int(distances.count_below(np.array([threshold], float))[0]) / distances.totals.known
            for distances in (accuracy, completeness)
        )
        return cls(threshold, precision, recall, float(fscore(precision, recall)))


def fscore(precision: Any, recall: Any) -> Any:
    """The harmonic mean, and 0 where both are."""
    return 2 * precision * recall / np.maximum(precision + recall, np.finfo(float).tiny)


class Measured(NamedTuple):
    """What was measured of one input."""

    name: str
    points: int  # of a mesh, those sampled on its surface
    triangles: int  # 0 unless it is a mesh
    dropped: dict[str, int]  # rows left out, by cause
    crs: Crs | None


@dataclass(frozen=True, eq=False)
class CompareResult:
    """Lengths are in the reference's units. docs/compare.md describes each figure."""

    accuracy: Statistics  # from the cloud to the reference
    completeness: Statistics  # from the reference to the cloud
    thresholds: list[Score]
    spacing: float | None  # what the threshold was chosen from; None if thresholds were given
    cloud: Measured
    reference: Measured
    transform: Sim3 | None
    device: str
    warnings: list[str]
    timings: dict[str, float]
    # With `distances`, one for each of the cloud's rows, and NaN for a row that was left out.
    point_distances: Array | None = None
    signed_distances: Array | None = None  # None without normals or triangles

    @property
    def chamfer(self) -> float:
        return (self.accuracy.mean + self.completeness.mean) / 2

    @property
    def hausdorff(self) -> float:
        return max(self.accuracy.max, self.completeness.max)
