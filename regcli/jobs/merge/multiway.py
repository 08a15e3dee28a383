"""Multiway registration: choose the pairs, register them, close loops, and solve the pose graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
from scipy.sparse.csgraph import shortest_path

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.jobs.merge import joint, retrieval, workers
from regcli.jobs.merge.groups import Groups
from regcli.jobs.merge.joining import Joiner
from regcli.jobs.merge.links import Attempt, Link, ScanCache, ScanSize, ScanSummary, Setup
from regcli.jobs.merge.partners import Partners
from regcli.jobs.merge.plan import EdgeOutcome, Merged, Plan
from regcli.jobs.merge.shared_scan import common_voxel
from regcli.jobs.merge.work import Work
from regcli.registration import coordinate_systems, pose_graph
from regcli.registration.unpaired.correspondences import SAME_POSE_VOXELS

# The overlap that the poses must predict for a pair to be tried as a loop closure from them.
_MIN_LOOP_OVERLAP = 0.3
# From this many edges between two scans, a loop closure corrects drift more than it adds noise.
_DISTANT_HOPS = 4
_KINDS = "neighbour", "bridge", "loop"
# The graph's tolerance is at least this many median residuals, if there are enough of them.
_TOLERATED_RESIDUALS = 12
_FEWEST_RESIDUALS = 10
_EXACT_SPACINGS = 1e-3  # links that agree this well are of scans that hold the same points


def edge_of(link: Link) -> pose_graph.Edge:
    """Every link counts as a loop closure, so that the graph may drop a false neighbour too."""
    assert link.transform is not None
    return pose_graph.Edge(
        link.attempt.source,
        link.attempt.target,
        link.transform,
        information=link.information,
        loop=True,
        anchors=link.anchors,
        stiffness=link.stiffness,
    )


class MultiwayRegistration:
    """Decides which pairs to register. `map_scans` does all the work that needs a scan's points."""

    def __init__(
        self, plan: Plan, setup: Setup, map_scans: workers.MapScans, stages: Stages
    ) -> None:
        self.plan = plan
        self.setup = setup
        self.map_scans = map_scans
        self.stages = stages
        self.count = len(plan.paths)
        self.scaled = not setup.options.transforms.holds_scale
        self.sizes: list[ScanSize] = []
        self.summaries: list[ScanSummary] = []
        self.links: list[Link] = []
        self.refused_bridges: list[Link] = []  # they may still be tried as loops
        self._found_loops: list[Attempt] = []  # that the search for bridges came across
        self._descriptor_sets = 0  # beside those of the summaries and the links
        self.system_warnings: list[str] = []
        self.similarity = np.zeros((self.count, self.count))
        # The pairs that have not been tried, and whose scans can both be registered.
        self.untried = ~np.eye(self.count, dtype=bool)

    def run(self) -> Merged:
        with self.stages("describe", "describing the scans"):
            self._describe_scans()
        with self.stages("join", "registering neighbours"):
            if not self.plan.unordered:
                self._register_neighbours()
            if self.plan.start:
                self._bridge_from_poses(self.plan.start)
            else:
                self._bridge_by_search()
        before = pose_graph.chain([Sim3()] * self.count, self._edges())[0]
        with self.stages("loops", "closing loops"):
            if self.plan.loops:
                self._register(self._found_loops)
            for turn in range(self.plan.loops):
                self._register(self._propose_loops(use_similarity=turn == 0))
        with self.stages("graph", "solving the pose graph"):
            solved = self._solve()
        with self.stages("refine", "refining all poses together"):
            solved = self._refine(solved)
        return self._result(solved, before)

    @property
    def _work(self) -> Work:
        return Work(self.setup, self.map_scans, self.summaries)

    def _describe_scans(self) -> None:
        self.sizes = self.map_scans(self.setup, ScanCache.size, range(self.count))
        self.system_warnings = self._compare_systems()
        usable = [scan for scan, size in enumerate(self.sizes) if not size.fault]
        unusable = [scan for scan, size in enumerate(self.sizes) if size.fault]
        self.untried[unusable, :] = False
        self.untried[:, unusable] = False
        if usable and not self.scaled:
            voxels = [self.sizes[scan].voxel for scan in usable]
            spacings = [self.sizes[scan].spacing for scan in usable]
            self.setup = replace(self.setup, shared_voxel=common_voxel(voxels, spacings))

        summaries = self.map_scans(self.setup, ScanCache.summarise, usable)
        self.summaries = [ScanSummary(np.empty((0, 3)), 0, np.empty(0))] * self.count
        for scan, summary in zip(usable, summaries, strict=True):
            self.summaries[scan] = summary
        if usable:
            descriptors = [summary.descriptors for summary in summaries]
            self.similarity[np.ix_(usable, usable)] = retrieval.similarity(descriptors)

    def _compare_systems(self) -> list[str]:
        first, *others = (
            coordinate_systems.Declared(path, size.crs)
            for path, size in zip(self.plan.paths, self.sizes, strict=True)
        )
        return coordinate_systems.compare(others, first)

    def _register(self, attempts: list[Attempt]) -> None:
        """Registers each pair that has not been tried."""
        new = []
        for attempt in attempts:
            if self.untried[attempt.source, attempt.target]:
                self.untried[attempt.source, attempt.target] = False
                self.untried[attempt.target, attempt.source] = False
                new.append(attempt)
        new.sort(key=lambda attempt: (attempt.source, attempt.target))
        self.links += self.map_scans(self.setup, ScanCache.register, new)

    def _register_neighbours(self) -> None:
        scans = range(self.count - 1)
        self._register([_attempt(scan, scan + 1, "neighbour", self.plan.start) for scan in scans])

    def _bridge_from_poses(self, start: Sequence[Sim3]) -> None:
        scores = self._bridge_scores() + 2 * retrieval.predicted_overlaps(start, self.summaries)
        partners = Partners(scores, self.untried)
        while pairs := partners.next_pairs(self._roots()):
            self._register([_attempt(*pair, "bridge", start) for pair in pairs])

    def _bridge_by_search(self) -> None:
        forest = pose_graph.chain([Sim3()] * self.count, self._edges())
        if not any(forest.roots):
            return
        groups = Groups(forest.poses, map(_pair, self._fitted_links()))
        partners = Partners(self._bridge_scores(), self.untried)
        bar = self.setup.options.min_confidence
        joined = Joiner(groups, partners, self.summaries, self._work, bar).run()
        self._descriptor_sets += joined.described
        self.refused_bridges = joined.refused
        for attempt in joined.accepted:
            # A join may rest on a pair that was refused when it stood alone.
            self.untried[attempt.source, attempt.target] = True
        self._register(joined.accepted)
        roots = self._roots()
        self._found_loops = [one for one in joined.loops if roots[one.source] == roots[one.target]]

    def _bridge_scores(self) -> Array:
        """How likely each pair is to overlap, by its descriptors and the order."""
        scores = self.similarity.copy()
        if not self.plan.unordered:
            order = np.arange(self.count)
            scores[np.abs(order - order[:, None]) == 2] += 1  # pairs that skip one bad scan
        return scores

    def _propose_loops(self, use_similarity: bool) -> list[Attempt]:
        """For each scan, the partner that overlaps it most; those distant in the graph go first.

        Drift can hide a loop from the poses. So with `use_similarity`, a scan that overlaps no
        distant one tries a distant one that is more similar to it than one of its linked scans is.
        """
        linked = np.zeros((self.count, self.count), bool)
        for link in self._fitted_links():
            linked[link.attempt.source, link.attempt.target] = True
        linked |= linked.T
        hops = shortest_path(linked, unweighted=True)
        distant = hops >= _DISTANT_HOPS
        allowed = self.untried & np.isfinite(hops)
        poses = self._solve().poses
        overlaps = retrieval.predicted_overlaps(poses, self.summaries)
        overlapping = overlaps >= _MIN_LOOP_OVERLAP

        attempts = []
        for scan in range(self.count):
            # An overlap is at most 1, so adding 1 puts distant scans before all others.
            scores = np.where(distant[scan], overlaps[scan] + 1, overlaps[scan])
            scores = np.where(allowed[scan] & overlapping[scan], scores, 0)
            if use_similarity and scores.max() < 1:
                similarity = np.where(allowed[scan] & distant[scan], self.similarity[scan], 0)
                if similarity.max() > self.similarity[scan, linked[scan]].min(initial=1):
                    scores = similarity
            if scores.max() > 0:
                partner = int(scores.argmax())
                start = poses if overlapping[scan, partner] else None
                attempts.append(_attempt(scan, partner, "loop", start))
        return attempts

    def _fitted_links(self) -> list[Link]:
        """The most trusted first: loop closures come last, and then surface consistency decides."""
        fitted = [link for link in self.links if link.transform]
        fitted.sort(key=lambda link: (link.attempt.kind == "loop", -link.figures["purity"]))
        return fitted

    def _edges(self) -> list[pose_graph.Edge]:
        return [edge_of(link) for link in self._fitted_links()]

    def _roots(self) -> Array:
        """For each scan, the first scan of its group."""
        return np.array(pose_graph.chain([Sim3()] * self.count, self._edges()).roots)

    def _solve(self) -> pose_graph.Optimised:
        edges = self._edges()
        poses, _, roots = pose_graph.chain([Sim3()] * self.count, edges)
        # Scan 0's group sets the tolerance. If scan 0 is alone, the largest group does.
        main_root = Counter(roots).most_common(1)[0][0] if roots.count(0) == 1 else 0
        group = [scan for scan in range(self.count) if roots[scan] == main_root]
        radius = float(np.median([poses[scan].scale * self.sizes[scan].radius for scan in group]))
        voxel = float(np.median([poses[scan].scale * self.sizes[scan].voxel for scan in group]))
        tolerance = min(pose_graph.TOLERANCE, voxel / radius)
        solve = partial(
            pose_graph.optimise, poses, edges, scaled=self.scaled, radius=radius, soft=True
        )
        solved = solve(tolerance=tolerance)
        # Warped scans make right links disagree by more, which the kept ones show.
        on_cycle = (solved.weights > 0) & (solved.residuals > _EXACT_SPACINGS * voxel)
        if on_cycle.sum() >= _FEWEST_RESIDUALS and not solved.weights.all():
            usual = float(np.median(solved.residuals[on_cycle])) / radius
            wider = min(_TOLERATED_RESIDUALS * usual, SAME_POSE_VOXELS * tolerance)
            if wider > tolerance:
                return solve(tolerance=wider)
        return solved

    def _refine(self, solved: pose_graph.Optimised) -> pose_graph.Optimised:
        """Without a loop whose links disagree, each pair's own fit is the best there is."""
        links, kept = self._fitted_links(), solved.weights > 0
        spacings = [
            pose.scale * size.spacing for pose, size in zip(solved.poses, self.sizes, strict=True)
        ]
        if solved.residuals[kept].max(initial=0) <= _EXACT_SPACINGS * np.median(spacings):
            return solved
        groups = Groups(solved.poses, map(_pair, compress(links, kept)))
        poses = self._work.refine(groups, joint.PASSES, self.untried)
        residuals = np.array([_residual(link, poses) for link in links])
        return pose_graph.Optimised(poses, solved.weights, residuals)

    def _result(self, solved: pose_graph.Optimised, before: list[Sim3]) -> Merged:
        roots = self._roots()
        poses = [pose if roots[scan] == 0 else None for scan, pose in enumerate(solved.poses)]
        groups = [np.flatnonzero(roots == root).tolist() for root in np.unique(roots)]
        outcomes = {
            link: EdgeOutcome(solved.weights[edge], solved.residuals[edge])
            for edge, link in enumerate(self._fitted_links())
        }
        descriptor_sets = sum(summary.described for summary in self.summaries)
        descriptor_sets += sum(link.described for link in self.links) + self._descriptor_sets
        # A pair that was tried again is listed once, with its last result.
        links = list({_pair(link): link for link in [*self.refused_bridges, *self.links]}.values())
        links.sort(key=lambda link: _KINDS.index(link.attempt.kind))
        warnings = [note for size in self.sizes for note in size.notes]
        warnings += self.system_warnings
        for link, outcome in outcomes.items():
            warnings += self._link_warnings(link, outcome)
        return Merged(
            poses,
            groups,
            self.sizes,
            links,
            outcomes,
            descriptor_sets,
            warnings,
            solved.poses,
            before,
        )

    def _link_warnings(self, link: Link, outcome: EdgeOutcome) -> list[str]:
        pair = f"{self.plan.paths[link.attempt.source]} onto {self.plan.paths[link.attempt.target]}"
        if not outcome.weight:
            return [f"{pair}: dropped, because the other links put it {outcome.residual:.3g} away"]
        if link.attempt.kind == "loop":
            return []
        return [f"{pair}: {warning}" for warning in link.warnings]


def _attempt(one: int, other: int, kind: str, poses: Sequence[Sim3] | None) -> Attempt:
    """The later scan is the source. `poses` give the start: the graph's, or else the user's."""
    target, source = sorted((one, other))
    if not poses:
        return Attempt(source, target, kind)
    start = poses[target].inverse() @ poses[source]
    is_loop = kind == "loop"
    return Attempt(source, target, kind, start, start_is_users=not is_loop, may_slide=is_loop)


def _pair(link: Link) -> tuple[int, int]:
    return link.attempt.source, link.attempt.target


def _residual(link: Link, poses: Sequence[Sim3]) -> float:
    """The RMS distance by which the poses miss the link."""
    assert link.transform is not None
    assert link.anchors is not None
    by_link = (poses[link.attempt.target] @ link.transform).apply(link.anchors)
    gaps = poses[link.attempt.source].apply(link.anchors) - by_link
    return float(np.sqrt(np.square(gaps).sum(axis=1).mean()))
