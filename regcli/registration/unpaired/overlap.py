"""How the whole clouds lie on each other: a distance per source point, and Open3D's information matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.result import Residuals
from regcli.core.sim3 import skew
from regcli.registration.residuals import summarise_values
from regcli.registration.unpaired.pyramid import Scan

_CROWDED = 64  # points in a cell, above which a search in smaller cells goes first
_MOST_ROUNDS = 7


class Overlap(NamedTuple):
    distances: Array  # to the nearest target point, and NaN beyond the radius
    residuals: Residuals | None
    pairs: int
    information: Array

    @property
    def median(self) -> float:
        return self.residuals.median if self.residuals else np.inf


def measure(source: Scan, target: Scan, pose: Array, radius: float, usable: int) -> Overlap:
    """`radius` and the results are in the target's world. `usable` counts the source's rows."""
    radii = [radius / target.unit]
    while len(radii) < _MOST_ROUNDS and target.crowding(radii[0]) > _CROWDED:
        radii.insert(0, radii[0] / 3)
    distances, spread = source.backend.distances(source.points, target.points, pose, radii)
    distances *= np.float32(target.unit)
    return Overlap(
        distances, *summarise_values(distances, radius, usable), _information(spread, target)
    )


def _information(spread: Array, target: Scan) -> Array:
    """The sum of G^T G with G = [-skew(q) | I], over the matched target points q."""
    count, local, origin = spread[0], spread[1:4] * target.unit, target.origin
    first = local + count * origin
    second = spread[[4, 5, 6, 5, 7, 8, 6, 8, 9]].reshape(3, 3) * target.unit**2
    second += np.outer(local, origin) + np.outer(origin, first)
    return np.block(
        [[np.trace(second) * np.eye(3) - second, skew(first)], [-skew(first), count * np.eye(3)]]
    )
