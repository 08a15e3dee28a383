"""Many scans into one frame: join them, close the loops, and solve the pose graph."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from regcli.core.arrays import Array
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.hints import Hints
from regcli.jobs.merge import retrieval
from regcli.jobs.merge.links import Attempt, Link, ScanSummary, Setup, Size
from regcli.jobs.merge.shared_scan import common_voxel
from regcli.jobs.merge.workers import Work, here, on_cluster
from regcli.registration import pose_graph

_LEAST_OVERLAP = 0.3  # that the poses must predict for a loop
_FAR = 4  # links between two scans, from which on a loop corrects drift more than noise


@dataclass(frozen=True)
class Plan:
    paths: Sequence[str]
    options: Options
    hints: Hints = field(default_factory=Hints)
    start: Sequence[Sim3] | None = None  # T_world_scan
    unordered: bool = False
    loops: int = 2  # tried per scan, at most


@dataclass(eq=False)
class Merged:
    poses: list[Sim3 | None]  # onto scan 0; None for a scan that is not attached to it
    groups: list[list[int]]  # of scans that are joined to each other
    sizes: list[Size]
    links: list[Link]  # every pair that was tried
    outcomes: dict[
        Link, tuple[float, float]
    ]  # for those that fitted: the weight and the residual in the graph
    described: int
    warnings: list[str]


def merge_scans(
    plan: Plan, stages: Stages, scheduler: str | None = None, workers: int | None = None
) -> Merged:
    setup = Setup(
        os.urandom(8).hex(), tuple(plan.paths), plan.hints, plan.options.for_pairing("none")
    )
    notes: list[str] = []

    def job(given: Setup, work: Work) -> Merged:
        return _Merge(plan, given, work, stages).run()

    if scheduler is None and workers is None:
        merged = here(job, setup, stages.tell, notes)
    else:
        merged = on_cluster(job, setup, scheduler, workers, notes)
    merged.warnings[:0] = dict.fromkeys(notes)
    return merged


def edge_of(link: Link) -> pose_graph.Edge:
    """Any link may be outvoted, a neighbour too."""
    assert link.transform is not None
    source, target = link.attempt.source, link.attempt.target
    return pose_graph.Edge(
        source, target, link.transform, link.information, True, link.anchors, link.stiffness
    )


class _Merge:
    def __init__(self, plan: Plan, setup: Setup, work: Work, stages: Stages) -> None:
        self.plan, self.setup, self.work, self.stages = plan, setup, work, stages
        self.count, self.scaled = len(plan.paths), not setup.options.transforms.holds_scale
        self.links: list[Link] = []
        self.closed = np.eye(self.count, dtype=bool)  # pairs that were tried, or cannot be

    def run(self) -> Merged:
        with self.stages("describe", "describing the scans"):
            self._describe()
        with self.stages("join", "registering neighbours"):
            if not self.plan.unordered:
                self._try([self._attempt(k, k + 1, "neighbour") for k in range(self.count - 1)])
            self._bridge()
        with self.stages("loops", "closing loops"):
            for turn in range(self.plan.loops):
                self._try(self._loops(by_looks=turn == 0))
        with self.stages("graph", "solving the pose graph"):
            solved = self._solved()
        roots = self._roots()
        outcomes = dict(
            zip(self._fitted(), zip(solved.weights, solved.residuals, strict=True), strict=True)
        )
        return Merged(
            [pose if root == 0 else None for pose, root in zip(solved.poses, roots, strict=True)],
            [np.flatnonzero(roots == root).tolist() for root in np.unique(roots)],
            self.sizes,
            self.links,
            outcomes,
            sum(look.described for look in self.looks) + sum(link.described for link in self.links),
            [note for size in self.sizes for note in size.notes] + self._warnings(outcomes),
        )

    def _describe(self) -> None:
        self.sizes: list[Size] = self.work(self.setup, "size", list(range(self.count)))
        sound = [k for k, size in enumerate(self.sizes) if not size.fault]
        faulty = np.array([bool(size.fault) for size in self.sizes])
        self.closed |= faulty | faulty[:, None]
        if sound and not self.scaled:
            voxels, spacings = (
                [self.sizes[k].voxel for k in sound],
                [self.sizes[k].spacing for k in sound],
            )
            self.setup = replace(self.setup, ladder=common_voxel(voxels, spacings))
        seen = dict(zip(sound, self.work(self.setup, "look", sound), strict=True))
        self.looks: list[ScanSummary] = [
            seen.get(k, ScanSummary(np.empty((0, 3)), 0, np.empty(0))) for k in range(self.count)
        ]
        self.likeness = np.zeros(self.closed.shape)
        if sound:
            self.likeness[np.ix_(sound, sound)] = retrieval.likeness(
                [seen[k].descriptors for k in sound]
            )

    def _attempt(
        self, one: int, other: int, kind: str, poses: Sequence[Sim3] | None = None
    ) -> Attempt:
        """The later scan is the source. Joining starts from the user's poses, if there are any."""
        target, source = sorted((int(one), int(other)))
        poses = poses if kind == "loop" else self.plan.start
        start = poses[target].inverse() @ poses[source] if poses else None
        return Attempt(source, target, kind, start, start is not None and kind != "loop")

    def _try(self, attempts: list[Attempt]) -> None:
        fresh = []
        for attempt in attempts:
            if not self.closed[attempt.source, attempt.target]:
                self.closed[attempt.source, attempt.target] = self.closed[
                    attempt.target, attempt.source
                ] = True
                fresh.append(attempt)
        self.links += self.work(
            self.setup, "link", sorted(fresh, key=lambda one: (one.source, one.target))
        )

    def _bridge(self) -> None:
        """Each group but the largest tries its likeliest partners outside, more of them in each round. A scan starts
        a number of attempts that grows with log n."""
        promise = self.likeness.copy()
        if self.plan.start:
            promise += 2 * self._overlaps(self.plan.start)
        if not self.plan.unordered:
            order = np.arange(self.count)
            promise += np.abs(order - order[:, None]) == 2
        left, width = np.full(self.count, 3 + math.ceil(math.log2(self.count))), 1
        while True:
            roots, attempts = self._roots(), []
            for root, _ in Counter(roots.tolist()).most_common()[1:]:
                members = np.flatnonzero((roots == root) & (left > 0))
                scores = np.where(self.closed[members] | (roots == root), -np.inf, promise[members])
                for row in np.argsort(-scores.max(axis=1), kind="stable")[:width]:
                    if np.isfinite(scores[row].max()):
                        left[members[row]] -= 1
                        attempts.append(
                            self._attempt(members[row], int(scores[row].argmax()), "bridge")
                        )
            if not attempts:
                return
            self._try(attempts)
            width = min(width + 1, 8)

    def _loops(self, by_looks: bool) -> list[Attempt]:
        """For each scan, the partner that the poses overlap with it most, those far away in the graph first. Drift
        can hide a loop from the poses, so a far scan that looks as like it as its linked ones do is tried too."""
        from scipy.sparse.csgraph import shortest_path

        linked = np.zeros(self.closed.shape, bool)
        for link in self._fitted():
            linked[link.attempt.source, link.attempt.target] = linked[
                link.attempt.target, link.attempt.source
            ] = True
        hops, poses = shortest_path(linked, unweighted=True), self._solved().poses
        shares, untried, attempts = self._overlaps(poses), ~self.closed & np.isfinite(hops), []
        for k in range(self.count):
            scores = np.where(
                untried[k] & (shares[k] >= _LEAST_OVERLAP), shares[k] + (hops[k] >= _FAR), 0
            )
            looks = np.where(untried[k] & (hops[k] >= _FAR), self.likeness[k], 0)
            if (
                by_looks
                and scores.max() < 1
                and looks.max() > self.likeness[k, linked[k]].min(initial=1)
            ):
                scores = looks
            if scores.max() > 0:
                other = int(scores.argmax())
                attempts.append(
                    self._attempt(
                        k, other, "loop", poses if shares[k, other] >= _LEAST_OVERLAP else None
                    )
                )
        return attempts

    def _overlaps(self, poses: Sequence[Sim3]) -> Array:
        placed = list(zip(poses, self.looks, strict=True))
        return retrieval.overlaps(
            [p.apply(look.outline) for p, look in placed],
            [p.scale * look.reach for p, look in placed],
        )

    def _fitted(self) -> list[Link]:
        """The surest first: what joined the scans before the loops, and clean fits before others."""
        fitted = [link for link in self.links if link.transform]
        return sorted(
            fitted, key=lambda link: (link.attempt.kind == "loop", -link.figures["purity"])
        )

    def _roots(self) -> Array:
        return np.array(
            pose_graph.chain([Sim3()] * self.count, list(map(edge_of, self._fitted())))[2]
        )

    def _solved(self) -> pose_graph.Optimised:
        edges = list(map(edge_of, self._fitted()))
        poses, _, roots = pose_graph.chain([Sim3()] * self.count, edges)
        largest = Counter(roots).most_common(1)[0][0] if roots.count(0) == 1 else 0
        group = [k for k in range(self.count) if roots[k] == largest]
        radius = float(np.median([poses[k].scale * self.sizes[k].radius for k in group]))
        voxel = float(np.median([poses[k].scale * self.sizes[k].voxel for k in group]))
        tolerance = min(pose_graph.TOLERANCE, voxel / radius)
        return pose_graph.optimise(
            poses, edges, scaled=self.scaled, radius=radius, tolerance=tolerance, soft=True
        )

    def _warnings(self, outcomes: dict[Link, tuple[float, float]]) -> list[str]:
        warnings = []
        for link, (weight, residual) in outcomes.items():
            pair = f"{self.plan.paths[link.attempt.source]} onto {self.plan.paths[link.attempt.target]}"
            if not weight:
                warnings.append(
                    f"{pair}: dropped, because the other links put it {residual:.3g} away"
                )
            elif link.attempt.kind != "loop":
                warnings += [f"{pair}: {warning}" for warning in link.warnings]
        return warnings
