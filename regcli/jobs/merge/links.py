"""The work of a merge that one process does: summing up a scan, and registering two."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from regcli.backends import device as choice
from regcli.backends.unpaired import poses as pose_rows
from regcli.core.arrays import Array
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.clouds import read_cloud
from regcli.io.hints import Hints
from regcli.jobs.merge.shared_scan import LoopSearch, SharedScan
from regcli.registration.pose_graph import Stiffness
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.hypotheses import COARSE_POINTS, Search
from regcli.registration.unpaired.register import Finished, finish, local_model, not_held, to_local
from regcli.registration.unpaired.verdict import Choice
from regcli_kernels import layout

_HELD_ROWS = (
    100_000_000  # a process keeps scans up to this many points, and then lets the least recent go
)
_SAMPLED = 1500
_ANCHORS = 200
_EXACT = 1e-3  # of a voxel: no fit counts as surer than one with such residuals


@dataclass(frozen=True)
class Setup:
    token: str  # tells one merge from the next, on a worker that outlives it
    paths: tuple[str, ...]
    hints: Hints
    options: Options
    ladder: float | None = None


@dataclass(frozen=True)
class Size:
    """Lengths are in the scan's own unit."""

    rows: int
    radius: float
    voxel: float
    spacing: float
    fault: str | None  # why it cannot be registered
    notes: tuple[str, ...]
    backend: str
    device: str


@dataclass(frozen=True, eq=False)
class ScanSummary:
    outline: Array  # an even sample of the surface, shuffled
    reach: float  # a point on the surface is about this near to the outline, or nearer
    descriptors: Array
    described: int = 0


@dataclass(frozen=True)
class Attempt:
    source: int
    target: int
    kind: str  # neighbour, bridge or loop
    start: Sim3 | None = None
    vouched: bool = (
        False  # whether the start is the user's, and so may settle what the geometry leaves open
    )


@dataclass(eq=False)
class Link:
    attempt: Attempt
    transform: Sim3 | None = None  # None exactly if there is a reason
    reason: str | None = None
    information: Array | None = None
    anchors: Array | None = None
    figures: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    described: int = 0
    stiffness: Stiffness | None = None


class ScanCache:
    """Holds loaded scans with their descriptors, for all the pairs that they are in."""

    def __init__(self, setup: Setup, place: choice.Device) -> None:
        self.setup, self._device, self._backend = setup, place.name, place.scans()
        self._held: OrderedDict[int, tuple[SharedScan, tuple[str, ...]]] = OrderedDict()

    def scan(self, index: int) -> SharedScan:
        if index not in self._held:
            while (
                len(self._held) > 1
                and sum(scan.rows for scan, _ in self._held.values()) > _HELD_ROWS
            ):
                self._held.popitem(last=False)
            cloud = read_cloud(self.setup.paths[index], False, self.setup.hints)
            self._held[index] = SharedScan(self._backend, cloud.points), cloud.notes
        self._held.move_to_end(index)
        scan = self._held[index][0]
        scan.ladder = self.setup.ladder
        return scan

    def size(self, index: int) -> Size:
        scan = self.scan(index)
        fault = verdict.degenerate(scan, "scan")
        voxel, spacing = (0.0, 0.0) if fault else (scan.voxel_for(COARSE_POINTS), scan.spacing)
        lengths = scan.unit, scan.unit * voxel, scan.unit * spacing
        return Size(
            scan.rows,
            *lengths,
            fault and _cause(fault),
            self._held[index][1],
            self._backend.name,
            self._device,
        )

    def look(self, index: int) -> ScanSummary:
        scan, host = self.scan(index), self._backend.host
        before = scan.described
        surface = scan.describe(
            scan.settled(scan.voxel_for(COARSE_POINTS), scan.spacing, COARSE_POINTS)
        )
        rows = np.random.default_rng(0).permutation(len(surface))[:_SAMPLED]
        reach = 2 * scan.unit * surface.voxel * (len(surface) / max(len(rows), 1)) ** 0.5
        outline = scan.to_world.apply(host(surface.grid.points)[rows, :3])
        return ScanSummary(
            outline,
            reach,
            host(surface.descriptors)[rows].astype(np.float16),
            scan.described - before,
        )

    def link(self, attempt: Attempt) -> Link:
        source, target = self.scan(attempt.source), self.scan(attempt.target)
        before = source.described + target.described
        link = _register(source, target, attempt, self.setup.options)
        link.described = source.described + target.described - before
        source.tidy()
        target.tidy()
        return link


def _register(source: SharedScan, target: SharedScan, attempt: Attempt, options: Options) -> Link:
    """`align`'s stages, but outlines decide nothing: they travel with the sensor, and would hold it still."""
    search, chosen = _choose(source, target, attempt, options)
    if chosen.reason or chosen.pose is None or chosen.level is None:
        return Link(attempt, reason=_cause(chosen.reason or "no pose was found"))
    result = Result(warnings=chosen.warnings)
    if chosen.unheld:
        if not attempt.vouched or chosen.start is None:
            return Link(attempt, reason=not_held(chosen))
        result.warnings.append(f"{not_held(chosen)}, so --poses decided that")
    finished = finish(result, search, chosen, options, outlines=False)
    if result.reason or result.residuals is None or result.point_residuals is None:
        return Link(attempt, reason=_cause(result.reason or "no points meet within --max-distance"))
    met = np.flatnonzero(np.isfinite(result.point_residuals))
    anchors = source.to_world.apply(
        source.backend.host(source.points)[met[:: len(met) // _ANCHORS + 1], :3]
    )
    figures = {"fitness": result.fitness or 0.0, "inlier_rmse": result.residuals.inlier_rmse}
    figures |= {key: result.evidence[key] for key in ("purity", "overlap")}
    link = Link(attempt, result.transform, None, result.information, anchors, figures)
    link.warnings, link.stiffness = list(map(_cause, result.warnings)), _stiffness(source, finished)
    return link


def _choose(
    source: SharedScan, target: SharedScan, attempt: Attempt, options: Options
) -> tuple[Search, Choice]:
    model, no_hints = local_model(options, source, target), np.empty((0, layout.POSE))

    def fresh(kind: type[Search] = Search) -> Search:
        return kind(source, target, model, np.random.default_rng(options.seed), Stages())

    if attempt.start is None:
        return (search := fresh()), verdict.globally(
            search, to_local(Sim3(), source, target, model), no_hints
        )
    search = fresh(LoopSearch if attempt.kind == "loop" else Search)
    chosen = verdict.from_start(search, to_local(attempt.start, source, target, model))
    if chosen.reason and search.trusted:  # the start has drifted too far
        return (search := fresh()), verdict.globally(search, None, no_hints)
    return search, chosen


def _stiffness(source: SharedScan, finished: Finished) -> Stiffness:
    """ICP's normal equations at its last pose, over the variance of its residuals."""
    pose, descent = finished.pose.copy(), finished.descent
    pose[layout.POSE_STATUS] = layout.RUNNING
    (sums,) = source.backend.sums(descent, pose, [layout.GICP])
    system, local = pose_rows.normal_equations(sums), pose_rows.sim3(pose)
    variance = max(
        system[7, 7] / max(sums[layout.ICP_WEIGHT], 1), (_EXACT * descent.target.voxel) ** 2
    )
    return Stiffness(
        system[:7, :7] / variance, source.to_world @ Sim3(local.scale, local.rotation).inverse()
    )


def _cause(message: str) -> str:
    """Without the advice, which is about `align`'s flags."""
    return message.partition(";")[0]
