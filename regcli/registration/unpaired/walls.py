"""Outlines in one plane, as walls that stand on them.

A curve has no normals and no descriptors, and a wall has both. So the search, ICP and the verdict
need not know of outlines, while the residuals and the fitness stay those of the real points.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regcli.backends.unpaired.base import RangeImage
from regcli.core.arrays import lengths
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.registration.outlines import find_outline
from regcli.registration.unpaired.pyramid import Scan

# A wall's height in voxels. Being the same at every voxel size, it says nothing about the scale.
_LAYERS = 13
_SLOPES = np.tan(np.radians(np.arange(-60, 61, 1.5)))  # a ray or more to a range image's pixel
_DERIVED = "_image", "spacing"


class Walls(Scan):
    """A scan whose surfaces are its outline, repeated along the axis `up`."""

    def __init__(self, outline: Scan, up: int) -> None:
        # What the outline has derived from its surfaces does not hold for walls.
        shared = {key: value for key, value in vars(outline).items() if key not in _DERIVED}
        vars(self).update(shared, _surfaces={}, _sees_itself={})
        self._outline = outline
        self._up = up

    def voxel_for(self, count: float) -> float:
        return self._outline.voxel_for(count / _LAYERS)

    def count_at(self, voxel: float) -> float:
        return _LAYERS * self._outline.count_at(voxel)

    @functools.cached_property
    def _image(self) -> RangeImage | None:
        """Of endless walls, so that a 2D ray clears the space above and below it too."""
        if self._outline._image is None:
            return None
        ranges = lengths(np.delete(self.sample - self.sensor, self._up, axis=1))
        returns = np.repeat(self.sample[None], len(_SLOPES), axis=0)
        returns[:, :, self._up] = self.sensor[self._up] + np.outer(_SLOPES, ranges)
        return self.backend.render(self.backend.put(returns.reshape(-1, 3)), 1, self.sensor)

    def _downsampled(self, voxel: float) -> Any:
        curve = self.backend.host(self._outline._downsampled(voxel))
        layers = np.repeat(curve[None], _LAYERS, axis=0)
        layers[:, :, self._up] = voxel * (np.arange(_LAYERS)[:, None] - _LAYERS // 2)
        return self.backend.put(layers.reshape(-1, 3))


@dataclass(frozen=True)
class _InPlane(Options):
    @property
    def transforms(self) -> Model:
        return replace(super().transforms, planar=True)


def as_walls(source: Scan, target: Scan, options: Options) -> tuple[Scan, Scan, Options]:
    """Walls and a motion in the plane, for two outlines across one axis; else the arguments."""
    up = _axis(source)
    if up is None or up != _axis(target) or options.transforms.up not in (None, up):
        return source, target, options
    in_plane = replace(_InPlane(**vars(options)), yaw_only=True, up="xyz"[up])
    return Walls(source, up), Walls(target, up), in_plane


def _axis(scan: Scan) -> int | None:
    outline = find_outline(scan.sample, scan.usable) if scan.usable else None
    return outline.axis if outline else None
