"""A sequence of poses, each `T_world_sensor`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.quaternions import quaternions_of, rotations_of, slerp
from regcli.core.sim3 import Sim3

_MAX_GAP = 10  # in median intervals; nothing is interpolated across a longer gap
_SAME_TIME = 1e-6  # seconds; float64 rounds a Unix time to a quarter of this


class Image(NamedTuple):
    """What COLMAP keeps beside a pose."""

    id: str
    camera: str
    name: str
    points: str


@dataclass(frozen=True, eq=False)
class Trajectory:
    positions: Array  # (N, 3)
    rotations: Array  # (N, 3, 3); NaN where the file holds no valid one
    stamps: Array | None = None  # seconds
    format: str = "tum"
    # The stamps exactly, where the file has more digits than float64 holds.
    nanoseconds: tuple[int, ...] = ()
    images: tuple[Image, ...] = ()
    unread: tuple[str, ...] = ()  # the file's columns that are not part of a pose
    notes: tuple[str, ...] = ()  # warnings for the user
    names: tuple[str, ...] = ()  # of the poses, in a file that has no `images`

    def __len__(self) -> int:
        return len(self.positions)

    def moved(self, transform: Sim3) -> Trajectory:
        """The scale acts on the positions only, so the poses stay rigid."""
        return replace(
            self,
            positions=transform.apply(self.positions),
            rotations=transform.rotation @ self.rotations,
        )

    def mounted(self, extrinsic: Sim3) -> Trajectory:
        """The poses of another frame on the same rig, which `extrinsic` maps to this one."""
        positions = self.positions
        if extrinsic.translation.any():  # without a lever arm, a position needs no rotation
            positions = positions + self.rotations @ extrinsic.translation
        return replace(self, positions=positions, rotations=self.rotations @ extrinsic.rotation)

    def delayed(self, seconds: float) -> Trajectory:
        """With `seconds` added to every stamp."""
        if self.stamps is None or seconds == 0:
            return self
        return replace(self, stamps=self.stamps + seconds, nanoseconds=())

    def rows(self, index: Array) -> Trajectory:
        """The poses and stamps of these rows."""
        stamps = None if self.stamps is None else self.stamps[index]
        return Trajectory(self.positions[index], self.rotations[index], stamps, self.format)

    def distinct(self) -> Array:
        """The first row with a position at each time, in time order."""
        assert self.stamps is not None
        finite = np.flatnonzero(finite_rows(self.positions))
        return finite[np.unique(self.stamps[finite], return_index=True)[1]]

    def at(self, times: Array) -> Trajectory:
        """The poses at these times: positions interpolated linearly, and rotations by slerp.

        A pose is NaN outside the trajectory's times, and in a gap of over ten intervals.
        """
        known = self.rows(self.distinct())
        assert known.stamps is not None
        positions = np.full((len(times), 3), np.nan)
        rotations = np.full((len(times), 3, 3), np.nan)
        if len(known) > 1:
            interval = float(np.median(np.diff(known.stamps)))
            before, shares, valid = brackets(known.stamps, times, interval)
            before, shares = before[valid], shares[valid]
            first, second = known.rows(before), known.rows(before + 1)
            steps = second.positions - first.positions
            positions[valid] = first.positions + shares[:, None] * steps
            ends = quaternions_of(first.rotations), quaternions_of(second.rotations)
            rotations[valid] = rotations_of(slerp(*ends, shares))
        if len(known):  # a pose's own time needs no neighbour
            rows = np.searchsorted(known.stamps, times - _SAME_TIME).clip(max=len(known) - 1)
            same = np.abs(known.stamps[rows] - times) <= _SAME_TIME
            positions[same] = known.positions[rows[same]]
            rotations[same] = known.rotations[rows[same]]
        return Trajectory(positions, rotations, times, self.format)

    @property
    def pose_names(self) -> tuple[str, ...]:
        return self.names or tuple(image.name for image in self.images)

    @property
    def has_rotation(self) -> Array:
        """A mask of the poses."""
        return np.asarray(np.isfinite(self.rotations).all(axis=(1, 2)))

    @property
    def path_length(self) -> float:
        finite = self.positions[np.isfinite(self.positions).all(axis=1)]
        return float(np.linalg.norm(np.diff(finite, axis=0), axis=1).sum())


def brackets(stamps: Array, times: Array, interval: float) -> tuple[Array, Array, Array]:
    """Where `times`, of any shape, lie among two or more rising `stamps` of this median interval.

    Returns the row before each, its share of the way to the next row, and whether it is valid:
    within the stamps, and not in a long gap.
    """
    before = np.clip(np.searchsorted(stamps, times), 1, len(stamps) - 1) - 1
    gaps = stamps[before + 1] - stamps[before]
    shares = (times - stamps[before]) / gaps
    return before, shares, (shares >= 0) & (shares <= 1) & (gaps <= _MAX_GAP * interval)
