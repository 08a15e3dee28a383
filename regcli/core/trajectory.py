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
    nanoseconds: tuple[int, ...] = ()  # the stamps exactly, where the file has more digits than float64
    images: tuple[Image, ...] = ()
    unread: tuple[str, ...] = ()  # the file's further columns
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.positions)

    def moved(self, transform: Sim3) -> Trajectory:
        """The scale acts on the positions only, so the poses stay rigid."""
        return replace(self, positions=transform.apply(self.positions), rotations=transform.rotation @ self.rotations)

    def delayed(self, seconds: float) -> Trajectory:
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


@np.errstate(all="ignore")
def rotations_of(xyzw: Array) -> Array:
    unit = xyzw / np.linalg.norm(xyzw, axis=1, keepdims=True)
    k = np.cross(np.eye(3), unit[:, None, :3])
    return np.eye(3) + 2 * unit[:, 3, None, None] * k + 2 * k @ k


def quaternions_of(rotations: Array) -> Array:
    """`Sim3.quaternion_xyzw` for many rotations."""
    r, trace, each = rotations, np.trace(rotations, axis1=1, axis2=2), np.arange(len(rotations))
    outer = np.empty((len(r), 4, 4))
    outer[:, :3, :3] = r + r.swapaxes(1, 2) + (1 - trace)[:, None, None] * np.eye(3)
    outer[:, 3, :3] = outer[:, :3, 3] = (r - r.swapaxes(1, 2))[:, [2, 0, 1], [1, 2, 0]]
    outer[:, 3, 3] = 1 + trace
    q = outer[each, outer.diagonal(axis1=1, axis2=2).argmax(axis=1)]
    return q / np.linalg.norm(q, axis=1, keepdims=True) * np.where(q[:, 3:] < 0, -1, 1)


def degrees_of(rotations: Array) -> Array:
    q = quaternions_of(rotations)
    return np.degrees(2 * np.arctan2(np.linalg.norm(q[:, :3], axis=1), q[:, 3]))
