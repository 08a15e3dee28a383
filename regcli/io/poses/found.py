"""What the readers of poses return and raise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.io.pose_formats import TRAJECTORY_DESCRIPTIONS


class Guess(NamedTuple):
    """What a first look says of a file that holds poses."""

    format: str
    doubt: str | None = None  # why this might be a cloud

    def cloud_notes(self, more_advice: str = "") -> tuple[str, ...]:
        """For a reader of clouds, which would take a pose's first three numbers for a point."""
        if self.doubt:
            return (f"read as a cloud, though it might be a trajectory: {self.doubt}",)
        if self.format == "xyzq":  # its first three numbers are a point
            return ()
        raise InputError(
            f"this is a trajectory and not a cloud: {TRAJECTORY_DESCRIPTIONS[self.format]}; "
            f"use `regcli traj`, or take its positions with `regcli convert`{more_advice}"
        )


class Unusable(InputError):
    """The content is known, and is neither a cloud nor a trajectory that can be read."""


def is_a_transform() -> Unusable:
    return Unusable(
        "this is one transform, and not a cloud or a trajectory; check the order of the "
        "arguments, or use `regcli transform` to compose, invert or convert transforms"
    )


@dataclass(frozen=True, eq=False)
class Stored(Trajectory):
    """A trajectory with what is needed to write it back in its file's form."""

    # A table's count of numbers to a pose, an array's shape, or a type of the format's module.
    native: Any = None
    motion: Sim3 | None = None  # all that has moved it since it was read

    def moved(self, transform: Sim3) -> Trajectory:
        moved = super().moved(transform)
        assert isinstance(moved, Stored)
        return replace(moved, motion=transform @ self.motion if self.motion else transform)


def native_of(trajectory: Trajectory) -> Any:
    return trajectory.native if isinstance(trajectory, Stored) else None


def motion_of(trajectory: Trajectory) -> Sim3 | None:
    return trajectory.motion if isinstance(trajectory, Stored) else None


def was_scaled(trajectory: Trajectory) -> bool:
    """By more than a rigid matrix's rounding."""
    motion = motion_of(trajectory)
    return motion is not None and abs(motion.scale - 1) > 1e-5


def matrices_of(trajectory: Trajectory) -> Array:
    """(N, 4, 4)."""
    matrices = np.tile(np.eye(4), (len(trajectory), 1, 1))
    matrices[:, :3, :3] = trajectory.rotations
    matrices[:, :3, 3] = trajectory.positions
    return matrices


def invalid_pose_notes(
    positions: Array, rotations: Array, place: Callable[[int], str]
) -> list[str]:
    """A file with no rotation at all is one of positions, and is not damaged."""
    has_rotation = np.isfinite(rotations).all(axis=(1, 2))
    valid = finite_rows(positions) & (has_rotation | ~has_rotation.any())
    invalid = np.flatnonzero(~valid)
    if not len(invalid):
        return []
    return [
        f"rows with no valid position or rotation: {len(invalid):,}, "
        f"the first on {place(invalid[0])}"
    ]
