"""Descriptor correspondences at one level, the poses that they propose, and how they score one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Compatibility, Order
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array
from regcli.core.procrustes import Model
from regcli.core.stages import Stages
from regcli.registration.unpaired import icp, verdict
from regcli.registration.unpaired.pyramid import Level

_SEEDS = 2048
_REFINED = 10  # proposals that go through ICP
_SCALE_SLACK = 0.03  # a seed's guess at a free scale may be this far off
# When one surface is this much larger, most of its correspondences are wrong. They still vote,
# but seed no groups.
_LOPSIDED = 3
_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A pose, and the evidence for it at one level."""

    pose: Pose
    level: Level
    inliers: Array  # a mask of the level's correspondences
    inlier_count: int
    score: float
    contact: verdict.Contact

    def duplicates(self, other: Hypothesis) -> bool:
        """Whether most of its inliers are the other's too: the same pose, less well refined."""
        if self.level is not other.level:
            return False
        return 2 * int(np.count_nonzero(self.inliers & other.inliers)) > self.inlier_count


class Correspondences:
    """Each point of either surface, paired with the other's point of the nearest descriptor."""

    def __init__(self, level: Level, rng: np.random.Generator, stages: Stages) -> None:
        self.level = level
        self._rng = rng
        self._stages = stages
        with stages("thin", "downsampling the clouds"):
            source, target = level.surfaces
        with stages("describe", "describing the surfaces"):
            source = level.source.describe(source.voxel)
            target = level.target.describe(target.voxel)
        with stages("match", "matching descriptors"):
            orders = _query_orders(len(source), len(target), rng)
            tables = level.backend.correspondences(source, target, *orders)
            self.table = tables[0]
            self._seed_table = tables[-1]
            target_points = level.backend.host(self.table[6:9])
            self._patches = _patch_numbers(target_points, verdict.PATCH_VOXELS * level.voxel)
        self.counts = {
            "source_points": len(source),
            "target_points": len(target),
            "matches": self.table.shape[1],
        }

    def hypotheses(self, model: Model, band: float, others: Sequence[Pose]) -> list[Hypothesis]:
        """The distinct poses with the most inliers, followed by `others`; all roughly refined.

        Each seed tries one scale, within a factor `band` of the level's.
        """
        with self._stages("group", "growing groups of correspondences"):
            proposed = self._propose(model, band)
        with self._stages("verify", "checking the hypotheses"):
            starts = [*proposed, *others]
            found = self.score(icp.refine_roughly(self.level, starts, model, 10)) if starts else []
        self.counts["poses"] = len(proposed)
        self.counts["agreeing"] = max((one.inlier_count for one in found), default=0)
        return found

    def score(self, poses: Sequence[Pose]) -> list[Hypothesis]:
        radius = verdict.INLIER_VOXELS * self.level.voxel
        masks = self.level.backend.inliers(self.table, pose_rows.stack(poses), radius)
        found = []
        for pose, inliers, contact in zip(poses, masks, self.level.contacts(poses), strict=True):
            votes = np.bincount(self._patches.compress(inliers))
            score = verdict.score(votes, contact)
            found.append(Hypothesis(pose, self.level, inliers, int(votes.sum()), score, contact))
        return found

    def _propose(self, model: Model, band: float) -> list[Pose]:
        level = self.level
        one_scale = band == 1
        seeds = min(self._seed_table.shape[1], _SEEDS if one_scale else 2 * _SEEDS)
        scales = level.scale * band ** self._rng.uniform(-1, 1, seeds)
        scales = np.clip(scales, model.scale_low, model.scale_high)
        rule = Compatibility(level.voxel, 0.0 if one_scale else _SCALE_SLACK)
        poses, votes = level.backend.propose(self._seed_table, scales, rule, model)
        return pose_rows.unstack(poses[_non_maximum_suppression(level.embed(poses), votes)])


def _patch_numbers(columns: Array, size: float) -> Array:
    """A small hash of each point's cell."""
    x, y, z = np.floor(np.fmax(columns / np.float32(size), -1e6)).astype(np.int32)
    return ((x + 11 * y + 127 * z) & 1023).astype(np.intp)


def _query_orders(source: int, target: int, rng: np.random.Generator) -> list[Order]:
    """All the queries; then those of the smaller surface alone, if it is far smaller."""
    ranges = [(0, source + target)]
    if target > _LOPSIDED * source:
        ranges.append((0, source))
    elif source > _LOPSIDED * target:
        ranges.append((source, target))
    orders = []
    for first, count in ranges:
        step = round(count * _GOLDEN_RATIO)
        while math.gcd(step, count) != 1:
            step += 1
        orders.append(Order(first, count, step, int(rng.integers(count))))
    return orders


def _non_maximum_suppression(embedded: Array, votes: Array) -> list[int]:
    """The best-voted poses, each so far from those before it that ICP is unlikely to merge them."""
    rows = np.flatnonzero(votes > 3)
    votes = votes[rows]
    columns = np.ascontiguousarray(embedded[rows].T)
    squares = np.einsum("ij,ij->j", columns, columns)
    least_square = (2 * verdict.SAME_POSE_VOXELS) ** 2
    chosen: list[int] = []
    while len(chosen) < min(_REFINED, len(rows)):
        best = votes.argmax()
        if votes[best] == 0:
            break
        chosen.append(int(rows[best]))
        votes *= squares - 2 * columns[:, best] @ columns >= least_square - squares[best]
    return chosen
