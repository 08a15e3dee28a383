"""From the distances both ways to the figures of a comparison."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks
from regcli.core.crs import Crs
from regcli.core.sim3 import Sim3

R = TypeVar("R")

_BLOCK = 1 << 18  # distances to a task
_SAMPLE = 1 << 16
_BRACKET = 0.01  # as a share of the values, to each side: five standard errors of the sample


class Statistics(NamedTuple):
    """Of the distances in one direction."""

    mean: float
    median: float
    rmse: float
    p95: float
    max: float

    @classmethod
    def of(cls, distances: Array) -> Statistics:
        parts = _by_block(lambda part: (part.sum(), np.square(part).sum(), part.max()), distances)
        sums, squares, largest = np.transpose(parts)
        rmse = float(np.sqrt(squares.sum() / len(distances)))
        median, p95 = (_quantile(distances, share) for share in (0.5, 0.95))
        return cls(float(sums.sum() / len(distances)), median, rmse, p95, float(largest.max()))


def _by_block(work: Callable[[Array], R], values: Array) -> list[R]:
    return in_parallel(lambda rows: work(values[rows]), blocks(len(values), _BLOCK))


def _quantile(values: Array, share: float) -> float:
    """As `numpy.quantile`. A sample brackets it, so that only the values between are ordered."""
    position = share * (len(values) - 1)
    ranks = np.array([math.floor(position), math.ceil(position)])
    sample = np.sort(values[:: len(values) // _SAMPLE + 1])
    edges = np.clip([share - _BRACKET, share + _BRACKET], 0, 1) * (len(sample) - 1)
    low, high = sample[edges.astype(int)]

    def split(part: Array) -> tuple[int, Array]:
        below = part < low
        return int(np.count_nonzero(below)), part[~below & (part <= high)]

    counts, parts = zip(*_by_block(split, values), strict=True)
    between = np.concatenate(parts)
    if sum(counts) <= ranks[0] and ranks[1] < sum(counts) + len(between):
        values, ranks = between, ranks - sum(counts)
    lower, upper = np.partition(values, ranks)[ranks]
    return float(lower + (upper - lower) * (position % 1))


class Score(NamedTuple):
    """Shares from 0 to 1. As in Tanks and Temples, a point counts if nearer than the threshold."""

    threshold: float
    precision: float  # of the cloud's points
    recall: float  # of the reference's
    fscore: float

    @classmethod
    def at(cls, threshold: float, accuracy: Array, completeness: Array) -> Score:
        precision, recall = (
            sum(_by_block(lambda part: int(np.count_nonzero(part < threshold)), distances))
            / len(distances)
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
