"""A seeded sample of usable pairs, small enough to search and judge on the host."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regcli.backends.paired.base import PairBackend, classify
from regcli.core.arrays import Array, blocks, lengths, working_type
from regcli.core.sim3 import Sim3
from regcli_kernels import layout

SMALL_SET = 100  # in a set this small, a lone (0, 0, 0) is a control point and not a missing return
_ALWAYS_KEPT = 32  # rows that survive thinning by weight, however uneven the weights
_REPEATS_KEPT = 4  # rows that may share one point


@dataclass(frozen=True)
class Sample:
    """Pairs in random order, each cloud about its own origin."""

    source: Array
    target: Array
    weights: Array
    source_origin: Array
    target_origin: Array
    source_rounding: float  # how far the number format alone may have moved a point
    target_rounding: float
    spread: float  # the target's median radius

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: Array | slice) -> Sample:
        return replace(
            self, source=self.source[rows], target=self.target[rows], weights=self.weights[rows]
        )

    def residuals(self, transform: Sim3) -> Array:
        return lengths(transform.apply(self.source) - self.target)

    def rounding(self, scale: Array | float) -> Array:
        """The residual that an exact fit can still have."""
        return np.asarray(self.target_rounding + scale * self.source_rounding)

    def to_world(self, transform: Sim3) -> Sim3:
        return (
            Sim3(translation=self.target_origin) @ transform @ Sim3(translation=-self.source_origin)
        )

    def from_world(self, transform: Sim3) -> Sim3:
        return (
            Sim3(translation=-self.target_origin) @ transform @ Sim3(translation=self.source_origin)
        )

    def mirrored(self, axis: int) -> Sample:
        return replace(self, source=self.source * np.where(np.arange(3) == axis, -1, 1))


def find_holes(backend: PairBackend) -> tuple[bool, bool]:
    if len(backend.pairs) > SMALL_SET:
        return True, True
    source, target, _ = backend.take(slice(None))
    return bool((~source.any(axis=1)).sum() > 1), bool((~target.any(axis=1)).sum() > 1)


def draw(backend: PairBackend, size: int, rng: np.random.Generator) -> Sample:
    """Up to `size` usable rows. Heavy rows are likelier, and copies of a row count once."""
    source, target, weights = _usable_rows(backend, size, rng)
    keep = _by_weight(weights, rng)[:size]
    keep = keep[_few_repeats(source[keep], target[keep])]
    source, target, weights = source[keep], target[keep], weights[keep]
    source_origin, source_spread = middle(source)
    target_origin, spread = middle(target)
    return Sample(
        source - source_origin,
        target - target_origin,
        weights / weights.max(initial=np.finfo(float).tiny),
        source_origin,
        target_origin,
        _rounding(backend.pairs.source.dtype, source_origin, source_spread),
        _rounding(backend.pairs.target.dtype, target_origin, spread),
        spread,
    )


def one_per_stretch(count: int, stretches: int, rng: np.random.Generator) -> Array:
    """A random row from each of up to this many equal stretches."""
    stretches = min(stretches, count)
    edges = np.arange(stretches + 1) * count // max(stretches, 1)
    return rng.integers(edges[:-1], edges[1:])


def _usable_rows(backend: PairBackend, size: int, rng: np.random.Generator) -> list[Array]:
    """Rows from all over the input; from shorter stretches while too few are usable."""
    count, tried = len(backend.pairs), size + size // 2
    while True:
        tried = min(tried, count)
        rows = one_per_stretch(count, tried, rng)
        found = [backend.take(slice(0))]
        for some in blocks(tried, 1 << 18):
            source, target, weights = backend.take(rows[some])
            used = classify(source, target, weights, backend.holes) == layout.USED
            found.append((source[used], target[used], weights[used]))
        usable = [np.concatenate(parts) for parts in zip(*found, strict=True)]
        if 2 * len(usable[0]) >= size or tried == count:
            return usable
        tried *= 8


def _by_weight(weights: Array, rng: np.random.Generator) -> Array:
    """A random order. Rows under a quarter of the typical weight drop out, the likelier the lighter they are."""
    order = rng.permutation(len(weights))
    if len(weights) <= _ALWAYS_KEPT:
        return order
    share = weights[order] / weights.max()
    luck = share / (1 - rng.random(len(share)))
    bar = min((share @ share) / share.sum() / 4, np.partition(luck, -_ALWAYS_KEPT)[-_ALWAYS_KEPT])
    return order[luck >= bar]


def _few_repeats(source: Array, target: Array) -> Array:
    """A mask. Rows with a fill value, or from a sensor at rest, agree with each other but are no evidence."""
    source_keys, target_keys = _keys(source), _keys(target)
    if (
        max(
            (source_rank := _rank(source_keys)).max(initial=0),
            (target_rank := _rank(target_keys)).max(initial=0),
        )
        == 0
    ):
        return np.ones(len(source), bool)
    first = _rank(source_keys * np.uint64(31) + target_keys) == 0
    return first & (source_rank < _REPEATS_KEPT) & (target_rank < _REPEATS_KEPT)


def _keys(points: Array) -> Array:
    bits = (points + 0.0).view(np.uint64)
    return (bits ^ (bits >> np.uint64(29))) @ np.array(
        [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], "u8"
    )


def _rank(keys: Array) -> Array:
    """How many equal keys come before each."""
    rank = np.zeros(len(keys), np.intp)
    if (np.diff(ordered := np.sort(keys)) == 0).any():
        rank[np.argsort(keys, kind="stable")] = np.arange(len(keys)) - np.searchsorted(
            ordered, ordered
        )
    return rank


def middle(points: Array) -> tuple[Array, float]:
    """The median point and the median distance from it, which sky pixels do not move."""
    if len(points) == 0:
        return np.zeros(3), 0.0
    half = len(points) // 2
    origin = np.partition(points, half, axis=0)[half]
    radii = lengths(points - origin)
    return origin, float(np.partition(radii, half)[half] or radii.max())


def _rounding(dtype: np.dtype[np.generic], origin: Array, spread: float) -> float:
    stored = dtype if dtype.kind == "f" else working_type(np.dtype(float))
    step = float(np.finfo(stored.str).eps)
    return float(step * (np.linalg.norm(origin) + 4 * spread) + 1e-12 * spread)
