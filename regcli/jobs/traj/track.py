"""A trajectory as a function of time, for interpolating its poses."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.quaternions import quaternions_of, rotations_of
from regcli.core.trajectory import Trajectory

_MAX_GAP = 10  # in median intervals; nothing is interpolated across a longer gap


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
        finite = np.flatnonzero(finite_rows(trajectory.positions))
        times, first = np.unique(trajectory.stamps[finite], return_index=True)
        if len(times) < 3:
            return None
        rows = finite[first]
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
        points, gaps = self._interpolate(self.points, times)
        inside = (self.times[0] <= times) & (times <= self.times[-1])
        return points, inside & (gaps <= _MAX_GAP * self.interval)

    def rotations_at(self, times: Array) -> Array:
        quaternions, _ = self._interpolate(self._quaternions, times.ravel())
        return rotations_of(quaternions).reshape(*times.shape, 3, 3)

    def _interpolate(self, values: Array, times: Array) -> tuple[Array, Array]:
        """`values` interpolated linearly, and the time between the two poses used for each."""
        after = np.clip(np.searchsorted(self.times, times), 1, len(self) - 1)
        gaps = self.times[after] - self.times[after - 1]
        share = ((self.times[after] - times) / gaps)[..., None]
        return share * values[after - 1] + (1 - share) * values[after], gaps

    @functools.cached_property
    def _quaternions(self) -> Array:
        """Each in the hemisphere of the one before, so that interpolation takes the short way."""
        quaternions = quaternions_of(self.rotations)
        dots = (quaternions[1:] * quaternions[:-1]).sum(axis=1)
        signs = np.cumprod(np.r_[1, np.where(dots < 0, -1, 1)])
        return quaternions * signs[:, None]
