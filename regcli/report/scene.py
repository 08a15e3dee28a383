"""The points that a picture shows: a sample of each cloud, before and after, in float32 about a nearby origin."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3

MOST_POINTS = 30_000  # of each cloud

_HUGE = 1e30
_STRAY = 0.02  # of the points, at each end of an axis, have no say in the framing
_FAR = 4.0  # clouds further apart than this many of their sizes would be two dots


@dataclass(frozen=True)
class View:
    """Coordinates are about `origin`, since a GPU's float32 would round map coordinates to decimetres."""

    source: Array
    target: Array
    origin: Array
    low: Array
    high: Array
    nearer: str = ""  # says so if the source is not drawn where it lies

    @classmethod
    def of(cls, source: Array, target: Array) -> View:
        (source_low, source_high), (low, high), nearer = frame(source), frame(target), ""
        size = max((source_high - source_low).max(), (high - low).max())
        gap = (source_low + source_high - low - high) / 2
        if 0 < _FAR * size < (distance := float(lengths(gap))):
            shift = gap * (size / distance - 1)
            source, source_low, source_high = (
                source + shift,
                source_low + shift,
                source_high + shift,
            )
            nearer = f"The source lies {distance:,.7g} away, and is drawn nearer."
        low, high = np.minimum(low, source_low), np.maximum(high, source_high)
        size = float((high - low).max()) or 1.0
        middle, half = (low + high) / 2, np.maximum(high - low, 0.1 * size) / 2
        step = 10.0 ** math.floor(math.log10(size))
        origin = np.where(np.abs(middle) > 20 * size, np.round(middle / step) * step, 0.0)
        with np.errstate(over="ignore"):
            source, target = ((points - origin).astype(np.float32) for points in (source, target))
        return cls(source, target, origin, middle - origin - half, middle - origin + half, nearer)

    @property
    def axes(self) -> list[str]:
        return [
            f"{name} {'-' if offset > 0 else '+'} {abs(offset):.15g}" if offset else name
            for name, offset in zip("xyz", self.origin, strict=True)
        ]

    @property
    def proportions(self) -> Array:
        return (self.high - self.low) / (self.high - self.low).max()

    @property
    def note(self) -> str:
        hidden = sum(np.count_nonzero(~self.shows(points)) for points in (self.source, self.target))
        return f"{self.nearer} {f'Points beyond the axes: {hidden:,}.' if hidden else ''}".strip()

    def shows(self, points: Array) -> Array:
        return np.asarray(((points >= self.low) & (points <= self.high)).all(axis=1))


@dataclass(frozen=True)
class Scene:
    transform: Sim3 | None
    before: View
    after: View | None
    residuals: Array  # of the source's sample; NaN where there is none
    rows: tuple[int, int]  # of the whole clouds

    @classmethod
    def of(
        cls, source: Array, target: Array, transform: Sim3 | None, residuals: Array | None
    ) -> Scene:
        rows = _sample(source)
        points, fixed = source[rows].astype(np.float64), target[_sample(target)].astype(np.float64)
        return cls(
            transform,
            View.of(points, fixed),
            View.of(transform.apply(points), fixed) if transform else None,
            np.full(len(rows), np.nan, np.float32)
            if residuals is None
            else residuals[rows].astype(np.float32),
            (len(source), len(target)),
        )


def drawable(points: Array) -> Array:
    """Finite rows, without the (0, 0, 0) that sensors write for no return. A single one is taken for a point."""
    sizes = np.abs(points.astype(np.float64)).max(axis=1)
    return (sizes < _HUGE) & ((sizes > 0) | (np.count_nonzero(sizes == 0) == 1))


def frame(points: Array) -> tuple[Array, Array]:
    """A box around the points, less a few that lie far out."""
    if len(points) == 0:
        return np.zeros(3), np.zeros(3)
    low, high = np.quantile(points, [_STRAY, 1 - _STRAY], axis=0, method="nearest")
    size = (high - low).max()
    near = points[((points >= low - size / 4) & (points <= high + size / 4)).all(axis=1)]
    return near.min(axis=0) - size / 50, near.max(axis=0) + size / 50


def _sample(points: Array) -> Array:
    """Random rows, since a fixed stride would fall in step with a sensor's rings or an image's columns."""
    rng, tried = np.random.default_rng(0), MOST_POINTS
    while True:
        rows = np.sort(rng.choice(len(points), min(tried, len(points)), replace=False))
        rows = rows[drawable(points[rows])]
        if 2 * len(rows) >= MOST_POINTS or tried >= len(points):
            return np.sort(rng.permutation(rows)[:MOST_POINTS])
        tried *= 4
