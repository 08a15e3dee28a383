"""The work of a merge that one process does: summing up a scan, and registering two."""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from regcli.backends import choice
from regcli.core.arrays import Array
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.clouds import read_cloud
from regcli.io.hints import Hints
from regcli.pipelines.unpaired import fitness_radius, local_model, lost_the_fit, to_local, to_world
from regcli.solve import choosing, fine, holding, overlap
from regcli.solve.search import COARSE_POINTS, Search
from regcli.solve.shared_scan import SharedScan
from regcli_kernels import layout

_HELD_ROWS = 100_000_000  # a process keeps scans up to this many points, and then lets the least recent go
_SAMPLED = 1500
_ANCHORS = 200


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
class Look:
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
    vouched: bool = False  # whether the start is the user's, and so may settle what the geometry leaves open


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


class Workbench:
    """Holds loaded scans with their descriptors, for all the pairs that they are in."""

    def __init__(self, setup: Setup, place: choice.Place) -> None:
        self.setup, self._device, self._backend = setup, place.name, place.scans()
        self._held: OrderedDict[int, tuple[SharedScan, tuple[str, ...]]] = OrderedDict()

    def scan(self, index: int) -> SharedScan:
        if index not in self._held:
            while len(self._held) > 1 and sum(scan.rows for scan, _ in self._held.values()) > _HELD_ROWS:
                self._held.popitem(last=False)
            cloud = read_cloud(self.setup.paths[index], False, self.setup.hints)
            self._held[index] = SharedScan(self._backend, cloud.points), cloud.notes
        self._held.move_to_end(index)
        scan = self._held[index][0]
        scan.ladder = self.setup.ladder
        return scan

    def size(self, index: int) -> Size:
        scan = self.scan(index)
        fault = choosing.degenerate(scan, "scan")
        voxel, spacing = (0.0, 0.0) if fault else (scan.voxel_for(COARSE_POINTS), scan.spacing)
        lengths = scan.unit, scan.unit * voxel, scan.unit * spacing
        return Size(
            scan.rows, *lengths, fault and fault.split(";")[0], self._held[index][1], self._backend.name, self._device
        )

    def look(self, index: int) -> Look:
        scan, host = self.scan(index), self._backend.host
        before, own = scan.described, scan.voxel_for(COARSE_POINTS)
        common = scan.ladder / scan.unit if scan.ladder else own
        surface = scan.describe(scan.settled(common if 0.5 < common / own < 2 else own, scan.spacing, COARSE_POINTS))
        rows = np.random.default_rng(0).permutation(len(surface))[:_SAMPLED]
        reach = 2 * scan.unit * surface.voxel * (len(surface) / max(len(rows), 1)) ** 0.5
        outline = scan.to_world.apply(host(surface.grid.points)[rows, :3])
        return Look(outline, reach, host(surface.descriptors)[rows].astype(np.float16), scan.described - before)

    def link(self, attempt: Attempt) -> Link:
        source, target = self.scan(attempt.source), self.scan(attempt.target)
        before = source.described + target.described
        link = _register(source, target, attempt, self.setup.options)
        link.described = source.described + target.described - before
        source.tidy()
        target.tidy()
        return link


_lock = threading.Lock()
_benches: dict[str, Workbench] = {}


def on_worker(setup: Setup, method: str, items: list[Any]) -> tuple[list[Any], list[str]]:
    """A workbench's answers to some items, and any warnings about the device. On the CPU the workbench is kept for
    the next call; what a GPU holds ends with the call."""

    def work(place: choice.Place) -> list[Any]:
        bench = _benches.get(setup.token) or Workbench(setup, place)
        bench.setup = setup
        _benches.clear()
        if place.device is None:
            _benches[setup.token] = bench
        return [getattr(bench, method)(item) for item in items]

    notes: list[str] = []
    with _lock:
        return choice.run(work, choice.Request.parse(setup.options.device), True, lambda _: None, notes.append), notes


def _register(source: SharedScan, target: SharedScan, attempt: Attempt, options: Options) -> Link:
    """`align`'s search, verdict and fine stage, without its search for advice after a failure."""
    model = local_model(options, source, target)

    def fresh() -> Search:
        return Search(source, target, model, np.random.default_rng(options.seed), Stages())

    search, no_hints = fresh(), np.empty((0, layout.POSE))
    if attempt.start is None:
        chosen = choosing.globally(search, to_local(Sim3(), source, target, model), no_hints)
    else:
        chosen = choosing.from_start(search, to_local(attempt.start, source, target, model))
        if chosen.reason and search.trusted:  # the start has drifted too far
            chosen = choosing.globally(fresh(), None, no_hints)
    if chosen.reason or chosen.pose is None or chosen.level is None:
        return Link(attempt, reason=(chosen.reason or "no pose was found").split(";")[0])

    coarse = replace(chosen.level, scale=float(chosen.pose[layout.POSE_SCALE]))
    finest = fine.finest_level(coarse, options)
    pose, _ = fine.refine(coarse, finest, chosen.pose, model, options)
    _, (purity,), (shared,), _ = chosen.level.contact(pose[None])
    if chosen.unheld:
        loose = f"the geometry does not hold {' or '.join(map(str, chosen.unheld))}"
        if not attempt.vouched or chosen.start is None:
            return Link(attempt, reason=loose)
        chosen.warnings.append(f"{loose}, so --poses decided that")
        pose = holding.slid_back(chosen.level, pose, chosen.start, chosen.unheld)
    elif lost_the_fit(chosen.level, chosen.pose, pose, sliding=False):
        return Link(attempt, reason="the last stage lost a fit that the coarse one had")

    usable = source.rows - sum(source.dropped().values())
    found = overlap.measure(source, target, pose, fitness_radius(finest, pose, options), usable)
    if found.residuals is None:
        return Link(attempt, reason="no points meet within --max-distance")
    transform = to_world(pose, source, target, options.transforms)
    met = np.flatnonzero(np.isfinite(found.distances))
    met = met[:: len(met) // _ANCHORS + 1]
    anchors = source.to_world.apply(source.backend.host(source.points)[met, :3])
    figures = {"fitness": found.pairs / usable, "inlier_rmse": found.residuals.inlier_rmse}
    figures |= {"purity": float(purity), "overlap": float(shared)}
    return Link(attempt, transform, None, found.information, anchors, figures, chosen.warnings)
