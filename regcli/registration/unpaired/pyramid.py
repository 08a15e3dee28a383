"""A cloud without pairs, made ready: centred, in a unit of its own, and thinned on demand."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from regcli.backends.paired.base import Data
from regcli.backends.unpaired.base import ScanBackend, Surface
from regcli.core.arrays import Array, lengths
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.registration.paired.sample import middle, one_per_stretch
from regcli_kernels import layout

_SAMPLE_ROWS = 1024  # or up to four times as many of a large cloud, to tell how crowded it is
_COUNTED_ROWS = 1 << 17  # occupancy is counted on this many rows at most, or up to twice as many
_FINEST_VOXEL = 2.0**-13
_RESOLVED = (
    0.6  # with more voxels per point than this, a voxel is smaller than the gaps between points
)
_BASE_POINTS = 150_000
_TOO_MANY_ROWS = 2_000_000_000  # grids number their rows in 32 bits


class Scan:
    """Lengths are in `unit`, the median distance from the median point, and so are free of the input's unit."""

    def __init__(self, backend: ScanBackend, data: Data) -> None:
        self.backend, self.rows = backend, len(data)
        if self.rows >= _TOO_MANY_ROWS:
            raise InputError(
                f"without pairs, a cloud must have under {_TOO_MANY_ROWS:,} points; thin or crop it first"
            )
        sample, usable_share = _usable_sample(backend, data)
        self.origin, spread = middle(sample)
        self.unit = spread or 1.0
        self.sample = (sample - self.origin) / self.unit
        self.usable = (
            usable_share * len(data) if spread else 0.0
        )  # an estimate, above `_SAMPLE_ROWS`
        self.points, self._left_out = backend.load(data, self.origin, self.unit)
        self._stride = max(self.rows // _COUNTED_ROWS, 1)
        self._base: Any = None
        self._surfaces: dict[tuple[float, float], Surface] = {}

    @property
    def to_world(self) -> Sim3:
        return Sim3(self.unit, translation=self.origin)

    def dropped(self) -> dict[str, int]:
        return dict(zip(("non_finite", "no_return"), self._left_out().tolist(), strict=True))

    def voxel_for(self, count: float) -> float:
        """The voxel that leaves about `count` points, or as many as the cloud resolves."""
        log_counts, counted = self._occupancy
        count = max(min(count, _RESOLVED * counted * self._stride), 1)
        seen = min(count, _RESOLVED * counted)
        log_seen = math.log(seen)
        octave = min(max(sum(log >= log_seen for log in log_counts), 1), layout.OCTAVES - 1) - 1
        beyond = (log_counts[octave] - log_seen) / (log_counts[octave] - log_counts[octave + 1])
        return _FINEST_VOXEL * 2 ** (octave + min(beyond, 1)) * math.sqrt(seen / count)

    def settled(self, voxel: float, least: float, points: float) -> float:
        """The voxel to use, where a pair asks for `voxel` so as to keep about `points`."""
        return max(voxel, least)

    def count_at(self, voxel: float) -> float:
        """The inverse of `voxel_for`."""
        log_counts, counted = self._occupancy
        seen = max(voxel, self.spacing * math.sqrt(self._stride))
        octave, beyond = divmod(
            min(max(math.log2(seen / _FINEST_VOXEL), 0), layout.OCTAVES - 1.001), 1
        )
        count = math.exp(
            log_counts[int(octave)] * (1 - beyond) + log_counts[int(octave) + 1] * beyond
        )
        return min(count * (seen / voxel) ** 2, counted * self._stride)

    @functools.cached_property
    def spacing(self) -> float:
        return self.voxel_for(np.inf)

    def surface(self, voxel: float, grain: float = 1.0) -> Surface:
        """Thinned to `grain` times `voxel`."""
        if (key := (voxel, grain)) not in self._surfaces:
            self._surfaces[key] = self.backend.surface(self._thinned(voxel * grain), voxel)
        return self._surfaces[key]

    def describe(self, voxel: float) -> Surface:
        """From now on, `surface` has its descriptors too."""
        if (surface := self.surface(voxel)).descriptors is None:
            descriptors, nonplanarity = self.backend.describe(surface)
            self._surfaces[voxel, 1.0] = replace(
                surface, descriptors=descriptors, nonplanarity=nonplanarity
            )
        return self.surface(voxel)

    @functools.cached_property
    def anchors(self) -> Array:
        """(4, 4) columns such that |(A - B) anchors| is how far apart two 3x4 transforms put the points, as an RMS."""
        near = lengths(self.sample) <= 5
        weighted = self.sample.T * (near / np.count_nonzero(near))
        mean = weighted.sum(axis=1)
        values, vectors = np.linalg.eigh(weighted @ self.sample - np.outer(mean, mean))
        anchors = np.eye(4)
        anchors[:3, :3], anchors[:3, 3] = vectors * np.sqrt(np.maximum(values, 0)), mean
        return anchors

    def crowding(self, cell: float) -> float:
        """How many points share a typical point's cell."""
        keys = np.floor(self.sample / cell) @ [1.0, np.pi * 1e3, np.e * 1e7]
        sizes = np.diff(np.flatnonzero(np.diff(np.sort(keys), prepend=np.nan, append=np.nan)))
        return float(self.usable * (sizes @ (sizes - 1)) / len(keys) ** 2)

    def _thinned(self, voxel: float) -> Any:
        """A large cloud is read once, into a base that all the coarser voxels start from."""
        if self.rows <= 4 * _BASE_POINTS or voxel < 2.5 * self.voxel_for(_BASE_POINTS):
            return self.backend.voxel_downsample(self.points, voxel)
        if (
            self._base is None
        ):  # not a cached property, which in Python 3.11 would make two scans wait for each other
            self._base = self.backend.voxel_downsample(self.points, self.voxel_for(_BASE_POINTS))
        return self.backend.voxel_downsample(self._base, voxel)

    @functools.cached_property
    def _occupancy(self) -> tuple[list[float], float]:
        """Logs of the voxel counts by octave, strictly falling; and how many distinct points were counted."""
        marked = self.backend.occupancy(self.points, self._stride, _FINEST_VOXEL)
        counts = -layout.OCTAVE_SLOTS * np.log1p(
            -np.maximum(marked, 1) / layout.OCTAVE_SLOTS
        )  # undo the collisions
        counts = np.maximum.accumulate(counts[::-1])[::-1]
        return (np.log(counts) - 1e-9 * np.arange(layout.OCTAVES)).tolist(), float(counts[0])


def _usable_sample(backend: ScanBackend, data: Data) -> tuple[Array, float]:
    """Some usable rows in float64, and their share of those tried."""
    rng, tried = (
        np.random.default_rng(0),
        min(max(len(data) // 1024, _SAMPLE_ROWS), 4 * _SAMPLE_ROWS),
    )
    while True:
        rows = backend.take(data, one_per_stretch(len(data), tried, rng)).astype(np.float64)
        sizes = np.abs(rows) @ np.ones(3)
        usable = rows.compress((sizes > 0) & (sizes < layout.HUGE), axis=0)
        if 2 * len(usable) >= _SAMPLE_ROWS or tried >= len(data):
            return usable, len(usable) / len(rows)
        tried *= 8
