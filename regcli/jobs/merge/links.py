"""The work of a merge that one process does: summarising a scan, and registering two."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from regcli.backends.device import Device
from regcli.backends.unpaired import poses as pose_rows
from regcli.core.arrays import Array
from regcli.core.crs import Crs
from regcli.core.options import ICP_METHODS, Options
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.clouds import read_cloud
from regcli.io.hints import Hints
from regcli.jobs.merge import joint, proposals
from regcli.jobs.merge.shared_scan import SharedScan
from regcli.registration.coordinate_systems import cartesian_crs
from regcli.registration.pose_graph import Stiffness
from regcli.registration.unpaired.pyramid import COARSE_POINTS
from regcli.registration.unpaired.register import Fit, Policy, compare, register, shapeless
from regcli.registration.unpaired.verdict import LOST_FIT, Motion

_SUMMARY_POINTS = 1500
_ANCHORS = 200
_LEAST_NOISE = 1e-3  # of a voxel: no fit counts as surer than one with such residuals


@dataclass(frozen=True)
class Setup:
    token: str  # tells one merge from the next, on a worker that outlives it
    paths: tuple[str, ...]
    hints: Hints
    options: Options
    shared_voxel: float | None = None  # the voxel that all scans share; see `SharedScan`
    cached_rows: int = 100_000_000  # beyond this many, a process drops its least recent scans


@dataclass(frozen=True)
class ScanSize:
    """Lengths are in the scan's own unit."""

    rows: int
    radius: float
    voxel: float
    spacing: float
    fault: str | None  # why it cannot be registered
    notes: tuple[str, ...]
    backend: str
    device: str
    crs: Crs | None = None


@dataclass(frozen=True, eq=False)
class ScanSummary:
    sample: Array  # an even sample of the surface, shuffled
    max_distance: float  # from a point of the surface to the sample, roughly
    descriptors: Array
    described: int = 0  # sets of descriptors that were computed for it
    voxel: float = 0.0  # of the surface


@dataclass(frozen=True)
class Attempt:
    source: int
    target: int
    kind: str  # neighbour, bridge or loop
    start: Sim3 | None = None
    start_is_users: bool = False  # then it may settle a degenerate direction
    may_slide: bool = False  # the same for a loop, whose link then leaves that direction free
    # If the start has been judged already: its confidence. The pair is then only refined.
    confidence: float | None = None


@dataclass(eq=False)
class Link:
    attempt: Attempt
    transform: Sim3 | None = None  # None exactly if there is a reason
    reason: str | None = None
    code: str | None = None  # of the reason
    confidence: float | None = None
    information: Array | None = None
    anchors: Array | None = None  # some source points in the overlap
    figures: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    described: int = 0
    stiffness: Stiffness | None = None


class ScanCache:
    """Holds loaded scans with their descriptors, for all the pairs that they are in."""

    def __init__(self, setup: Setup, device: Device) -> None:
        self.setup = setup
        self.device = device.name
        self.backend = device.scans()
        self.most_rows = 0  # of any scan so far
        self._scans: OrderedDict[int, SharedScan] = OrderedDict()
        self._notes: dict[int, tuple[str, ...]] = {}
        self._systems: dict[int, Crs | None] = {}

    def scan(self, index: int) -> SharedScan:
        if index not in self._scans:
            while len(self._scans) > 1 and self._cached_rows() > self.setup.cached_rows:
                self._scans.popitem(last=False)
            path = self.setup.paths[index]
            cloud = read_cloud(path, False, self.setup.hints)
            notes = list(cloud.notes)
            self._systems[index] = cartesian_crs(cloud, path, notes.append)
            self._scans[index] = SharedScan(self.backend, cloud.points)
            self._notes[index] = tuple(notes)
            self.most_rows = max(self.most_rows, len(cloud))
        self._scans.move_to_end(index)
        scan = self._scans[index]
        scan.shared_voxel = self.setup.shared_voxel
        return scan

    def _cached_rows(self) -> int:
        return sum(scan.rows for scan in self._scans.values())

    def size(self, index: int) -> ScanSize:
        scan = self.scan(index)
        fault = shapeless(scan, "scan")
        return ScanSize(
            rows=scan.rows,
            radius=scan.unit,
            voxel=0.0 if fault else scan.unit * scan.voxel_for(COARSE_POINTS),
            spacing=0.0 if fault else scan.unit * scan.spacing,
            fault=fault.cause if fault else None,
            notes=self._notes[index],
            backend=self.backend.name,
            device=self.device,
            crs=self._systems[index],
        )

    def summarise(self, index: int) -> ScanSummary:
        scan = self.scan(index)
        before = scan.described
        surface = scan.describe(scan.coarse.voxel)
        rows = np.random.default_rng(0).permutation(len(surface))[:_SUMMARY_POINTS]
        sparseness = (len(surface) / max(len(rows), 1)) ** 0.5
        return ScanSummary(
            sample=scan.to_world.apply(self.backend.host(surface.grid.points)[rows, :3]),
            max_distance=2 * scan.unit * surface.voxel * sparseness,
            descriptors=self.backend.host(surface.descriptors)[rows].astype(np.float16),
            described=scan.described - before,
            voxel=scan.unit * surface.voxel,
        )

    def register(self, attempt: Attempt) -> Link:
        source, target = self.scan(attempt.source), self.scan(attempt.target)
        before = source.described + target.described
        link = link_scans(source, target, attempt, self.setup.options)
        link.described = source.described + target.described - before
        source.drop_undescribed()
        target.drop_undescribed()
        return link

    def search(self, question: proposals.Question) -> proposals.Answer:
        source, target = (
            proposals.merged_scan([self.scan(k) for k, _ in side], [pose for _, pose in side])
            for side in (question.source, question.target)
        )
        before = source.described + target.described
        answer = proposals.propose(source, target, self.setup.options, question.thorough)
        source.drop_undescribed()
        target.drop_undescribed()
        return answer._replace(described=source.described + target.described - before)

    def count_conflicts(self, meetings: Sequence[proposals.Meeting]) -> list[proposals.Counts]:
        return [
            proposals.count_conflicts(self.scan(one.source), self.scan(one.target), one)
            for one in meetings
        ]

    def equations(self, queries: Sequence[joint.Query]) -> list[joint.Equations]:
        return [
            joint.equations(self.scan(one.source), self.scan(one.target), one, self.setup.options)
            for one in queries
        ]


def link_scans(source: SharedScan, target: SharedScan, attempt: Attempt, options: Options) -> Link:
    """Advice is left out of the messages, as it is about `align`'s flags."""
    policy = Policy(
        best_attempt=False,
        use_outlines=False,
        start_flag="--poses" if attempt.start_is_users else None,
        may_drop_start=True,
        confirming=attempt.kind == "loop",
    )
    if attempt.may_slide:
        policy = policy._replace(start_flag="the other scans")
    judged_start = None if attempt.confidence is None else attempt.start
    if judged_start:
        policy = policy._replace(may_drop_start=False, confirming=True)
        options = replace(options, min_confidence=0.0)
    found = register(source, target, attempt.start, options, Stages(), policy=policy)
    confidence = found.confidence if found.refusal else attempt.confidence or found.confidence
    if found.refusal:
        cause, code = found.refusal.cause, found.refusal.code
        return Link(attempt, reason=cause, code=code, confidence=confidence)
    fit = found.fit
    if fit is None or fit.fitness.residuals is None:
        return Link(attempt, reason="no points meet within --max-distance", code="settings")
    if judged_start and not compare(fit, judged_start).same_pose:
        return Link(attempt, reason=LOST_FIT.cause, code=LOST_FIT.code, confidence=0.0)
    overlapping = np.flatnonzero(np.isfinite(fit.fitness.distances.host))
    anchor_rows = overlapping[:: len(overlapping) // _ANCHORS + 1]
    return Link(
        attempt,
        transform=fit.transform,
        confidence=confidence,
        information=fit.fitness.information,
        anchors=source.to_world.apply(source.backend.host(source.points)[anchor_rows, :3]),
        figures={
            "fitness": fit.fitness.share,
            "inlier_rmse": fit.fitness.residuals.inlier_rmse,
            "purity": fit.contact.consistency,
            "overlap": fit.contact.overlap,
        },
        warnings=[warning.cause for warning in found.warnings],
        stiffness=_stiffness(fit, found.degenerate),
    )


def _stiffness(fit: Fit, degenerate: Sequence[Motion]) -> Stiffness:
    """ICP's normal equations at its last pose, over the variance of its residuals."""
    pose = pose_rows.restarted(fit.pose.row, fit.pose.loss_width)
    (sums,) = fit.level.backend.sums(fit.settings, pose, [ICP_METHODS["gicp"]])()
    system = pose_rows.normal_equations(sums)
    variance = system[7, 7] / max(pose_rows.total_weight(sums), 1)
    variance = max(variance, (_LEAST_NOISE * fit.settings.target.voxel) ** 2)
    local = fit.pose.transform
    frame = fit.level.source.to_world @ Sim3(local.scale, local.rotation).inverse()
    return Stiffness(joint.without_motions(system, degenerate)[:7, :7] / variance, frame)
