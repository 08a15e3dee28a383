"""The offset between two clocks: the one at which a similarity lays one path best on the other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array
from regcli.core.trajectory import Trajectory

_KEPT = 0.75  # of the poses count in a fit, so that bad ones do not
_STEP = 0.1  # of the path's radius is travelled between two offsets of the grid
_MOST_OFFSETS, _BATCH, _RIVALS = 20_000, 256, 5
_COARSE_POSES, _FINE_POSES = 96, 1000
_LEAD = 1.5  # the misfit of any other offset over that of the best
_TOO_LOOSE, _EXACT = 0.3, 1e-3  # misfits, as shares of the radius


class Offset(NamedTuple):
    seconds: float  # to add to the estimate's stamps
    misfit: float  # the RMS residual of the poses kept, over their radius
    rival_seconds: float | None
    rival_misfit: float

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
    """The denser trajectory is interpolated at the stamps of the other. Both need 3 distinct stamps."""

    def __init__(self, estimate: Trajectory, reference: Trajectory) -> None:
        first, second = _track(estimate), _track(reference)
        self.sign = 1 if np.median(np.diff(second[0])) <= np.median(np.diff(first[0])) else -1
        (self.times, self.points), (self.dense_times, self.dense) = (first, second)[:: self.sign]
        self.gap = 10 * float(np.median(np.diff(self.dense_times)))
        self.span = float(min(np.ptp(self.times), np.ptp(self.dense_times)))
        self.range = second[0][0] - first[0][-1] + self.span / 2, second[0][-1] - first[0][0] - self.span / 2
        times, points = (part[:: len(second[0]) // 1000 + 1] for part in second)
        speed = np.quantile(np.linalg.norm(np.diff(points, axis=0), axis=1) / np.diff(times), 0.75)
        radius = np.median(np.linalg.norm(points, axis=1))
        self.step = float(min(_STEP * radius / speed if speed * radius > 0 else np.inf, self.span / 100))

    def search(self, limit: float | None = None) -> Offset:
        """Over every offset within `limit` at which half of the shorter trajectory overlaps the other."""
        low, high = self.range if limit is None else (max(self.range[0], -limit), min(self.range[1], limit))
        if low > high:
            return Offset(0.0, np.inf, None, np.inf)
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
            return Offset(0.0, np.inf, None, np.inf)
        misfit, seconds = self._refine(min(tried)[1], 2 * step, low, high, 7, _FINE_POSES)
        others = [each for each in tried if abs(each[1] - seconds) > apart / 3]
        if limit is not None and limit - abs(seconds) < step / 100:  # it would go on falling beyond the bound
            misfit = np.inf
        return (
            Offset(seconds, misfit, min(others)[1], min(others)[0]) if others else Offset(seconds, misfit, None, np.inf)
        )

    def near(self, offset: float) -> tuple[float, float]:
        """A quick look around `offset`: the best there, and the factor by which it lowers the misfit."""
        misfit, seconds = self._refine(offset, self.step / _STEP, -np.inf, np.inf, 4, 2 * _COARSE_POSES)
        now = float(self.misfits(np.array([offset]), 2 * _COARSE_POSES)[0])
        return seconds, now / max(misfit, _EXACT) if np.isfinite(now) else 1.0

    def _refine(self, at: float, reach: float, low: float, high: float, rounds: int, poses: int) -> tuple[float, float]:
        for _ in range(rounds):
            grid = np.clip(at + np.linspace(-reach, reach, 9), low, high)
            costs = self.misfits(grid, poses)
            at, reach = float(grid[costs.argmin()]), reach / 3
        return float(costs.min()), at

    @np.errstate(all="ignore")
    def misfits(self, offsets: Array, poses: int) -> Array:
        shifts, known = self.sign * offsets[:, None], self.dense_times
        first, last = np.searchsorted(self.times, known[0] - shifts), np.searchsorted(self.times, known[-1] - shifts)
        shares = np.linspace(0, 1, min(poses, len(self.times)))
        rows = np.clip(first + (shares * (last - 1 - first)).round().astype(int), 0, len(self.times) - 1)
        source, times = self.points[rows], self.times[rows] + shifts
        after = np.clip(np.searchsorted(known, times), 1, len(known) - 1)
        gaps = known[after] - known[after - 1]
        share = ((known[after] - times) / gaps)[..., None]
        target = share * self.dense[after - 1] + (1 - share) * self.dense[after]
        usable = (gaps <= self.gap) & (last - first >= min(8, len(self.times)))
        count = (_KEPT * usable.sum(axis=1, keepdims=True)).astype(int)

        def least(values: Array) -> Array:
            values = np.where(usable, values, np.inf)
            return (usable & (values <= np.take_along_axis(np.sort(values), count, axis=1))).astype(float)

        sizes = [np.linalg.norm(points, axis=2) for points in (source, target)]
        kept = least(np.maximum(*(size / np.median(size, axis=1, keepdims=True) for size in sizes)))
        for _ in range(3):
            fit = procrustes.fit(source, target, kept, procrustes.Model())
            centred = target - fit.target_centre[:, None]
            moved = fit.scale[:, None, None] * (source - fit.source_centre[:, None]) @ fit.rotation.swapaxes(1, 2)
            squares = np.square(moved - centred).sum(axis=2)
            kept = least(squares)
        costs = np.sqrt((kept * squares).sum(axis=1) / (kept * np.square(centred).sum(axis=2)).sum(axis=1))
        return np.where(np.isfinite(costs) & (count[:, 0] >= 4), costs, np.inf)


def _track(trajectory: Trajectory) -> tuple[Array, Array]:
    assert trajectory.stamps is not None
    finite = np.isfinite(trajectory.positions).all(axis=1)
    times, rows = np.unique(trajectory.stamps[finite], return_index=True)
    points = trajectory.positions[finite][rows]
    return times, points - np.median(points, axis=0)
