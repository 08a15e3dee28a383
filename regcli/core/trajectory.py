"""A sequence of poses, each `T_world_sensor`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3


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

    def __len__(self) -> int:
        return len(self.positions)

    def moved(self, transform: Sim3) -> Trajectory:
        """The scale acts on the positions only, so the poses stay rigid."""
        return replace(
            self,
            positions=transform.apply(self.positions),
            rotations=transform.rotation @ self.rotations,
        )

    def delayed(self, seconds: float) -> Trajectory:
        """With `seconds` added to every stamp."""
        if self.stamps is None or seconds == 0:
            return self
        return replace(self, stamps=self.stamps + seconds, nanoseconds=())

    def rows(self, index: Array) -> Trajectory:
        """The poses and stamps of these rows."""
        stamps = None if self.stamps is None else self.stamps[index]
        return Trajectory(self.positions[index], self.rotations[index], stamps, self.format)

    @property
    def path_length(self) -> float:
        finite = self.positions[np.isfinite(self.positions).all(axis=1)]
        return float(np.linalg.norm(np.diff(finite, axis=0), axis=1).sum())
