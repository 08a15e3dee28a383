"""The work on points that joining needs: where scans might meet, and what speaks against it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array
from regcli.core.errors import Refusal
from regcli.core.options import Options
from regcli.core.result import Alternative
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.jobs.merge.shared_scan import SharedScan
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.hypotheses import Search
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Scan
from regcli_kernels import layout

_LEAST_CHANCE = 0.005  # of a pose that is worth keeping
_MERGED_POINTS = 4 * COARSE_POINTS  # that each scan gives to its group's cloud
_SIGHT_POINTS = 1000

Members = Sequence[tuple[int, Sim3]]  # scans, each with its pose onto the first


class Question(NamedTuple):
    """Where one scan, or the merged cloud of several, lies on another."""

    source: Members
    target: Members
    thorough: bool  # or else a rigid search gives up if its first level finds nothing to trust


class Answer(NamedTuple):
    poses: list[Alternative]  # between the first members; none is mirrored or slides
    confidence: float  # of the best
    refusal: Refusal | None  # as `align` would judge the best
    described: int = 0  # sets of descriptors that were computed


class Meeting(NamedTuple):
    """Two scans under a pose that is to be checked."""

    source: int
    target: int
    transform: Sim3
    slack: float  # multiplies the margins of free space, to allow for drift


class Counts(NamedTuple):
    """Of points, both ways. The surfaces are compared only if neither scan has a viewpoint."""

    seen_through: float = 0
    in_view: float = 0
    conflicts: float = 0
    touching: float = 0  # hits and conflicts


def merged_scan(scans: Sequence[SharedScan], poses: Sequence[Sim3]) -> SharedScan:
    if len(scans) == 1:
        return scans[0]
    backend = scans[0].backend
    parts = []
    for scan, pose in zip(scans, poses, strict=True):
        points = backend.voxel_downsample(scan.points, scan.voxel_for(_MERGED_POINTS))
        parts.append((pose @ scan.to_world).apply(backend.host(points)[:, :3]))
    merged = SharedScan(backend, np.concatenate(parts))
    merged.shared_voxel = scans[0].shared_voxel
    return merged


def propose(source: Scan, target: Scan, options: Options, thorough: bool) -> Answer:
    """The global search, without fine registration."""
    allowed, units = options.transforms, source.unit / target.unit
    model = replace(
        allowed, scale_low=allowed.scale_low * units, scale_high=allowed.scale_high * units
    )
    search = Search(source, target, model, np.random.default_rng(options.seed), Stages())
    for _ in search.steps():
        # A pose that would be trusted gets the whole search, which may find its rival.
        promising = search.chances.max(initial=0) >= options.min_confidence
        if search.sure or (model.holds_scale and not (thorough or promising)):
            break
    proper = [rank for rank, one in enumerate(search.ranked) if not one.mirrored]
    if not proper:
        return Answer([], 0.0, verdict.nothing_found(model))

    def transform(rank: int) -> Sim3:
        found = target.to_world @ search.ranked[rank].pose.transform @ source.to_world.inverse()
        return replace(found, scale=min(max(found.scale, allowed.scale_low), allowed.scale_high))

    def sliding(rank: int) -> list[verdict.Motion]:
        return verdict.degenerate_motions(search.motions_of(search.ranked[rank]), model)

    best, rival, gap = proper[0], None, None
    if len(proper) > 1:
        rival = proper[1]
        one, other = transform(best), transform(rival)
        distance = np.linalg.norm(one.apply(source.origin) - other.apply(source.origin))
        gap = verdict.Gap((one @ other.inverse()).degrees, float(distance))
    slid = search.slid(search.ranked[best])
    ranking = verdict.Ranking(search.table, best, rival, gap, sliding(best), False, slid)
    chances = ranking.chances.tolist()
    poses = [
        Alternative(transform(rank), chances[rank])
        for rank in proper
        if chances[rank] >= _LEAST_CHANCE and not sliding(rank)
    ]
    return Answer(poses, *verdict.judge(ranking, options.min_confidence))


def count_conflicts(source: SharedScan, target: SharedScan, meeting: Meeting) -> Counts:
    backend = source.backend
    forward = target.to_world.inverse() @ meeting.transform @ source.to_world
    ways = (source, target, forward), (target, source, forward.inverse())
    has_view = any(scan.view(scan.coarse) for scan in (source, target))
    sights, contacts = np.zeros(layout.SIGHT), np.zeros(layout.CONTACT)
    for moving, fixed, transform in ways:
        surface, rows = moving.coarse, Pose.of(transform).row[None]
        stride = max(len(surface) // _SIGHT_POINTS, 1)
        if image := fixed.view(fixed.coarse):
            margin = meeting.slack * fixed.coarse.voxel
            sights += backend.sight(surface, image, rows, stride, margin)()[0]
        elif not has_view:
            contacts += backend.contact(surface, fixed.coarse, rows, stride)()[0]
    conflicts = contacts[layout.CONFLICTS]
    touching = conflicts + contacts[layout.HITS]
    return Counts(sights[layout.SEEN_THROUGH], sights[layout.IN_VIEW], conflicts, touching)


def spread_of(sample: Array) -> Array:
    """Six points with the sample's mean and covariance, which any pose moves as far, as an RMS."""
    if not len(sample):
        return np.zeros((6, 3))
    mean = sample.mean(axis=0)
    _, sizes, axes = np.linalg.svd(np.vstack([sample - mean, np.zeros((2, 3))]), False)
    arms = axes * sizes[:, None] * np.sqrt(3 / len(sample))
    return mean + np.vstack([arms, -arms])
