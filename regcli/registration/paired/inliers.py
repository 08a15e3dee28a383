"""Which pairs are inliers of a transform, decided without a threshold.

The method is a contrario (Moisan and Stival 2004). If rows were paired at random, k of n residuals
would fall within r with a probability that the target's own distances tell. The inliers are the k
for which that is least likely. Significance is minus the log of the number of false alarms (NFA).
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

_DISTANCES = 4096  # between target points, from which the chance of a wrong pair is estimated
_MOST_REFITS = 30


@dataclass(frozen=True)
class InlierSet:
    transform: Sim3  # in the sample's frames
    mask: Array
    radius: float  # the largest residual of an inlier
    median: float  # of the inliers' residuals
    significance: float  # -log NFA

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def threshold(self) -> float:
        """Where inliers end: about six sigma of Gaussian noise, and wider for few pairs."""
        small_sample = np.sqrt(self.count / max(self.count - 2, 1))
        return float(max(4 * self.median, 1.5 * self.radius) * small_sample)


class Scorer:
    """Scores transforms on one sample.

    Inliers beyond the first three lie within `widest` times the sample's spread.
    """

    def __init__(self, sample: Sample, model: Model, widest: float = np.inf) -> None:
        self.sample = sample
        self.model = model
        self._widest = widest * sample.spread
        count = len(sample)
        shifts = min(count // 2, -(-_DISTANCES // count))
        distances = lengths(sample.wrong_targets(shifts) - sample.target).ravel()
        distances = np.sort(distances[distances > sample.target_rounding])
        if len(distances) == 0:
            distances = np.array([sample.spread])
        positions = np.geomspace(1 + len(distances) // 500, len(distances), 12)
        ranks = np.unique(positions.round()).astype(int)
        log_radii = np.log(distances[ranks - 1])
        log_chances = np.log(ranks / len(distances))
        # Below the distances that were seen, chance falls as on a surface: with the radius squared.
        self._log_radii = np.r_[log_radii[0] - 60, log_radii]
        self._log_chances = np.r_[log_chances[0] - 120, log_chances]
        self._log_factorials = np.r_[0.0, np.cumsum(np.log(np.arange(1, count + 1)))]

    def on(self, sample: Sample) -> Scorer:
        """The same scorer for some of these rows, or for their mirror image."""
        other = copy.copy(self)
        other.sample = sample
        return other

    def log_chance(self, radius: Array | float) -> Array:
        """How likely a wrong pair is to land within `radius`."""
        return np.asarray(np.interp(np.log(radius), self._log_radii, self._log_chances))

    def significance(self, inliers: Array | int, rows: int, log_chance: Array | float) -> Array:
        """A fit can meet parameters / 3 pairs exactly, so those prove nothing."""
        log_factorial = self._log_factorials
        log_subsets = log_factorial[rows] - log_factorial[inliers] - log_factorial[rows - inliers]
        return -log_subsets - (inliers - self.model.parameters / 3) * log_chance

    def best_cut(self, residuals: Array, scale: Array | float) -> tuple[Array, Array]:
        """For each row of (..., n) residuals: the most significant radius, and its significance."""
        rows = residuals.shape[-1]
        counts = np.arange(3, rows + 1) if rows <= 64 else _counts_to_try(rows)
        radii = np.sort(residuals, axis=-1)[..., counts - 1]
        radii = np.maximum(radii, self.sample.rounding(scale)[..., None])
        significance = self.significance(counts, rows, self.log_chance(radii))
        significance[..., 1:][radii[..., 1:] > self._widest] = -np.inf
        best = significance.argmax(axis=-1)[..., None]
        return np.take_along_axis(radii, best, -1)[..., 0], significance.max(axis=-1)

    def inliers(self, transform: Sim3) -> InlierSet:
        residuals = self.sample.residuals(transform)
        radius, significance = self.best_cut(residuals, transform.scale)
        mask = residuals <= radius
        inside = residuals[mask]
        median = np.partition(inside, len(inside) // 2)[len(inside) // 2]
        return InlierSet(transform, mask, float(radius), float(median), float(significance))

    def refine(self, transform: Sim3) -> InlierSet:
        """Refit to the inliers for as long as that pays."""
        sample = self.sample
        best = self.inliers(transform)
        for attempt in range(_MOST_REFITS):
            weights = sample.weights * best.mask
            fit = procrustes.fit(sample.source, sample.target, weights, self.model)
            if not fit.determined:
                break
            refitted = self.inliers(fit.sim3())
            gain = refitted.significance - best.significance
            if gain > 0 or attempt == 0:  # the start may lie outside the model
                best = refitted
            if gain < 0.005 * abs(best.significance):
                break
        return best


@functools.lru_cache(16)
def _counts_to_try(rows: int) -> Array:
    """Every small count, then steps of a few per cent, which close up again towards all rows."""
    steps = np.cumsum(np.maximum(1.08 ** np.arange(200) / 8, 1).astype(np.int64))
    steps = steps[steps < rows // 2]
    return np.concatenate([steps[2:], [rows // 2], rows - steps[::-1], [rows]])
