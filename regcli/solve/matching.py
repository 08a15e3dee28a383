"""Candidate poses from one level: match descriptors, grow groups of compatible matches, refine the best."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from regcli.backends.scans import Compatibility, Order
from regcli.core.arrays import Array, lengths
from regcli.core.procrustes import Model
from regcli.core.stages import Stages
from regcli.solve.level import Level

SAME_POSE = 3.0  # voxels
_SEEDS = 2048
_REFINED = 10
_LOPSIDED = 3  # when one surface is this much larger, most of its points have no true match, and it asks for none


@dataclass(frozen=True, eq=False)
class Candidate:
    pose: Array
    level: Level
    inliers: Array  # a mask of the level's matches
    agreeing: int  # how many those are
    purity: float
    overlap: float

    @property
    def standing(self) -> float:
        """Agreeing matches, marked down steeply for surfaces that pass close by each other without meeting."""
        return self.agreeing * self.purity**4

    def echoes(self, other: Candidate) -> bool:
        """Whether most of its matches are the other's too, so that it is the same pose, less well refined."""
        return self.level is other.level and 2 * np.count_nonzero(self.inliers & other.inliers) > self.agreeing


class Matching:
    def __init__(self, level: Level, rng: np.random.Generator, stages: Stages) -> None:
        self.level, self._rng, self._stages, self._backend = level, rng, stages, level.source.backend
        with stages("thin", "thinning the clouds"):
            source, target = level.surfaces
        with stages("describe", "describing the surfaces"):
            descriptors = level.source.descriptors(source.voxel), level.target.descriptors(target.voxel)
        with stages("match", "matching descriptors"):
            self._order = _order(len(source), len(target), rng)
            self._matches = self._backend.match(source, target, descriptors, self._order)
        self.counts = {"source_points": len(source), "target_points": len(target), "matches": self._order.count}

    def candidates(self, model: Model, band: float, others: Array) -> list[Candidate]:
        """The distinct poses that the most matches agree with, and then `others`, all refined.

        Each seed tries one scale, within a factor `band` of the level's.
        """
        level = self.level
        with self._stages("group", "growing groups of matches"):
            seeds = min(self._order.count, _SEEDS * (1 if band == 1 else 2))
            scales = np.clip(level.scale * band ** self._rng.uniform(-1, 1, seeds), model.scale_low, model.scale_high)
            rule = Compatibility(level.voxel, 0.0 if band == 1 else 0.03)
            poses, agreeing = self._backend.propose(self._matches, scales, rule, model)
            chosen = _distinct(level.places(poses), agreeing)
        with self._stages("verify", "checking the candidates"):
            starts = np.concatenate([poses[chosen], others])
            found = self.judged(level.roughly_refined(starts, model)) if len(starts) else []
        self.counts |= {"poses": len(chosen), "agreeing": max((one.agreeing for one in found), default=0)}
        return found

    def judged(self, poses: Array) -> list[Candidate]:
        inliers = self._backend.agreeing(self._matches, poses, 2 * self.level.voxel)
        _, purity, overlap = self.level.contact(poses)
        figures = zip(
            poses, inliers, np.count_nonzero(inliers, axis=1).tolist(), purity.tolist(), overlap.tolist(), strict=True
        )
        return [Candidate(pose, self.level, *rest) for pose, *rest in figures]


def _order(source: int, target: int, rng: np.random.Generator) -> Order:
    first = source if source > _LOPSIDED * target else 0
    count = (source if target > _LOPSIDED * source else source + target) - first
    step = round(count * 0.6180339887)
    while math.gcd(step, count) != 1:
        step += 1
    return Order(first, count, step, int(rng.integers(count)))


def _distinct(places: Array, votes: Array) -> list[int]:
    """The best-voted poses, each far enough from those before it that ICP is unlikely to merge them."""
    votes, chosen = votes.copy(), list[int]()
    while len(chosen) < _REFINED and votes[best := int(votes.argmax())] > 3:
        chosen.append(best)
        votes[lengths(places - places[best]) < 2 * SAME_POSE] = 0
    return chosen
