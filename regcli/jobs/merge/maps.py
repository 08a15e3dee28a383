"""A group of scans as a map to draw, from a sample of the scans and of their points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3
from regcli.report.content import bulk, robust_bounds
from regcli.report.views import sampling, upright
from regcli.report.views.shaded import TURBO, VIRIDIS, Camera, Layer, Scale, Shaded
from regcli.report.views.surfels import Surfels
from regcli.report.views.top import Top

_INK = "#1c2128"
_MAX_SURFELS = 110_000
_FEW_SCANS = 16  # with more, a colour for each scan shows less than the height does
_SENSOR_REACH = 3.0  # a scan's origin is its sensor if it is within this many radii of its centre


def spaced(scans: Sequence[int], poses: Sequence[Sim3], most: int) -> list[int]:
    """At most `most` of the scans, spread along the path, so that a long stop takes few."""
    if len(scans) <= most:
        return list(scans)
    steps = lengths(np.diff([poses[scan].translation for scan in scans], axis=0))
    progress = np.append(0, np.cumsum(steps + 0.1 * (steps.mean() or 1.0)))
    rows = np.searchsorted(progress, np.linspace(0, progress[-1], most))
    return [scans[row] for row in np.unique(rows)]


def thinned(points: Array, most: int) -> Array:
    points = points[sampling.random_rows(points, 4 * most)].astype(np.float64)
    return points[sampling.even_rows(points, most)]


@dataclass(frozen=True, eq=False)
class GroupMap:
    scans: Sequence[int]
    poses: Sequence[Sim3]  # of all the merge's scans, each onto the first of its group
    samples: dict[int, Array]  # of some of `scans`, ascending, in their own frames; none is empty

    @cached_property
    def _placed(self) -> Array:
        return np.vstack([self.poses[scan].apply(points) for scan, points in self.samples.items()])

    @cached_property
    def _surface(self) -> tuple[Surfels, Array]:
        """An even sample of the map, and the scan that each surfel is from."""
        rows = sampling.random_rows(self._placed, 4 * _MAX_SURFELS)
        rows = rows[sampling.even_rows(self._placed[rows], _MAX_SURFELS)]
        owners = np.repeat(list(self.samples), [len(points) for points in self.samples.values()])
        return Surfels.of(self._placed[rows]), owners[rows]

    @cached_property
    def _centres(self) -> Array:
        return np.array([np.median(points, axis=0) for points in self.samples.values()])

    @cached_property
    def radius(self) -> float:
        """A typical scan's, in the map's unit."""
        pairs = zip(self.samples.items(), self._centres, strict=True)
        radii = [
            self.poses[scan].scale * np.quantile(lengths(points - centre), 0.75)
            for (scan, points), centre in pairs
        ]
        return float(np.median(radii))

    @cached_property
    def has_sensors(self) -> bool:
        """Whether the scans' origins tell where they were taken.

        They do not in map coordinates, nor on a turntable, where they all coincide.
        """
        poses = [self.poses[scan] for scan in self.samples]
        origins = np.array([pose.translation for pose in poses])
        centres = np.array([pose.apply(c) for pose, c in zip(poses, self._centres, strict=True)])
        near = np.median(lengths(centres - origins)) < _SENSOR_REACH * self.radius
        return bool(near and lengths(origins.std(axis=0)) >= 0.25 * lengths(centres.std(axis=0)))

    @cached_property
    def frame(self) -> upright.Frame:
        poses = [self.poses[scan] for scan in self.samples]
        ups = np.array([upright.guess(points) for points in self.samples.values()])
        surfels = self._surface[0]
        return upright.Frame.of(
            upright.of_map(surfels, poses, ups, self.has_sensors), surfels.points
        )

    def places(self, poses: Sequence[Sim3 | None]) -> Array:
        """Where `poses` put the group's sensors, or else its scans' centres; NaN without a pose.

        The first scan that has a pose is held where the map has it.
        """
        marks = np.zeros((len(self.scans), 3))
        if not self.has_sensors:
            sampled = list(self.samples)
            marks = np.column_stack([np.interp(self.scans, sampled, x) for x in self._centres.T])
        found = np.full_like(marks, np.nan)
        onto = None
        for row, scan in enumerate(self.scans):
            if pose := poses[scan]:
                onto = onto or self.frame.from_world @ self.poses[scan] @ pose.inverse()
                found[row] = onto.apply(pose.apply(marks[row]))
        return found

    def top(self, pixels: int) -> Top:
        points = self.frame.from_world.apply(self._placed)
        low, high = robust_bounds(points[:: len(points) // 100_000 + 1])
        path = self.places(self.poses)
        low, high = np.minimum(low, path.min(axis=0)), np.maximum(high, path.max(axis=0))
        return Top.of([(points, _INK)], low, high, pixels)

    @cached_property
    def shaded(self) -> Shaded:
        surfels, owners = self._surface
        heights = self.frame.from_world.apply(surfels.points)[:, 2]
        low, high = np.quantile(heights[bulk(surfels.points)], [0.02, 0.98])
        labels = [f"{height:.3g}" for height in np.linspace(low, high, 5)]
        by_height = Scale(self.frame.labels[2], VIRIDIS[2:], low, high, labels)
        named = self.scans if len(self.scans) <= len(TURBO) else [self.scans[0], self.scans[-1]]
        by_scan = Scale("scan", TURBO, 0, len(self.scans) - 1, list(map(str, named)))
        owners = np.searchsorted(self.scans, owners)
        looks = {
            name: [Layer("map", surfels, self.frame.from_world, scale, scale.codes(values))]
            for name, scale, values in (
                ("by scan", by_scan, owners),
                ("by height", by_height, heights),
            )
        }
        if len(self.scans) > _FEW_SCANS:
            looks = dict(reversed(looks.items()))
        return Shaded(Camera.on(looks["by scan"]), looks)
