"""Points as small discs that lie in the surface, so that they can be lit and hide each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.report.content import robust_bounds

_NEIGHBOURS = 14
_RADIUS = 0.47  # of the distance to the furthest of them; the discs of a grid then just close
_MAX_GROWTH = 2.0  # a disc's radius over the median, so that stray points stay small
_RADIUS_SHARES = (1e-4, 1e-2)  # the least and the greatest radius, over the cloud's size


@dataclass(frozen=True, eq=False)
class Surfels:
    points: Array
    normals: Array  # of either sign
    radii: Array

    @classmethod
    def of(cls, points: Array) -> Surfels:
        from scipy.spatial import KDTree

        if len(points) == 0:
            return cls(points, points, np.empty(0))
        low, high = robust_bounds(points)
        size = float((high - low).max()) or 1.0
        local = (points - low) / size
        count = min(_NEIGHBOURS, len(points))
        distances, rows = KDTree(local).query(local, list(range(1, count + 1)))
        offsets = local[rows]
        offsets -= offsets.mean(axis=1, keepdims=True)
        normals = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets)[1][:, :, 0]
        radii = _RADIUS * distances[:, -1]
        radii = np.minimum(radii, _MAX_GROWTH * np.median(radii))
        return cls(points, normals, size * np.clip(radii, *_RADIUS_SHARES))

    @classmethod
    def joined(cls, parts: Iterable[Surfels]) -> Surfels:
        columns = zip(*((part.points, part.normals, part.radii) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Array | slice) -> Surfels:
        return Surfels(self.points[rows], self.normals[rows], self.radii[rows])

    def moved(self, transform: Sim3) -> Surfels:
        normals = self.normals @ transform.rotation.T
        return Surfels(transform.apply(self.points), normals, transform.scale * self.radii)

    def wall_angle(self) -> float:
        """With z up, the angle from x to the walls' normals, modulo a right angle."""
        flat = self.normals[:, 0] + 1j * self.normals[:, 1]
        return float(np.angle((flat**4).sum()) / 4)

    def apart_from(self, other: Surfels) -> Array:
        """A mask of the surfels that touch none of `other`."""
        from scipy.spatial import KDTree

        reach = 1.5 * float(np.median(other.radii)) if len(other) else 0.0
        return np.isinf(KDTree(other.points).query(self.points, distance_upper_bound=reach)[0])
