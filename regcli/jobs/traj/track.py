"""A trajectory as a function of time."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.quaternions import quaternions_of, rotations_of
from regcli.core.trajectory import Trajectory

_GAP = 10  # usual intervals, across which nothing is interpolated


@dataclass(frozen=True, eq=False)
class Track:
    """Poses at distinct, rising times. The methods take an array of times of any shape."""

    times: Array
    points: Array  # about their median
    rotations: Array

    @classmethod
    def of(cls, trajectory: Trajectory) -> Track | None:
        """None if under 3 poses have a position and a time of their own."""
        if trajectory.stamps is None:
            return None
        finite = np.flatnonzero(finite_rows(trajectory.positions))
        times, first = np.unique(trajectory.stamps[finite], return_index=True)
        if len(times) < 3:
            return None
        points = trajectory.positions[finite[first]]
        return cls(times, points - np.median(points, axis=0), trajectory.rotations[finite[first]])

    def __len__(self) -> int:
        return len(self.times)

    def rows(self, index: Array | slice) -> Track:
        return Track(self.times[index], self.points[index], self.rotations[index])

    def moving(self) -> Track:
        """Without the poses that repeat the position before them, unless that leaves under 3."""
        moved = np.r_[True, np.diff(self.points, axis=0).any(axis=1)]
        return self.rows(moved) if moved.sum() >= 3 else self

    @functools.cached_property
    def interval(self) -> float:
        return float(np.median(np.diff(self.times)))

    def points_at(self, times: Array) -> tuple[Array, Array]:
        """Also whether each time lies between two poses that are near enough in time."""
        points, gaps = self._between(self.points, times)
        return points, (gaps <= _GAP * self.interval) & (self.times[0] <= times) & (
            times <= self.times[-1]
        )

    def rotations_at(self, times: Array) -> Array:
        return rotations_of(self._between(self._quaternions, times.ravel())[0]).reshape(
            *times.shape, 3, 3
        )

    def _between(self, values: Array, times: Array) -> tuple[Array, Array]:
        after = np.clip(np.searchsorted(self.times, times), 1, len(self) - 1)
        gaps = self.times[after] - self.times[after - 1]
        share = ((self.times[after] - times) / gaps)[..., None]
        return share * values[after - 1] + (1 - share) * values[after], gaps

    @functools.cached_property
    def _quaternions(self) -> Array:
        """Each on the side of the one before."""
        own = quaternions_of(self.rotations)
        return (
            own
            * np.cumprod(np.r_[1, np.where((own[1:] * own[:-1]).sum(axis=1) < 0, -1, 1)])[:, None]
        )
