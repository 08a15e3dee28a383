"""Stretches of a track, each merged into one cloud: the nodes between which loops are closed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regcli.backends.unpaired.base import ScanBackend
from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.jobs.merge.sequence.matching import Part, joined
from regcli.registration.paired.sample import middle

_CENTRE_STRIDE = 7


@dataclass(frozen=True, eq=False)
class Submap:
    anchor: int  # the sweep in its middle
    points: Array  # float32, about `centre`
    centre: Array
    radius: float  # of one sweep
    voxel: float

    @classmethod
    def of(
        cls, backend: ScanBackend, keyframes: dict[int, Part], radius: float, voxel: float
    ) -> Submap:
        anchor = list(keyframes)[(len(keyframes) - 1) // 2]
        points, to_track = keyframes[anchor]
        centre, _ = middle(to_track.apply(backend.host(points)[::_CENTRE_STRIDE]))
        loaded = joined(backend, list(keyframes.values()), Sim3(radius, translation=centre))
        centroids = backend.host(backend.voxel_downsample(loaded, voxel / radius))
        return cls(anchor, centroids * np.float32(radius), centre, radius, voxel)

    def moved(self, transform: Sim3) -> Submap:
        points = self.points @ transform.rotation.T.astype(np.float32)
        return Submap(self.anchor, points, transform.apply(self.centre), self.radius, self.voxel)

    @property
    def cloud(self) -> Array:
        return self.points + self.centre
