"""How the whole clouds lie on each other: a distance per source point, and Open3D's fitness and
information matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.backends.distances import Distances
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array
from regcli.core.result import Residuals
from regcli.core.sim3 import skew
from regcli.registration.residuals import summarise_values
from regcli.registration.unpaired.pyramid import Scan

_CROWDED = 64  # points in a cell, above which a search in smaller cells goes first
_MOST_ROUNDS = 7


class Fitness(NamedTuple):
    """Lengths are in the target's world."""

    radius: float
    distances: Distances  # to the nearest target point, and NaN beyond the radius
    residuals: Residuals | None
    usable: int  # source points
    information: Array

    @property
    def pairs(self) -> int:
        """The source points that have a target point within the radius."""
        return self.distances.totals.known

    @property
    def share(self) -> float:
        return self.pairs / self.usable

    @property
    def median(self) -> float:
        return self.residuals.median if self.residuals else np.inf


def measure(source: Scan, target: Scan, pose: Pose, radius: float) -> Fitness:
    radii = [radius / target.unit]
    while len(radii) < _MOST_ROUNDS and target.crowding(radii[0]) > _CROWDED:
        radii.insert(0, radii[0] / 3)
    distances, moments = source.backend.distances(
        source.points, target.search_grid, pose.row, radii, target.unit
    )
    usable = source.rows - sum(source.dropped.values())
    residuals = summarise_values(distances, radius, usable)
    return Fitness(radius, distances, residuals, usable, _information(moments, target))


def _information(moments: Array, target: Scan) -> Array:
    """The sum of G^T G with G = [-skew(q) | I], over the matched target points q.

    `moments` are their count, sum and upper triangle of q q^T, in the scan's own frame.
    """
    count = moments[0]
    local_sum = moments[1:4] * target.unit
    first = local_sum + count * target.origin
    second = moments[[4, 5, 6, 5, 7, 8, 6, 8, 9]].reshape(3, 3) * target.unit**2
    second += np.outer(local_sum, target.origin) + np.outer(target.origin, first)
    inertia = np.trace(second) * np.eye(3) - second
    return np.block([[inertia, skew(first)], [-skew(first), count * np.eye(3)]])
