"""The offset between two clocks, searched for as the one at which a similarity lays one path best on the other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array
from regcli.jobs.traj import clock_motion
from regcli.jobs.traj.track import Track

_KEPT = 0.75  # of the poses count in a fit, so that bad ones do not
_STEP = 0.1  # of the path's radius is travelled between two offsets of the grid
_MOST_OFFSETS, _BATCH, _RIVALS = 20_000, 256, 5
_COARSE_POSES, _FINE_POSES = 96, 1000
_LEAD = 1.5  # the misfit of any other offset over that of the best
_TOO_LOOSE, _EXACT = 0.3, 1e-3  # misfits, as shares of the radius


class Offset(NamedTuple):
    """The defaults say that none was found."""

    seconds: float = 0.0  # to add to the estimate's stamps
    misfit: float = np.inf  # the least RMS residual of the poses kept, over their radius
    rival_seconds: float | None = None
    rival_misfit: float = np.inf

    @property
    def reason(self) -> str | None:
        if not self.misfit < _TOO_LOOSE:
            return "no clock offset makes the two paths agree; check that both files are of the same run"
        if self.rival_misfit < _LEAD * max(self.misfit, _EXACT):
            return (
                f"the motion does not fix the clock offset: {self.seconds:.4g} s and {self.rival_seconds:.4g} s fit "
                "alike; give --time-offset in seconds, or bound the search with --max-offset"
            )
        return None


class Clocks:
    """The denser trajectory is interpolated at the stamps of the other."""

    def __init__(self, estimate: Track, reference: Track) -> None:
        self.sign = 1 if reference.interval <= estimate.interval else -1
        sparse, self.dense = (estimate, reference)[:: self.sign]
        self.sparse = sparse.moving()  # a standstill fits at any offset
        own, other = (self.sparse.times, self.dense.times)[:: self.sign]
        span = float(min(np.ptp(own), np.ptp(other)))
        self.range = other[0] - own[-1] + span / 2, other[-1] - own[0] - span / 2
        some = reference.moving()
        some = some.rows(np.s_[:: len(some) // 1000 + 1])
        speed = np.quantile(
            np.linalg.norm(np.diff(some.points, axis=0), axis=1) / np.diff(some.times), 0.75
        )
        radius = np.median(np.linalg.norm(some.points, axis=1))
        self.step = float(min(_STEP * radius / speed if speed * radius > 0 else np.inf, span / 100))

    def search(self, limit: float | None = None) -> Offset:
        """Over every offset within `limit` at which half of the shorter trajectory overlaps the other."""
        low, high = (
            self.range if limit is None else (max(self.range[0], -limit), min(self.range[1], limit))
        )
        if low > high:
            return Offset()
        grid = np.linspace(low, high, int(np.clip((high - low) / self.step, 20, _MOST_OFFSETS)) + 1)
        step = float(grid[1] - grid[0])
        batches = np.array_split(grid, len(grid) // _BATCH + 1)
        costs = np.concatenate([self.misfits(batch, _COARSE_POSES) for batch in batches])
        apart = max(self.step / _STEP, 3 * step)
        tried: list[tuple[float, float]] = []
        while len(tried) < _RIVALS and np.isfinite(costs).any():
            start = float(grid[costs.argmin()])
            tried.append(self._refine(start, 2 * step, low, high, 3, 4 * _COARSE_POSES))
            costs[np.abs(grid - start) < apart] = np.inf
        if not tried:
            return Offset()
        misfit, seconds = self._refine(min(tried)[1], 2 * step, low, high, 7, _FINE_POSES)
        others = [each for each in tried if abs(each[1] - seconds) > apart / 3]
        if (
            limit is not None and limit - abs(seconds) < step / 100
        ):  # it would go on falling beyond the bound
            misfit = np.inf
        exact = self.sign * clock_motion.refined(
            self.sparse, self.dense, self.sign * seconds, 2 * self.step
        )
        rival_misfit, rival = min(others) if others else (np.inf, None)
        return Offset(float(np.clip(exact, low, high)), misfit, rival, rival_misfit)

    def near(self, offset: float) -> tuple[float, float]:
        """A quick look around `offset`: the best there, and the factor by which it lowers the misfit."""
        misfit, seconds = self._refine(
            offset, self.step / _STEP, -np.inf, np.inf, 4, 2 * _COARSE_POSES
        )
        now = float(self.misfits(np.array([offset]), 2 * _COARSE_POSES)[0])
        return seconds, now / max(misfit, _EXACT) if np.isfinite(now) else 1.0

    def _refine(
        self, at: float, reach: float, low: float, high: float, rounds: int, poses: int
    ) -> tuple[float, float]:
        for _ in range(rounds):
            grid = np.clip(at + np.linspace(-reach, reach, 9), low, high)
            costs = self.misfits(grid, poses)
            at, reach = float(grid[costs.argmin()]), reach / 3
        return float(costs.min()), at

    @np.errstate(all="ignore")
    def misfits(self, offsets: Array, poses: int) -> Array:
        shifts, times = self.sign * offsets[:, None], self.sparse.times
        first, last = (np.searchsorted(times, end - shifts) for end in self.dense.times[[0, -1]])
        shares = np.linspace(0, 1, min(poses, len(times)))
        rows = np.clip(first + (shares * (last - 1 - first)).round().astype(int), 0, len(times) - 1)
        source, (target, usable) = (
            self.sparse.points[rows],
            self.dense.points_at(times[rows] + shifts),
        )
        usable &= last - first >= min(8, len(times))
        count = (_KEPT * usable.sum(axis=1, keepdims=True)).astype(int)

        def least(values: Array) -> Array:
            values = np.where(usable, values, np.inf)
            return (usable & (values <= np.take_along_axis(np.sort(values), count, axis=1))).astype(
                float
            )

        sizes = [np.linalg.norm(points, axis=2) for points in (source, target)]
        kept = least(np.maximum(*(size / np.median(size, axis=1, keepdims=True) for size in sizes)))
        for _ in range(3):
            fit = procrustes.fit(source, target, kept, procrustes.Model())
            centred = target - fit.target_centre[:, None]
            moved = (
                fit.scale[:, None, None]
                * (source - fit.source_centre[:, None])
                @ fit.rotation.swapaxes(1, 2)
            )
            squares = np.square(moved - centred).sum(axis=2)
            kept = least(squares)
        costs = np.sqrt(
            (kept * squares).sum(axis=1) / (kept * np.square(centred).sum(axis=2)).sum(axis=1)
        )
        return np.where(np.isfinite(costs) & (count[:, 0] >= 4), costs, np.inf)
