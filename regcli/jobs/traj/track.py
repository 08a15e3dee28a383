"""A trajectory as a function of time, as the clock search samples it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from regcli.core.arrays import Array
from regcli.core.quaternions import quaternions_of, rotations_of, slerp
from regcli.core.trajectory import Trajectory, brackets


@dataclass(frozen=True, eq=False)
class Track:
    """Poses at distinct, rising times. The methods take an array of times of any shape."""

    times: Array
    points: Array  # relative to their median
    rotations: Array

    @classmethod
    def of(cls, trajectory: Trajectory) -> Track | None:
        """None if fewer than 3 poses have a position and a distinct time."""
        if trajectory.stamps is None:
            return None
        rows = trajectory.distinct()
        if len(rows) < 3:
            return None
        times = trajectory.stamps[rows]
        points = trajectory.positions[rows]
        return cls(times, points - np.median(points, axis=0), trajectory.rotations[rows])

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
        """The median time between two poses."""
        return float(np.median(np.diff(self.times)))

    def points_at(self, times: Array) -> tuple[Array, Array]:
        """The positions, and which of them are valid: within the track, and not in a long gap."""
        before, shares, valid = brackets(self.times, times, self.interval)
        first = self.points[before]
        return first + shares[..., None] * (self.points[before + 1] - first), valid

    def rotations_at(self, times: Array) -> Array:
        before, shares, _ = brackets(self.times, times.ravel(), self.interval)
        quaternions = slerp(self._quaternions[before], self._quaternions[before + 1], shares)
        return rotations_of(quaternions).reshape(*times.shape, 3, 3)

    @functools.cached_property
    def _quaternions(self) -> Array:
        return quaternions_of(self.rotations)
