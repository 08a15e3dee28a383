"""Stretches of a track, each merged into one cloud: the nodes between which loops are closed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regcli.backends.unpaired.base import ScanBackend
from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3


@dataclass(frozen=True, eq=False)
class Submap:
    anchor: int  # the sweep in its middle
    points: Array  # float32, about `centre`
    centre: Array
    radius: float  # of one sweep
    voxel: float

    @classmethod
    def of(
        cls, backend: ScanBackend, keyframes: dict[int, Array], radius: float, voxel: float
    ) -> Submap:
        """From each keyframe's points in the track's frame."""
        anchor = list(keyframes)[(len(keyframes) - 1) // 2]
        centre = np.median(keyframes[anchor], axis=0)
        loaded, _ = backend.load(np.concatenate(list(keyframes.values())), centre, radius)
        centroids = backend.host(backend.voxel_downsample(loaded, voxel / radius))
        return cls(anchor, centroids * np.float32(radius), centre, radius, voxel)

    def moved(self, transform: Sim3) -> Submap:
        points = self.points @ transform.rotation.T.astype(np.float32)
        return Submap(self.anchor, points, transform.apply(self.centre), self.radius, self.voxel)

    @property
    def cloud(self) -> Array:
        return self.points + self.centre
