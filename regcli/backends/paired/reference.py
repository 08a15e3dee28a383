"""Paired rows in plain float64 NumPy: the reference for the other backends, and the quickest to start."""

from __future__ import annotations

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
        self._state = State(np.zeros(layout.STATE) if start is None else start.values.copy())
        if start is None:
            stride = -(-len(self.pairs) // 1024)
            for shift in range(stride):  # nearly always, the first comb of rows holds a usable one
                source, target, weights = self.take(slice(shift, None, stride))
                if (used := classify(source, target, weights, self.holes) == layout.USED).any():
                    self._state.source_centre[:] = source[used].mean(axis=0)
                    self._state.target_centre[:] = target[used].mean(axis=0)
                    break

    def step(self, loss: Loss, delta: float, model: Model, tolerance: float) -> None:
        state, values = self._state, self._state.values
        if state.status != layout.RUNNING:
            return
        sums = self._moments(loss, delta)
        if state.steps == 0:
            values[layout.FIRST_WEIGHT] = sums[layout.WEIGHT]
        fit = procrustes.solve(sums, model)
        if not fit.determined:
            values[layout.STATUS] = layout.STALLED
            return
        linear, (source_variance, target_variance) = (
            fit.scale * fit.rotation,
            procrustes.variances(sums),
        )
        shift = fit.target_centre - state.linear @ fit.source_centre
        moved = ((linear - state.linear) ** 2).sum() * source_variance + shift @ shift
        state.linear[:] = linear
        state.source_centre[:] += fit.source_centre
        state.target_centre[:] += fit.target_centre
        values[layout.SCALE] = fit.scale
        values[layout.STEPS] += 1
        values[layout.STATUS] = (
            layout.CONVERGED if moved < tolerance**2 * target_variance else layout.RUNNING
        )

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
        """Source and target about their centres, weights and causes; zeros in the rows that are left out."""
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
            weights *= loss.weight((lengths(target - source @ self._state.linear.T) / delta) ** 2)
            sums += procrustes.moments(source, target, weights)
        return sums

    def _residuals(self, rows: slice) -> Array:
        source, target, _, cause = self._centred(rows)
        return np.where(
            cause == layout.USED, lengths(target - source @ self._state.linear.T), -cause
        )


def tally(values: Array, threshold: float, buckets: Sequence[int], counts: Array) -> Array:
    """The `layout.TALLY` sums of coded residuals. Adds to `counts`: by bucket, or within `buckets` if any."""
    used = values[values >= 0]
    inliers, bits = used[used <= threshold], used.astype(np.float32).view(np.uint32)
    for row, keys in enumerate(
        [bits[bits >> 16 == bucket] & 0xFFFF for bucket in buckets] or [bits >> 16]
    ):
        counts[row] += np.bincount(keys, minlength=layout.BUCKETS)
    causes = np.bincount(np.maximum(-values, 0).astype(np.intp), minlength=layout.INLIERS)
    return np.array(
        [
            *causes,
            len(inliers),
            used.sum(),
            (used**2).sum(),
            (inliers**2).sum(),
            used.max(initial=0),
        ]
    )
