"""Descriptor correspondences at one level: the poses that they propose, and a pose's evidence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Compatibility, Order
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array
from regcli.core.procrustes import Model
from regcli.core.stages import Stages
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.pyramid import Level
from regcli_kernels import layout

SAME_POSE_VOXELS = 3.0  # as an RMS over the smaller cloud
_SEEDS = 2048
_SCALE_SLACK = 0.03  # a seed's guess at a free scale may be this far off
# When one surface is this much larger, most of its correspondences are wrong. They still vote,
# but seed no groups.
_LOPSIDED = 3
_GOLDEN_RATIO = 0.6180339887
_INLIER_VOXELS = 2
_FEWEST_INLIERS = 4
_PATCH_VOXELS = 8  # descriptors this near see the same feature, so their votes are not independent
# The roots of the non-planarity of a plane, and of a shape that gets a full vote. On a plane, a
# descriptor shows only the sampling pattern, such as LiDAR rings, which travels with the sensor.
_PLANAR = layout.PLANAR_SHARE - 1
_FULLY_NONPLANAR = 0.2


class Measured(NamedTuple):
    """Of one pose at one level."""

    evidence: verdict.Evidence
    inliers: int = 0  # a bit for each of the level's correspondences


class Correspondences:
    """Each point of either surface, paired with the other's point of the nearest descriptor."""

    def __init__(self, level: Level, rng: np.random.Generator, stages: Stages) -> None:
        self.level = level
        self._rng = rng
        backend = level.backend
        with stages("thin", "downsampling the clouds"):
            source, target = level.surfaces
        with stages("describe", "describing the surfaces"):
            source = level.source.describe(source.voxel)
            target = level.target.describe(target.voxel)
        with stages("match", "matching descriptors"):
            orders = _query_orders(len(source), len(target), rng)
            tables = backend.correspondences(source, target, *orders)
            self.table = tables[0]
            self._seed_table = tables[-1]
            by_query = [backend.later(surface.nonplanarity) for surface in (source, target)]
            target_points = backend.host(self.table[6:9])
            self._patches = _patch_numbers(target_points, _PATCH_VOXELS * level.voxel)
            self._weights = _vote_weights(np.concatenate([one() for one in by_query]), orders[0])
        self.counts = {
            "source_points": len(source),
            "target_points": len(target),
            "matches": self.table.shape[1],
        }

    def propose(self, model: Model, band: float, count: int, mirrored: bool = False) -> list[Pose]:
        """Up to `count` distinct poses with the most inliers.

        Each seed tries one scale, within a factor `band` of the level's. Descriptors do not tell
        left from right, so the same correspondences can propose `mirrored` poses.
        """
        level, table = self.level, self._seed_table
        level_axis = ((model.up or 0) + 1) % 3
        if mirrored:
            flipped = level.backend.host(table).copy()
            flipped[[level_axis, 3 + level_axis]] *= -1  # the source's point and normal
            table = level.backend.put(flipped)
        one_scale = band == 1
        seeds = min(table.shape[1], _SEEDS if one_scale else 2 * _SEEDS)
        scales = level.scale * band ** self._rng.uniform(-1, 1, seeds)
        scales = np.clip(scales, model.scale_low, model.scale_high)
        rule = Compatibility(level.voxel, 0.0 if one_scale else _SCALE_SLACK)
        poses, votes = level.backend.propose(table, scales, rule, model)
        supported = np.flatnonzero(votes >= _FEWEST_INLIERS)
        poses, votes = pose_rows.in_plane(poses.take(supported, axis=0), model), votes[supported]
        if mirrored:
            poses[:, level_axis:9:3] *= -1  # that column of the linear part
        return pose_rows.unstack(poses[_non_maximum_suppression(level.embed(poses), votes, count)])

    def measure(self, poses: Sequence[Pose]) -> list[Measured]:
        radius = _INLIER_VOXELS * self.level.voxel
        masks = self.level.backend.inliers(self.table, pose_rows.stack(poses), radius)
        evidence = surface_evidence(self.level, poses)
        return [
            Measured(
                verdict.Evidence(self._votes(mask), *one[1:]),
                int.from_bytes(np.packbits(mask).tobytes()),
            )
            for one, mask in zip(evidence, masks(), strict=True)
        ]

    def _votes(self, inliers: Array) -> float:
        """The inliers that are not on a plane, with diminishing returns within each patch."""
        (rows,) = inliers.nonzero()
        return float(np.sqrt(np.bincount(self._patches[rows], self._weights[rows])).sum())


def _vote_weights(nonplanarity: Array, order: Order) -> Array:
    """From each query's non-planarity, for each column of the table."""
    _, size, step, offset = order
    by_column = nonplanarity[np.arange(offset, offset + size * step, step) % size]
    return ((np.sqrt(by_column) - _PLANAR) / (_FULLY_NONPLANAR - _PLANAR)).clip(0, 1)


def surface_evidence(level: Level, poses: Sequence[Pose]) -> list[verdict.Evidence]:
    """All the evidence that needs no descriptors."""
    counts = level.free_space(poses)
    contacts = level.contacts(poses)
    shares = [0.0] * len(poses) if counts is None else verdict.free_space_conflict(*counts().T)
    return [
        verdict.Evidence(0.0, *contact, float(share), float(counts is not None))
        for contact, share in zip(contacts, shares, strict=True)
    ]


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


def _non_maximum_suppression(embedded: Array, votes: Array, count: int) -> list[int]:
    """The best-voted poses, each so far from those before it that ICP is unlikely to merge them."""
    columns = np.ascontiguousarray(embedded.T)
    squares = np.einsum("ij,ij->j", columns, columns)
    least_square = (2 * SAME_POSE_VOXELS) ** 2
    chosen: list[int] = []
    while len(chosen) < min(count, len(votes)):
        best = votes.argmax()
        if votes[best] == 0:
            break
        chosen.append(int(best))
        votes *= squares - 2 * columns[:, best] @ columns >= least_square - squares[best]
    return chosen
