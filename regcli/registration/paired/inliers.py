"""Which pairs support a transform, decided without a threshold.

The method is a contrario (Moisan and Stival 2004). If rows were paired at random, k of n residuals would fall
within r with a probability that the target's own distances tell. The inliers are the k for which that is least likely.
"""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array, lengths
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli.registration.paired.sample import Sample

_DISTANCES = 4096


@dataclass(frozen=True)
class InlierSet:
    transform: Sim3  # in the sample's frames
    inliers: Array  # a mask
    radius: float  # the largest residual of an inlier
    median: float  # of the inliers' residuals
    surprise: float  # minus the log of how often chance would do as well

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.inliers))

    @property
    def threshold(self) -> float:
        """Where inliers end: about six sigma for Gaussian noise, and wider where few pairs have measured it."""
        return float(
            max(4 * self.median, 1.5 * self.radius) * np.sqrt(self.count / max(self.count - 2, 1))
        )


class Scorer:
    """Scores transforms on one sample. Inliers beyond the first three lie within `widest` times its spread."""

    def __init__(self, sample: Sample, model: Model, widest: float = np.inf) -> None:
        self.sample, self.model, self._widest = sample, model, widest * sample.spread
        count = len(sample)
        shifts = np.arange(1, min(count // 2, -(-_DISTANCES // count)) + 1)
        distances = lengths(
            sample.target[(np.arange(count) + shifts[:, None]) % count] - sample.target
        ).ravel()
        distances = np.sort(distances[distances > sample.target_rounding])
        if len(distances) == 0:
            distances = np.array([sample.spread])
        # Below the distances that were seen, chance falls as it does on a surface: with the square of the radius.
        ranks = np.unique(
            np.geomspace(1 + len(distances) // 500, len(distances), 12).round()
        ).astype(int)
        log_radii, log_chances = np.log(distances[ranks - 1]), np.log(ranks / len(distances))
        self._log_radii, self._log_chances = (
            np.r_[log_radii[0] - 60, log_radii],
            np.r_[log_chances[0] - 120, log_chances],
        )
        self._log_factorials = np.r_[0.0, np.cumsum(np.log(np.arange(1, count + 1)))]

    def on(self, sample: Sample) -> Scorer:
        """The same judge for some of these rows, or for their mirror image."""
        other = copy.copy(self)
        other.sample = sample
        return other

    def log_chance(self, radius: Array | float) -> Array:
        """How likely a wrong pair is to land within `radius`."""
        return np.asarray(np.interp(np.log(radius), self._log_radii, self._log_chances))

    def surprise(self, inliers: Array | int, rows: int, log_chance: Array | float) -> Array:
        """A fit can meet parameters / 3 pairs exactly, so those prove nothing."""
        f = self._log_factorials
        return (
            -(f[rows] - f[inliers] - f[rows - inliers])
            - (inliers - self.model.parameters / 3) * log_chance
        )

    def best_cut(self, residuals: Array, scale: Array | float) -> tuple[Array, Array]:
        """For each row of (..., n) residuals: the most surprising radius, and its surprise."""
        rows = residuals.shape[-1]
        counts = np.arange(3, rows + 1) if rows <= 64 else _some_counts(rows)
        radii = np.maximum(
            np.sort(residuals, axis=-1)[..., counts - 1], self.sample.rounding(scale)[..., None]
        )
        surprises = self.surprise(counts, rows, self.log_chance(radii))
        surprises[..., 1:][radii[..., 1:] > self._widest] = -np.inf
        return np.take_along_axis(radii, surprises.argmax(axis=-1)[..., None], -1)[
            ..., 0
        ], surprises.max(axis=-1)

    def support(self, transform: Sim3) -> InlierSet:
        residuals = self.sample.residuals(transform)
        radius, surprise = self.best_cut(residuals, transform.scale)
        inliers = residuals <= radius
        inside = residuals[inliers]
        median = np.partition(inside, len(inside) // 2)[len(inside) // 2]
        return InlierSet(transform, inliers, float(radius), float(median), float(surprise))

    def refine(self, transform: Sim3) -> InlierSet:
        """Refit to the inliers for as long as that pays."""
        best, sample = self.support(transform), self.sample
        for attempt in range(30):
            fit = procrustes.fit(
                sample.source, sample.target, sample.weights * best.inliers, self.model
            )
            if not fit.determined:
                break
            refitted = self.support(fit.sim3())
            gain = refitted.surprise - best.surprise
            if gain > 0 or attempt == 0:  # the start may lie outside the model
                best = refitted
            if gain < 0.005 * abs(best.surprise):
                break
        return best


@functools.lru_cache(16)
def _some_counts(rows: int) -> Array:
    """Inlier counts worth trying: every small one, then steps of a few per cent that close up again towards all."""
    steps = np.cumsum(np.maximum(1.08 ** np.arange(200) / 8, 1).astype(np.int64))
    steps = steps[steps < rows // 2]
    return np.concatenate([steps[2:], [rows // 2], rows - steps[::-1], [rows]])
