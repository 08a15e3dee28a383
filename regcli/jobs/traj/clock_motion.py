"""A clock offset made exact by the motions between poses, which drift does not reach.

A fit of whole paths trades drift for time. And a camera's estimate mistakes some of each turn for a shift, so that
its turns alone and its shifts alone put the offset on opposite sides of the truth. So both are compared, in the
sensor's frame, and weighed by the full covariance of their errors.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array, lengths
from regcli.jobs.traj.track import Track

_STRIDES = (
    1,
    3,
    9,
    27,
    81,
)  # poses that a motion spans: short ones suit drift, and long ones jitter
_FEWEST, _MOST = (
    20,
    1000,
)  # motions; with fewer that do not overlap, the standard error comes out too small
_BLOCKS = 10  # stretches of the run, whose disagreement gives the standard error
_ROUNDS = 40
_TAILS = 5.0  # the degrees of freedom of Student's distribution, which the errors are taken to have
_SPIKE = 3.0  # long steps, by which a bad pose stands off from its neighbours


class _Shift(NamedTuple):
    error: float  # the standard error
    seconds: float


class _Motions(NamedTuple):
    shifts: Array
    turns: Array | None  # as matrices


@np.errstate(all="ignore")
def refined(sparse: Track, dense: Track, start: float, reach: float) -> float:
    """The seconds to add to `sparse`: the surest that any stride gives within `reach` of `start`, with the rotations
    or without them. `start` stays unless the motions tell it from that."""
    found = []
    for turning in (True, False):
        few, many = _cleaned(sparse, turning), _cleaned(dense, turning)
        if min(len(few), len(many)) > _FEWEST:
            comparison = _Comparison(few, many, turning, reach)
            found += [
                comparison.solve(start, stride)
                for stride in _STRIDES
                if _FEWEST * stride < len(few)
            ]
    best = min(filter(None, found), default=None)
    return best.seconds if best and abs(best.seconds - start) > 2 * best.error else start


def _cleaned(track: Track, turning: bool) -> Track:
    """Without lone bad poses, each of which would spoil several motions."""
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(track.points, ((2, 2), (0, 0)), "reflect"), 5, axis=0
    )
    smooth = np.median(windows, axis=2)
    sound = lengths(track.points - smooth) <= _SPIKE * np.quantile(
        lengths(np.diff(smooth, axis=0)), 0.9
    )
    return track.rows(sound & np.isfinite(track.rotations).all(axis=(1, 2)) if turning else sound)


class _Comparison:
    """Without `turning`, a motion is a shift in the world's frame; with it, a shift and a turn in the sensor's."""

    def __init__(self, sparse: Track, dense: Track, turning: bool, reach: float) -> None:
        self.sparse, self.dense, self.turning, self.reach = sparse, dense, turning, reach
        # Slopes span whole intervals on both sides. Else interpolation, which averages noise away between two
        # samples, would draw the shift there.
        self.side = dense.interval * max(
            round(min(sparse.interval, reach / 2) / dense.interval / 4), 1
        )

    def solve(self, start: float, stride: int) -> _Shift | None:
        """Newton's method, for the shift at which the errors no longer correlate with their own slope in time."""
        times, nudge = self.sparse.times, self.side / 4
        first = np.arange(0, len(times) - stride, len(times) // _MOST + 1)
        ends = np.array([first, first + stride])
        probes = np.add.outer([-nudge, nudge], [-self.side, 0, self.side]).reshape(6, 1, 1)
        own = _motions(
            self.sparse.points[ends], self.sparse.rotations[ends] if self.turning else None
        )
        shift, weights = start, None
        for _ in range(_ROUNDS):
            theirs, known = self._interpolated(times[ends] + shift + probes)
            if known.sum() < _FEWEST:
                return None
            weights = known * (_ordinary(own, theirs) if weights is None else weights)
            errors = _errors(own, theirs, weights)
            if not np.isfinite(errors).all():
                return None
            errors, weights = _whitened(errors, weights, known)
            scores = weights * (errors[1::3] * (errors[2::3] - errors[::3])).sum(axis=2)
            slope = (scores[1] - scores[0]).sum() / (2 * nudge)
            blocks = (
                np.array([part.sum() for part in np.array_split(scores.mean(axis=0), _BLOCKS)])
                / slope
            )
            step, error = -float(blocks.sum()), float(blocks.std(ddof=1) * np.sqrt(_BLOCKS))
            shift += step
            if not (slope > 0 and abs(shift - start) <= self.reach):
                return None
            if abs(step) < max(error / 20, 1e-6 * self.side):
                return _Shift(error, shift)
        return None

    def _interpolated(self, times: Array) -> tuple[_Motions, Array]:
        """The denser track's motions between (probes, 2, n) times, and which of the n it covers."""
        points, known = self.dense.points_at(times)
        rotations = self.dense.rotations_at(times) if self.turning else None
        return _motions(points, rotations), np.asarray(known.all(axis=(0, 1)))


def _motions(points: Array, rotations: Array | None) -> _Motions:
    """From the first to the second of (..., 2, n) poses."""
    shifts = points[..., 1, :, :] - points[..., 0, :, :]
    if rotations is None:
        return _Motions(shifts, None)
    back = rotations[..., 0, :, :, :].swapaxes(-1, -2)
    return _Motions((back @ shifts[..., None])[..., 0], back @ rotations[..., 1, :, :, :])


def _ordinary(*both: _Motions) -> Array:
    """First weights, by which a jump has no more say than a long step."""
    sizes = [
        lengths(motions.shifts).reshape(-1, motions.shifts.shape[-2]).max(axis=0)
        for motions in both
    ]
    return (
        1
        / np.max(
            [np.maximum(np.nan_to_num(size / np.quantile(size, 0.75)), 1) for size in sizes], axis=0
        )
        ** 2
    )


def _errors(own: _Motions, theirs: _Motions, weights: Array) -> Array:
    """(probes, n, 3 or 6) differences that are left by a scale, and by a rotation and a lever arm between the
    sensors. Each kind is a share of its motions' size."""
    if own.turns is None or theirs.turns is None:
        return _left(own.shifts, theirs.shifts, weights)
    axes = [
        turns[..., [2, 0, 1], [1, 2, 0]] - turns[..., [1, 2, 0], [2, 0, 1]]
        for turns in (own.turns, theirs.turns)
    ]
    parts = (
        _left(own.shifts, theirs.shifts, weights, theirs.turns - np.eye(3)),
        _left(axes[0], axes[1], weights),
    )
    return np.concatenate(parts, axis=2)


def _left(source: Array, target: Array, weights: Array, levers: Array | None = None) -> Array:
    """What is left of (probes, n, 3) vectors by a rotation and a scale of `source`, and a multiple of `levers`."""
    source, weights = (
        np.broadcast_to(source, target.shape),
        np.broadcast_to(weights, target.shape[:2]),
    )
    sums = procrustes.moments(source, target, weights) + procrustes.moments(
        -source, -target, weights
    )  # no shift
    columns = (source @ procrustes.solve(sums, procrustes.RIGID).rotation.swapaxes(1, 2))[..., None]
    columns = columns / np.sqrt(procrustes.variances(sums)[0])[:, None, None, None]
    columns = np.nan_to_num(
        columns if levers is None else np.concatenate([columns, levers], axis=3)
    )
    flat, goal = (
        columns.reshape(len(target), -1, columns.shape[3]),
        target.reshape(len(target), -1, 1),
    )
    weighted = flat.swapaxes(1, 2) * weights.repeat(3, axis=1)[:, None]
    left = goal - flat @ (np.linalg.pinv(weighted @ flat, hermitian=True) @ (weighted @ goal))
    return left.reshape(target.shape) / np.sqrt(procrustes.variances(sums)[1].mean())


def _whitened(errors: Array, weights: Array, known: Array) -> tuple[Array, Array]:
    """The errors in units of their covariance, and the motions' next weights."""
    size, middle = errors.shape[2], errors[1::3].mean(axis=0)
    for _ in range(3):
        values, vectors = np.linalg.eigh((middle.T * weights) @ middle / weights.sum())
        whitening = vectors / np.sqrt(np.maximum(values, 1e-4 * values[-1] + 1e-24))
        weights = known * (_TAILS + size) / (_TAILS + np.square(middle @ whitening).sum(axis=1))
    return errors @ whitening, weights
