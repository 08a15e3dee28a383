"""Clouds at several voxel sizes: a `Scan` downsamples itself on demand, and a `Level` is two scans
at one voxel size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regcli.backends.paired.base import Data
from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Grid, Later, RangeImage, ScanBackend, Surface
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array, lengths
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.registration.paired.sample import middle, one_per_stretch
from regcli.registration.unpaired.verdict import Contact
from regcli_kernels import layout

COARSE_POINTS = 4000  # in each cloud at the level of the global search
STRAY_RADIUS = 5.0  # in a scan's unit; points further out would dominate an RMS

_SAMPLE_ROWS = 1024  # or up to four times as many of a large cloud, to tell how crowded it is
_COUNTED_ROWS = 1 << 17  # occupancy is counted on this many rows at most, or up to twice as many
_FINEST_VOXEL = 2.0**-13
_RESOLVED = 0.6  # with more voxels per point than this, a voxel is smaller than the point spacing
_BASE_POINTS = 150_000
_TOO_MANY_ROWS = 2_000_000_000  # grids number their rows in 32 bits
_MOST_POINTS = 300_000  # of a large map at the voxel that a small scan asks for
_PARALLEL_ROWS = 200_000  # from here, two clouds are worth downsampling side by side
_CONTACT_POINTS = 2500  # of the smaller surface suffice to measure a contact
_SIGHT_POINTS = 2000  # of a surface suffice to tell how much of it lies in free space
# The origin is a viewpoint if much of the cloud is in view from there, and less is hidden. Even a
# real scan hides up to a third of itself, in the pixels at the edges of objects.
_LEAST_IN_VIEW = 0.28
_MOST_HIDDEN = 0.8  # of the points in view
_FURTHEST_SENSOR = 30  # in the scan's unit; from there, the whole cloud is a few pixels
# Downsampling moves an evenly sampled cloud's mean range by 3% at most, and a raw sweep's by more.
_SWEEP_FADING = 1.07
# Voxels are preferred numbers in the input's unit, which are the same in metres and in millimetres.
# A map has fewer of them, as each costs it more.
_SIZES_PER_DECADE = 24, 12
_MAP_ROWS = 50_000
_KEPT_SURFACES, _KEPT_GRIDS = 16, 4
_FREE_SPACE_COUNTS = [layout.SEEN_THROUGH, layout.IN_VIEW]
_IDENTITY = pose_rows.of([Sim3()])


class Scan:
    """A cloud about its median point.

    Lengths are in `unit`, the median distance from that point, and so are free of the input's unit.
    """

    def __init__(self, backend: ScanBackend, data: Data, keeps_grids: bool = False) -> None:
        self.backend = backend
        self.rows = len(data)
        if self.rows >= _TOO_MANY_ROWS:
            raise InputError(
                f"without pairs, a cloud must have under {_TOO_MANY_ROWS:,} points; "
                "thin or crop it first"
            )
        sample, usable_share = _usable_sample(backend, data)
        self.origin, spread = middle(sample)
        self.unit = spread or 1.0
        self.sample = (sample - self.origin) / self.unit
        self.usable = usable_share * len(data) if spread else 0.0  # estimated from the sample
        self.points, self._count_dropped = backend.load(data, self.origin, self.unit)
        self._stride = max(self.rows // _COUNTED_ROWS, 1)
        self._marked = backend.occupancy(self.points, self._stride, _FINEST_VOXEL)
        self._base: Any = None
        self._surfaces: dict[tuple[float, float], Surface] = {}
        self._sees_itself: dict[float, bool] = {}  # by voxel
        self._grids: dict[float, Grid] | None = {} if keeps_grids else None  # by cell

    def reuse(self, backend: ScanBackend) -> None:
        """For another job on the same device. What has been longest out of use is dropped."""
        self.backend = backend
        self._surfaces = dict([*self._surfaces.items()][-_KEPT_SURFACES:])
        self._sees_itself = dict([*self._sees_itself.items()][-_KEPT_SURFACES:])
        if self._grids:
            self._grids = dict([*self._grids.items()][-_KEPT_GRIDS:])

    @property
    def nbytes(self) -> int:
        """Of its larger arrays."""
        parts: list[Surface | Grid] = [*self._surfaces.values(), *(self._grids or {}).values()]
        return int(self.points.nbytes + sum(part.nbytes for part in parts))

    @property
    def to_world(self) -> Sim3:
        return Sim3(self.unit, translation=self.origin)

    @functools.cached_property
    def dropped(self) -> dict[str, int]:
        non_finite, no_return = self._count_dropped().tolist()
        return {"non_finite": non_finite, "no_return": no_return}

    def voxel_for(self, count: float) -> float:
        """The voxel that leaves about `count` points, or as many as the cloud resolves."""
        log_counts, counted = self._occupancy
        count = max(min(count, _RESOLVED * counted * self._stride), 1)
        # Beyond what the counted rows resolve, a surface's count grows with 1 / voxel^2.
        seen = min(count, _RESOLVED * counted)
        log_seen = math.log(seen)
        finer_octaves = sum(log_count >= log_seen for log_count in log_counts)
        octave = min(max(finer_octaves, 1), layout.OCTAVES - 1) - 1
        fraction = (log_counts[octave] - log_seen) / (log_counts[octave] - log_counts[octave + 1])
        return _FINEST_VOXEL * 2 ** (octave + min(fraction, 1)) * math.sqrt(seen / count)

    def count_at(self, voxel: float) -> float:
        """The inverse of `voxel_for`."""
        log_counts, counted = self._occupancy
        seen = max(voxel, self.spacing * math.sqrt(self._stride))
        position = min(max(math.log2(seen / _FINEST_VOXEL), 0), layout.OCTAVES - 1.001)
        octave = int(position)
        fraction = position - octave
        count = math.exp(log_counts[octave] * (1 - fraction) + log_counts[octave + 1] * fraction)
        return min(count * (seen / voxel) ** 2, counted * self._stride)

    def choose_voxel(self, wanted: float, smallest: float, points: float) -> float:
        """The voxel to use, where a pair wants `wanted` so as to keep about `points`."""
        voxel = self.preferred(max(wanted, smallest))
        # A small cloud has no points to spare, and its surfaces are soon made.
        return max(
            voxel, self.preferred(smallest, math.ceil) if self.rows >= _MAP_ROWS else smallest
        )

    def preferred(self, length: float, rounding: Callable[[float], int] = round) -> float:
        """A near length that other pairs ask for too, so that a cloud's surfaces serve them all."""
        sizes = _SIZES_PER_DECADE[self.rows >= _MAP_ROWS]
        return float(10 ** (rounding(sizes * math.log10(length * self.unit)) / sizes) / self.unit)

    @functools.cached_property
    def spacing(self) -> float:
        return self.voxel_for(np.inf)

    def surface(self, voxel: float, grain: float = 1.0) -> Surface:
        """Downsampled to `grain` times `voxel`, with normals at the size of `voxel`."""
        voxel = _rounded(voxel)
        surface = self._surfaces.pop((voxel, grain), None)
        if surface is None:
            surface = self.backend.surface(self._downsampled(voxel * grain), voxel)
        self._surfaces[voxel, grain] = surface  # the latest comes last
        return surface

    def search_grid(self, radius: float) -> Grid:
        """Of all the points, for searches within `radius`."""
        cell = self.preferred(radius, math.ceil)
        grids = {} if self._grids is None else self._grids
        grids[cell] = (
            grids.pop(cell) if cell in grids else self.backend.search_grid(self.points, cell)
        )
        return grids[cell]

    def describe(self, voxel: float) -> Surface:
        """The surface with its descriptors, which later calls of `surface` return too."""
        surface = self.surface(voxel)
        if surface.descriptors is None:
            descriptors, nonplanarity = self.backend.describe(surface)
            surface = replace(surface, descriptors=descriptors, nonplanarity=nonplanarity)
            self._surfaces[surface.voxel, 1.0] = surface
        return surface

    @property
    def sensor(self) -> Array:
        """The input's origin, which is where the sensor was if the cloud is in its own frame."""
        return -self.origin / self.unit

    def view(self, surface: Surface) -> RangeImage | None:
        """The range image from the input's origin, if `surface` shows that to be a viewpoint."""
        if self._image is None:
            return None
        if surface.voxel not in self._sees_itself:
            stride = _sight_stride(surface)
            (counts,) = self.backend.sight(surface, self._image, _IDENTITY, stride, surface.voxel)()
            in_view = counts[layout.IN_VIEW]
            self._sees_itself[surface.voxel] = bool(
                in_view * stride > _LEAST_IN_VIEW * len(surface)
                and counts[layout.HIDDEN] < _MOST_HIDDEN * in_view
            )
        return self._image if self._sees_itself[surface.voxel] else None

    def is_sweep(self, surface: Surface) -> bool:
        """Whether the cloud surrounds a viewpoint at its origin, or gets sparser away from there.

        Its outline and its density then travel with the sensor.
        """
        even_range = lengths(self.backend.host(surface.grid.points) - self.sensor).mean()
        raw_range = lengths(self.sample - self.sensor).mean()
        surrounds = np.linalg.norm(self.sensor) < 1 and self.view(surface) is not None
        return bool(even_range > _SWEEP_FADING * raw_range or surrounds)

    @functools.cached_property
    def _image(self) -> RangeImage | None:
        if np.linalg.norm(self.sensor) > _FURTHEST_SENSOR:
            return None
        return self.backend.render(self.points, self._stride, self.sensor)

    @functools.cached_property
    def principal_axes(self) -> Array:
        return principal_axes(self.sample)

    def crowding(self, cell: float) -> float:
        """How many points share a typical point's cell."""
        keys = np.floor(self.sample / cell) @ [1.0, np.pi * 1e3, np.e * 1e7]
        run_starts = np.flatnonzero(np.diff(np.sort(keys), prepend=np.nan, append=np.nan))
        sizes = np.diff(run_starts)
        return float(self.usable * (sizes @ (sizes - 1)) / len(keys) ** 2)

    def _downsampled(self, voxel: float) -> Any:
        """A large cloud is read once, into a base that all the coarser voxels start from."""
        if self.rows <= 4 * _BASE_POINTS or voxel < 2.5 * self.voxel_for(_BASE_POINTS):
            return self.backend.voxel_downsample(self.points, voxel)
        # Python 3.11's cached_property has one lock per class, so two scans would take turns.
        if self._base is None:
            self._base = self.backend.voxel_downsample(self.points, self.voxel_for(_BASE_POINTS))
        return self.backend.voxel_downsample(self._base, voxel)

    @functools.cached_property
    def _occupancy(self) -> tuple[list[float], float]:
        """Logs of the voxel counts by octave, strictly falling, and the distinct points counted."""
        marked = self._marked()
        # Linear counting: this undoes the collisions in each octave's bitmap.
        counts = -layout.OCTAVE_SLOTS * np.log1p(-np.maximum(marked, 1) / layout.OCTAVE_SLOTS)
        counts = np.maximum.accumulate(counts[::-1])[::-1]
        return (np.log(counts) - 1e-9 * np.arange(layout.OCTAVES)).tolist(), float(counts[0])


def principal_axes(points: Array) -> Array:
    """A 4x4 matrix P: the axes times their standard deviations, shortest first, then the mean.

    Two 3x4 transforms A and B put the points |(A - B) P| apart, as an RMS.
    """
    near = lengths(points) <= STRAY_RADIUS
    weighted = points.T * (near / np.count_nonzero(near))
    mean = weighted.sum(axis=1)
    variances, directions = np.linalg.eigh(weighted @ points - np.outer(mean, mean))
    axes = np.eye(4)
    axes[:3, :3] = directions * np.sqrt(np.maximum(variances, 0))
    axes[:3, 3] = mean
    return axes


def _rounded(voxel: float) -> float:
    """One voxel size, converted through different scans' units, differs in its last bits."""
    return float(f"{voxel:.9g}")


def _sight_stride(surface: Surface) -> int:
    return max(len(surface) // _SIGHT_POINTS, 1)


def _usable_sample(backend: ScanBackend, data: Data) -> tuple[Array, float]:
    """Some usable rows in float64, and their share of those tried."""
    rng = np.random.default_rng(0)
    tried = min(max(len(data) // 1024, _SAMPLE_ROWS), 4 * _SAMPLE_ROWS)
    while True:
        rows = backend.take(data, one_per_stretch(len(data), tried, rng)).astype(np.float64)
        sizes = np.abs(rows) @ np.ones(3)
        usable = rows.compress((sizes > 0) & (sizes < layout.HUGE), axis=0)
        if 2 * len(usable) >= _SAMPLE_ROWS or tried >= len(data):
            return usable, len(usable) / len(rows)
        tried *= 8


@dataclass(frozen=True)
class Level:
    """Two scans, downsampled to voxels of one size."""

    source: Scan
    target: Scan
    voxel: float  # in the target's unit
    scale: float  # at which the source's voxels are as large
    grain: float = 1.0  # the clouds are downsampled to this share of the voxel

    @classmethod
    def of(
        cls, source: Scan, target: Scan, scale: float, points: float, most: float = _MOST_POINTS
    ) -> Level:
        """About `points` in each cloud, and no more than `most`.

        Where the clouds' sizes differ, the smaller keeps half of `points`. Against a far larger one
        it keeps a fifth, so that its descriptors see enough to be unique there.
        """

        def voxels(count: float) -> list[float]:
            return [scale * source.voxel_for(count), target.voxel_for(count)]

        smaller, larger = sorted(voxels(points))
        fewest = points / (5 if larger > 4 * smaller else 2)
        voxel = min((smaller * larger) ** 0.5, *voxels(fewest))
        return cls(source, target, target.choose_voxel(voxel, max(voxels(most)), points), scale)

    def resized(self, voxel: float) -> Level:
        return replace(self, voxel=voxel)

    @property
    def backend(self) -> ScanBackend:
        return self.source.backend

    @property
    def surfaces(self) -> tuple[Surface, Surface]:
        def source() -> Surface:
            return self.source.surface(self.voxel / self.scale, self.grain)

        def target() -> Surface:
            return self.target.surface(self.voxel, self.grain)

        if min(self.source.rows, self.target.rows) < _PARALLEL_ROWS:
            return source(), target()
        return self.backend.side_by_side(source, target)

    @functools.cached_property
    def counts(self) -> tuple[float, float]:
        """About how many points the surfaces have, without making them."""
        return self.source.count_at(self.voxel / self.scale), self.target.count_at(self.voxel)

    def contacts(self, poses: Sequence[Pose]) -> list[Contact]:
        """How the surfaces meet under each pose, measured both ways."""
        source, target = self.surfaces
        smaller = max(min(len(source), len(target)), 1)
        stride = max(smaller // _CONTACT_POINTS, 1)
        rows = pose_rows.stack(poses)
        queued = self.backend.contact(source, target, rows, stride)
        backward = self.backend.contact(target, source, pose_rows.inverse(rows), stride)()
        forward = queued()
        _, hits, conflicts = (forward + backward).T
        covered = np.minimum(forward[:, layout.COVERED], backward[:, layout.COVERED])
        columns = (
            hits * stride / (2 * smaller),
            hits / np.maximum(hits + conflicts, 1),
            np.minimum(covered * stride / smaller, 1),
        )
        return [Contact(*figures) for figures in np.transpose(columns).tolist()]

    def contact(self, pose: Pose) -> Contact:
        return self.contacts([pose])[0]

    def free_space(self, poses: Sequence[Pose]) -> Later | None:
        """For each pose: the points that the other cloud's sensor saw through, and all that it had
        in view. Both clouds count, if they have viewpoints. None if neither has."""
        source, target = self.surfaces
        rows = pose_rows.stack(poses)
        counts = []
        ways = (source, target, self.target, False), (target, source, self.source, True)
        for moving, seen, scan, backward in ways:
            image = scan.view(seen)
            if image:
                moves = pose_rows.inverse(rows) if backward else rows
                stride = _sight_stride(moving)
                counts.append(self.backend.sight(moving, image, moves, stride, seen.voxel))
        if not counts:
            return None
        return lambda: np.add.reduce([one() for one in counts])[:, _FREE_SPACE_COUNTS]

    @property
    def sweeps(self) -> int:
        """How many of the two clouds are a sensor's sweep in its own frame."""
        source, target = self.surfaces
        return self.source.is_sweep(source) + self.target.is_sweep(target)

    def embed(self, poses: Array) -> Array:
        """A vector per packed pose. Two differ by how far apart they put the smaller cloud, as an
        RMS in voxels."""
        source_count, target_count = self.counts
        if source_count <= target_count:
            return pose_rows.times(poses, self.source.principal_axes) / self.voxel
        moved = pose_rows.times(pose_rows.inverse(poses), self.target.principal_axes)
        return moved / (self.voxel / self.scale)

    def distance(self, one: Pose, other: Pose) -> float:
        """How far apart two poses put the smaller cloud, as an RMS in voxels."""
        first, second = self.embed(pose_rows.stack([one, other]))
        return float(np.linalg.norm(first - second))
