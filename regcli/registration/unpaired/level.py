"""Two scans thinned to voxels of one size: how poses are refined, measured and told apart there."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import IcpSettings, Surface
from regcli.core.arrays import Array
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.registration.unpaired.icp import icp
from regcli.registration.unpaired.pyramid import Scan
from regcli_kernels import layout

_MOST_POINTS = 300_000  # of a large map at the voxel that a small scan asks for
_ROUGH_POINTS = 800  # suffice to bring a pose into its basin
_SCALE_LEEWAY = 1.5
_SLOW_TO_THIN = 200_000  # rows


class Contact(NamedTuple):
    """How two surfaces meet under each of some poses; see `layout.CONTACT`."""

    hits: Array  # as a share of the smaller surface
    purity: Array  # hits, as a share of hits and clashes
    overlap: Array  # the covered share of the smaller surface
    relief_purity: (
        Array  # with flat ground and walls counting little; 0 where the surfaces are not described
    )


@dataclass(frozen=True)
class Level:
    source: Scan
    target: Scan
    voxel: float  # in the target's unit
    scale: float  # at which the source's voxels are as large
    grain: float = 1.0  # the clouds are thinned to this share of the voxel

    @classmethod
    def of(
        cls, source: Scan, target: Scan, scale: float, points: float, most: float = _MOST_POINTS
    ) -> Level:
        """About `points` in each cloud. Where their sizes differ, the smaller keeps half of that, or in a far larger
        one a fifth, so that its descriptors see enough to be unique there."""

        def voxels(count: float) -> list[float]:
            return [scale * source.voxel_for(count), target.voxel_for(count)]

        smaller, larger = sorted(voxels(points))
        voxel = min((smaller * larger) ** 0.5, *voxels(points / (5 if larger > 4 * smaller else 2)))
        return cls(source, target, target.settled(voxel, max(voxels(most)), points), scale)

    def resized(self, voxel: float) -> Level:
        return replace(self, voxel=voxel)

    @property
    def surfaces(self) -> tuple[Surface, Surface]:
        wanted = (self.source, self.voxel / self.scale), (self.target, self.voxel)
        make_source, make_target = (
            functools.partial(scan.surface, voxel, self.grain) for scan, voxel in wanted
        )
        if min(self.source.rows, self.target.rows) < _SLOW_TO_THIN:
            return make_source(), make_target()
        return self.source.backend.side_by_side(make_source, make_target)

    @property
    def counts(self) -> tuple[float, float]:
        """About how many points the surfaces have, without making them."""
        return self.source.count_at(self.voxel / self.scale), self.target.count_at(self.voxel)

    def descent(self, model: Model) -> IcpSettings:
        """Tukey's GICP over all points. A free scale stays near this level's, so that no cloud can collapse."""
        bounds = (self.scale / _SCALE_LEEWAY, self.scale * _SCALE_LEEWAY)
        low, high = (min(max(bound, model.scale_low), model.scale_high) for bound in bounds)
        model, v = Model(low, high, model.umeyama, model.up), self.voxel
        return IcpSettings(
            *self.surfaces,
            model,
            layout.GICP,
            LOSSES["tukey"],
            layout.CELL_VOXELS * v,
            (v / 5, v),
            v / 500,
        )

    def roughly_refined(self, poses: Array, model: Model, steps: int = 10) -> Array:
        stride, v = max(min(map(len, self.surfaces)) // _ROUGH_POINTS, 1), self.voxel
        descent = replace(self.descent(model), stride=stride, widths=(v, 1.5 * v), tolerance=v / 30)
        return icp(self.source.backend, descent, poses, descent.max_distance, steps)

    def contact(self, poses: Array) -> Contact:
        (source, target), backend = self.surfaces, self.source.backend
        smaller = max(min(len(source), len(target)), 1)
        stride = max(smaller // 2500, 1)
        sums = np.array(
            [
                backend.contact(source, target, poses, stride),
                backend.contact(target, source, pose_rows.inverse(poses), stride),
            ]
        )
        _, hits, clashes, relief_hits, relief_clashes = sums.sum(axis=0).T
        overlap = np.minimum(sums[..., layout.COVERED].min(axis=0) * stride / smaller, 1)
        purity, relief_purity = (
            hits / np.maximum(hits + clashes, 1),
            relief_hits / (relief_hits + relief_clashes + 1e-9),
        )
        return Contact(hits * stride / (2 * smaller), purity, overlap, relief_purity)

    def places(self, poses: Array) -> Array:
        """A vector per pose. The distance between two is how far apart they put the smaller cloud, in voxels."""
        source, target = self.counts
        scan, voxel = (
            (self.source, self.voxel)
            if source <= target
            else (self.target, self.voxel / self.scale)
        )
        poses = poses if scan is self.source else pose_rows.inverse(poses)
        moved = poses[:, :9].reshape(-1, 3) @ scan.anchors[:3]
        moved[:, 3] += poses[:, layout.SHIFT : layout.POSE_SCALE].ravel()
        return moved.reshape(len(poses), 12) / voxel
