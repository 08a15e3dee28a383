"""Paired rows in float64 NumPy: the reference for the other backends, and the quickest to start."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from regcli.backends.paired.base import PairBackend, State, Tally, add_tallies, classify
from regcli.core import procrustes
from regcli.core.arrays import Array, blocks, lengths
from regcli.core.losses import Loss
from regcli.core.procrustes import Model
from regcli_kernels import layout


class NumpyPairs(PairBackend):
    name = "numpy"

    def begin(self, start: State | None) -> None:
        if start is None:
            self._state = State(np.zeros(layout.STATE))
            self._find_centres()
        else:
            self._state = State(start.values.copy())

    def _find_centres(self) -> None:
        """Try sets of evenly spaced rows until one has a usable row; usually the first does."""
        stride = math.ceil(len(self.pairs) / 1024)
        for first in range(stride):
            source, target, weights = self.take(slice(first, None, stride))
            used = classify(source, target, weights, self.holes) == layout.USED
            if used.any():
                self._state.source_centre[:] = source[used].mean(axis=0)
                self._state.target_centre[:] = target[used].mean(axis=0)
                return

    def step(self, loss: Loss, delta: float, model: Model, tolerance: float) -> None:
        state = self._state
        if state.status != layout.RUNNING:
            return
        sums = self._moments(loss, delta)
        if state.steps == 0:
            state.values[layout.FIRST_WEIGHT] = sums[layout.WEIGHT]
        fit = procrustes.solve(sums, model)
        if not fit.determined:
            state.values[layout.STATUS] = layout.STALLED
            return

        # The moments were taken about the old centres, so the fit's centres are relative to them.
        linear = fit.scale * fit.rotation
        source_variance, target_variance = procrustes.variances(sums)
        shift = fit.target_centre - state.linear @ fit.source_centre
        squared_motion = ((linear - state.linear) ** 2).sum() * source_variance + shift @ shift
        state.linear[:] = linear
        state.source_centre[:] += fit.source_centre
        state.target_centre[:] += fit.target_centre
        state.values[layout.SCALE] = fit.scale
        state.values[layout.STEPS] += 1
        if squared_motion < tolerance**2 * target_variance:
            state.values[layout.STATUS] = layout.CONVERGED

    def state(self) -> State:
        return State(self._state.values.copy())

    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        counts = np.zeros((max(len(buckets), 1), layout.BUCKETS), np.int64)
        partials = [
            tally(self._residuals(rows), threshold, buckets, counts)
            for rows in blocks(len(self.pairs))
        ]
        return Tally(add_tallies(np.array(partials)), counts)

    def residuals(self) -> Array:
        out = np.empty(len(self.pairs), np.float32)
        for rows in blocks(len(out)):
            out[rows] = self._residuals(rows)
        return out

    def _centred(self, rows: slice) -> tuple[Array, Array, Array, Array]:
        """Source and target about their centres, weights, and causes. Unused rows are zeros."""
        source, target, weights = self.take(rows)
        cause = classify(source, target, weights, self.holes)
        source -= self._state.source_centre
        target -= self._state.target_centre
        unused = np.flatnonzero(cause)
        source[unused] = target[unused] = weights[unused] = 0
        return source, target, weights, cause

    def _moments(self, loss: Loss, delta: float) -> Array:
        sums = np.zeros(layout.MOMENTS)
        for rows in blocks(len(self.pairs), 1 << 14):
            source, target, weights, _ = self._centred(rows)
            residuals = lengths(target - source @ self._state.linear.T)
            weights *= loss.weight((residuals / delta) ** 2)
            sums += procrustes.moments(source, target, weights)
        return sums

    def _residuals(self, rows: slice) -> Array:
        source, target, _, cause = self._centred(rows)
        residuals = lengths(target - source @ self._state.linear.T)
        return np.where(cause == layout.USED, residuals, -cause)


def tally(values: Array, threshold: float, buckets: Sequence[int], counts: Array) -> Array:
    """The `layout.TALLY` of residuals, in which a row that is left out holds minus its cause.

    Also adds to the histogram in `counts`: the coarse one, or a fine one for each of `buckets`.
    """
    used = values[values >= 0]
    bits = used.astype(np.float32).view(np.uint32)
    if len(buckets) == 0:
        counts[0] += np.bincount(bits >> 16, minlength=layout.BUCKETS)
    for row, bucket in enumerate(buckets):
        counts[row] += np.bincount(bits[bits >> 16 == bucket] & 0xFFFF, minlength=layout.BUCKETS)

    causes = np.maximum(-values, 0).astype(np.intp)
    inliers = used[used <= threshold]
    sums = np.empty(layout.TALLY)
    sums[: layout.INLIERS] = np.bincount(causes, minlength=layout.INLIERS)
    sums[layout.INLIERS] = len(inliers)
    sums[layout.RESIDUAL_SUM] = used.sum()
    sums[layout.RESIDUAL_SQUARES] = (used**2).sum()
    sums[layout.INLIER_SQUARES] = (inliers**2).sum()
    sums[layout.LARGEST] = used.max(initial=0)
    return sums
