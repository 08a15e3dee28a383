"""Candidate poses from one level: match descriptors, grow groups of compatible matches, refine the best."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from regcli.backends.unpaired.base import Compatibility, Order
from regcli.core.arrays import Array
from regcli.core.procrustes import Model
from regcli.core.stages import Stages
from regcli.registration.unpaired.level import Level

SAME_POSE = 3.0  # voxels
_SEEDS = 2048
_REFINED = 10
_PATCH = 8  # voxels. Descriptors this near each other see the same feature, so their matches are not independent
_LOPSIDED = 3  # when one surface is this much larger, most of its matches are wrong: they vote, but seed no groups


@dataclass(frozen=True, eq=False)
class Candidate:
    pose: Array
    level: Level
    inliers: Array  # a mask of the level's matches
    agreeing: int  # how many those are
    # The same with diminishing returns within each patch, marked down steeply for clashes where there is nonplanarity.
    standing: float
    purity: float
    overlap: float

    def echoes(self, other: Candidate) -> bool:
        """Whether most of its matches are the other's too, so that it is the same pose, less well refined."""
        return (
            self.level is other.level
            and 2 * int(np.count_nonzero(self.inliers & other.inliers)) > self.agreeing
        )


class Matching:
    def __init__(self, level: Level, rng: np.random.Generator, stages: Stages) -> None:
        self.level, self._rng, self._stages, self._backend = (
            level,
            rng,
            stages,
            level.source.backend,
        )
        with stages("thin", "thinning the clouds"):
            source, target = level.surfaces
        with stages("describe", "describing the surfaces"):
            source, target = (
                level.source.describe(source.voxel),
                level.target.describe(target.voxel),
            )
        with stages("match", "matching descriptors"):
            tables = self._backend.match(source, target, *_orders(len(source), len(target), rng))
            self._matches, self._seeding = tables[0], tables[-1]
            self._patches = _patches(self._backend.host(self._matches[6:9]), _PATCH * level.voxel)
        self.counts = {
            "source_points": len(source),
            "target_points": len(target),
            "matches": self._matches.shape[1],
        }

    def candidates(self, model: Model, band: float, others: Array) -> list[Candidate]:
        """The distinct poses that the most matches agree with, and then `others`, all refined.

        Each seed tries one scale, within a factor `band` of the level's.
        """
        level = self.level
        with self._stages("group", "growing groups of matches"):
            seeds = min(self._seeding.shape[1], _SEEDS * (1 if band == 1 else 2))
            scales = np.clip(
                level.scale * band ** self._rng.uniform(-1, 1, seeds),
                model.scale_low,
                model.scale_high,
            )
            rule = Compatibility(level.voxel, 0.0 if band == 1 else 0.03)
            poses, agreeing = self._backend.propose(self._seeding, scales, rule, model)
            chosen = _distinct(level.places(poses), agreeing)
        with self._stages("verify", "checking the candidates"):
            starts = np.concatenate([poses[chosen], others])
            found = self.judged(level.roughly_refined(starts, model)) if len(starts) else []
        self.counts |= {
            "poses": len(chosen),
            "agreeing": max((one.agreeing for one in found), default=0),
        }
        return found

    def judged(self, poses: Array) -> list[Candidate]:
        inliers = self._backend.agreeing(self._matches, poses, 2 * self.level.voxel)
        _, purity, overlap, relief_purity = self.level.contact(poses)
        found = []
        for k, mask in enumerate(inliers):
            votes = np.bincount(self._patches.compress(mask))
            standing = float(np.sqrt(votes).sum() * relief_purity[k] ** 4)
            figures = int(votes.sum()), standing, float(purity[k]), float(overlap[k])
            found.append(Candidate(poses[k], self.level, mask, *figures))
        return found


def _patches(columns: Array, size: float) -> Array:
    """A small number for each point's cell."""
    x, y, z = np.floor(np.fmax(columns / np.float32(size), -1e6)).astype(np.int32)
    return ((x + 11 * y + 127 * z) & 1023).astype(np.intp)


def _orders(source: int, target: int, rng: np.random.Generator) -> Iterator[Order]:
    """All the queries; then those of the smaller surface alone, if it is far smaller."""
    smaller = (0, source) if source < target else (source, target)
    for first, count in ((0, source + target), smaller)[
        : 1 + (max(source, target) > _LOPSIDED * smaller[1])
    ]:
        step = round(count * 0.6180339887)
        while math.gcd(step, count) != 1:
            step += 1
        yield Order(first, count, step, int(rng.integers(count)))


def _distinct(places: Array, votes: Array) -> list[int]:
    """The best-voted poses, each far enough from those before it that ICP is unlikely to merge them."""
    rows, chosen = np.flatnonzero(votes > 3), list[int]()
    columns, votes = np.ascontiguousarray(places[rows].T), votes[rows]
    squares = np.einsum("ij,ij->j", columns, columns)
    while len(chosen) < min(_REFINED, len(rows)) and votes[best := votes.argmax()]:
        chosen.append(int(rows[best]))
        votes *= squares - 2 * columns[:, best] @ columns >= (2 * SAME_POSE) ** 2 - squares[best]
    return chosen
