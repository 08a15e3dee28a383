"""A seeded sample of usable pairs, small enough to search and judge on the host."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regcli.backends.paired.base import Holes, PairBackend, classify
from regcli.core.arrays import Array, blocks, lengths, working_type
from regcli.core.sim3 import Sim3
from regcli_kernels import layout

SMALL_SET = 100  # in a set this small, a lone (0, 0, 0) is a control point and not a missing return
_ALWAYS_KEPT = 32  # rows that survive the draw by weight, however uneven the weights
_REPEATS_KEPT = 4  # rows that may share one point
_HASH_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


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

    def wrong_targets(self, shifts: int) -> Array:
        """(shifts, rows, 3): the targets rolled by 1, 2 and so on, which pairs them at random."""
        rows = np.arange(len(self)) + np.arange(1, shifts + 1)[:, None]
        return self.target[rows % len(self)]

    def to_world(self, transform: Sim3) -> Sim3:
        centred = Sim3(translation=-self.source_origin)
        return Sim3(translation=self.target_origin) @ transform @ centred

    def from_world(self, transform: Sim3) -> Sim3:
        uncentred = Sim3(translation=self.source_origin)
        return Sim3(translation=-self.target_origin) @ transform @ uncentred

    def mirrored(self, axis: int) -> Sample:
        return replace(self, source=self.source * np.where(np.arange(3) == axis, -1, 1))


def find_holes(backend: PairBackend) -> Holes:
    """Whether (0, 0, 0) means "no return" in the source, and in the target."""
    if len(backend.pairs) > SMALL_SET:
        return True, True
    source, target, _ = backend.take(slice(None))
    source_zeros = int((~source.any(axis=1)).sum())
    target_zeros = int((~target.any(axis=1)).sum())
    return source_zeros > 1, target_zeros > 1


def draw(backend: PairBackend, size: int, rng: np.random.Generator) -> Sample:
    """Up to `size` usable rows. Heavy rows are likelier, and copies of a row count once."""
    source, target, weights = _usable_rows(backend, size, rng)
    keep = _by_weight(weights, rng)[:size]
    keep = keep[_few_repeats(source[keep], target[keep])]
    source, target, weights = source[keep], target[keep], weights[keep]
    source_origin, source_spread = middle(source)
    target_origin, target_spread = middle(target)
    return Sample(
        source=source - source_origin,
        target=target - target_origin,
        weights=weights / weights.max(initial=np.finfo(float).tiny),
        source_origin=source_origin,
        target_origin=target_origin,
        source_rounding=_rounding(backend.pairs.source.dtype, source_origin, source_spread),
        target_rounding=_rounding(backend.pairs.target.dtype, target_origin, target_spread),
        spread=target_spread,
    )


def one_per_stretch(count: int, stretches: int, rng: np.random.Generator) -> Array:
    """Stratified sampling: a random row from each of up to this many equal stretches."""
    stretches = min(stretches, count)
    edges = np.arange(stretches + 1) * count // max(stretches, 1)
    return rng.integers(edges[:-1], edges[1:])


def middle(points: Array) -> tuple[Array, float]:
    """The median point and the median distance from it, which sky pixels do not move."""
    if len(points) == 0:
        return np.zeros(3), 0.0
    half = len(points) // 2
    origin = np.partition(points, half, axis=0)[half]
    radii = lengths(points - origin)
    return origin, float(np.partition(radii, half)[half] or radii.max())


def _usable_rows(backend: PairBackend, size: int, rng: np.random.Generator) -> list[Array]:
    """Rows from all over the input. More are tried while too few are usable."""
    count = len(backend.pairs)
    tried = size + size // 2
    while True:
        tried = min(tried, count)
        rows = one_per_stretch(count, tried, rng)
        found = [backend.take(slice(0))]
        for block in blocks(tried, 1 << 18):
            source, target, weights = backend.take(rows[block])
            used = classify(source, target, weights, backend.holes) == layout.USED
            found.append((source[used], target[used], weights[used]))
        usable = [np.concatenate(parts) for parts in zip(*found, strict=True)]
        if 2 * len(usable[0]) >= size or tried == count:
            return usable
        tried *= 8


def _by_weight(weights: Array, rng: np.random.Generator) -> Array:
    """Priority sampling: a random order, without some rows under a quarter of the typical weight.

    The lighter such a row, the likelier it drops out.
    """
    order = rng.permutation(len(weights))
    if len(weights) <= _ALWAYS_KEPT:
        return order
    share = weights[order] / weights.max()
    priority = share / (1 - rng.random(len(share)))
    typical = (share @ share) / share.sum()
    least = min(typical / 4, np.partition(priority, -_ALWAYS_KEPT)[-_ALWAYS_KEPT])
    return order[priority >= least]


def _few_repeats(source: Array, target: Array) -> Array:
    """A mask. Rows with a fill value, or from a sensor at rest, agree but are no evidence."""
    source_keys, target_keys = _hashes(source), _hashes(target)
    source_repeats, target_repeats = _earlier_copies(source_keys), _earlier_copies(target_keys)
    if not (source_repeats.any() or target_repeats.any()):
        return np.ones(len(source), bool)
    first = _earlier_copies(source_keys * np.uint64(31) + target_keys) == 0
    return first & (source_repeats < _REPEATS_KEPT) & (target_repeats < _REPEATS_KEPT)


def _hashes(points: Array) -> Array:
    bits = (points + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
    return (bits ^ (bits >> np.uint64(29))) @ _HASH_FACTORS


def _earlier_copies(keys: Array) -> Array:
    """How many equal keys come before each."""
    copies = np.zeros(len(keys), np.intp)
    ordered = np.sort(keys)
    if (np.diff(ordered) == 0).any():
        place_in_run = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
        copies[np.argsort(keys, kind="stable")] = place_in_run
    return copies


def _rounding(dtype: np.dtype[np.generic], origin: Array, spread: float) -> float:
    stored = dtype if dtype.kind == "f" else working_type(np.dtype(float))
    step = float(np.finfo(stored.str).eps)
    return float(step * (np.linalg.norm(origin) + 4 * spread) + 1e-12 * spread)
