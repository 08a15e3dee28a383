"""The pose graph of the submaps: joining broken tracks, closing loops, and refining all poses."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3
from regcli.jobs.merge import joint, retrieval
from regcli.jobs.merge.links import Attempt, Link, ScanCache, Setup, link_scans
from regcli.jobs.merge.multiway import edge_of
from regcli.jobs.merge.plan import EdgeOutcome
from regcli.jobs.merge.sequence import motion, steps
from regcli.jobs.merge.sequence.matching import Patch, match
from regcli.jobs.merge.sequence.submaps import Submap
from regcli.jobs.merge.shared_scan import SharedScan
from regcli.jobs.merge.workers import MapScans
from regcli.registration import pose_graph
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Scan
from regcli.registration.unpaired.verdict import FEWEST_POINTS

_SAMPLE_POINTS = 300
# In radii of a sweep. Submaps that are linked more closely have shared a local map.
_LEAST_LOOP_LENGTH = 4.0
_OVERLAP_RADII = 1.0  # between the centres of two submaps that overlap well
_DRIFT = 0.03  # of the distance travelled; a loop is looked for that far from where the poses say
_IN_RANGE = 0.7  # of a submap's points lie where it saw enough to judge another by
_DESCRIPTORS = 1000  # of a submap, to tell which look alike
_HELD_POINTS = 10_000_000  # of the submaps that joint refinement keeps loaded
_PASSES = (joint.Pass(False, 1000, 2, 1.5), joint.Pass(True, 3000, 3, 0.8))


class Node(NamedTuple):
    submap: Submap  # in its anchor's frame
    track: int
    tracked: Sim3  # the anchor's pose in its track's frame
    start: Sim3 | None  # and by the user's poses
    alone: bool  # whether its track has no other sweep


class SubmapGraph:
    """Nodes are in the order of their anchors. Links name the anchors, as the report does."""

    def __init__(self, nodes: Sequence[Node], setup: Setup, map_scans: MapScans) -> None:
        self.nodes = nodes
        self.links: list[Link] = []
        self.outcomes: dict[Link, EdgeOutcome] = {}
        self._setup, self._map_scans = setup, map_scans
        self._node_of = {node.submap.anchor: number for number, node in enumerate(nodes)}
        self._tried: set[tuple[int, int]] = set()
        self._radii = np.array([node.submap.radius for node in nodes])
        self._samples = [_sample(node.submap) for node in nodes]
        self._steps = list(self._tracked_edges())
        self.descriptor_sets = 0
        # Each node onto the first of its group, and that first node.
        self.poses, _, self.roots = pose_graph.chain([Sim3()] * len(nodes), self._steps)

    @property
    def has_loops(self) -> bool:
        return len(self._pairs()) > len(self.nodes) - len(set(self.roots))

    def join(self, unjoinable: set[int]) -> None:
        """Links the other tracks to each other: first those that follow on each other."""
        if len(set(self.roots)) == 1:
            return
        joinable = [k for k, node in enumerate(self.nodes) if node.track not in unjoinable]
        long = [number for number in joinable if not self.nodes[number].alone]
        pairs = list(pairwise(long))
        for number in joinable:
            if self.nodes[number].alone:
                place = int(np.searchsorted(long, number))
                pairs += [(number, other) for other in long[max(place - 1, 0) : place + 1]]
        self._bridge(pairs)
        if len({self.roots[number] for number in long}) > 1:
            self._bridge_look_alikes(long)

    def close_loops(self, rounds: int) -> None:
        """In each round, every submap that lacks a loop tries its nearest distant one.

        The first of several rounds trusts the poses. What it closes leaves less room for drift.
        """
        for turn in range(rounds):
            drift = 0.0 if turn == 0 and rounds > 1 else _DRIFT
            self._register([self._attempt(*pair, "loop") for pair in self._loop_pairs(drift)])

    def refine(self) -> None:
        """Without a loop, the local maps have left nothing to gain."""
        if not self.has_loops:
            return
        task = _Refinement([node.submap for node in self.nodes], self.poses, self._pairs())
        (self.poses,) = self._map_scans(self._setup, _refine, [task])
        for link, outcome in self.outcomes.items():
            source, target = self._ends(link)
            assert link.transform is not None
            assert link.anchors is not None
            error = self.poses[source].inverse() @ self.poses[target] @ link.transform
            self.outcomes[link] = outcome._replace(residual=motion.rms_shift(error, link.anchors))

    def _pairs(self) -> list[tuple[int, int]]:
        """The source and target of each edge that the graph has kept."""
        kept = [self._ends(link) for link, outcome in self.outcomes.items() if outcome.weight]
        return sorted({*kept, *((edge.source, edge.target) for edge in self._steps)})

    def _tracked_edges(self) -> Iterator[pose_graph.Edge]:
        latest: dict[int, int] = {}
        for source, node in enumerate(self.nodes):
            if node.track in latest:
                target = latest[node.track]
                step = self.nodes[target].tracked.inverse() @ node.tracked
                yield pose_graph.Edge(source, target, step, anchors=self._samples[source])
            latest[node.track] = source

    def _bridge(self, pairs: Sequence[tuple[int, int]]) -> None:
        apart = [(one, other) for one, other in pairs if self.roots[one] != self.roots[other]]
        self._register([self._attempt(*pair, "bridge") for pair in apart])

    def _bridge_look_alikes(self, numbers: list[int]) -> None:
        """Each group but the largest tries its likeliest partner outside, a few times."""
        submaps = [self.nodes[number].submap for number in numbers]
        scores = retrieval.similarity(self._map_scans(self._setup, _describe, submaps))
        self.descriptor_sets += len(submaps)
        for _ in range(3 + math.ceil(math.log2(len(numbers)))):
            roots = np.array(self.roots)[numbers]
            groups, sizes = np.unique(roots, return_counts=True)
            pairs = []
            for root in np.delete(groups, sizes.argmax()):
                inside, outside = np.flatnonzero(roots == root), np.flatnonzero(roots != root)
                block = scores[np.ix_(inside, outside)]
                row, column = np.unravel_index(block.argmax(), block.shape)
                one, other = inside[row], outside[column]
                scores[one, other] = scores[other, one] = -1
                pairs.append((numbers[one], numbers[other]))
            self._bridge(pairs)

    def _loop_pairs(self, drift: float) -> Iterator[tuple[int, int]]:
        edges = self._pairs()
        if not edges:
            return
        # The distance travelled counts turns too, so that a sensor can come round on the spot.
        travel = [
            motion.rms_shift(
                self.poses[target].inverse() @ self.poses[source], self._samples[source]
            )
            for source, target in edges
        ]
        shape = len(self.nodes), len(self.nodes)
        graph = sparse.csr_matrix((np.add(travel, 1e-30), tuple(zip(*edges, strict=True))), shape)
        graph = graph.maximum(graph.T)
        centres = np.array(
            [
                pose.apply(node.submap.centre)
                for pose, node in zip(self.poses, self.nodes, strict=True)
            ]
        )
        for source, radius in enumerate(self._radii):
            way = dijkstra(graph, indices=source)[:source]
            gaps = lengths(centres[:source] - centres[source])
            distant = np.isfinite(way) & (way > _LEAST_LOOP_LENGTH * radius)
            near = gaps < _OVERLAP_RADII * radius + drift * np.where(distant, way, 0)
            candidates = np.flatnonzero(distant & near)
            for target in candidates[np.argsort(gaps[candidates], kind="stable")].tolist():
                if (source, target) not in self._tried:
                    yield source, target
                    break

    def _attempt(self, one: int, other: int, kind: str) -> _Pair:
        """The later submap is the source. A loop starts from the graph, a bridge from the user."""
        target, source = sorted((one, other))
        onto, moving = self.nodes[target], self.nodes[source]
        attempt = Attempt(moving.submap.anchor, onto.submap.anchor, kind)
        if kind == "loop":
            attempt = replace(attempt, start=self.poses[target].inverse() @ self.poses[source])
        elif moving.start and onto.start:
            start = onto.start.inverse() @ moving.start
            attempt = replace(attempt, start=start, start_is_users=True)
        return _Pair(attempt, moving.submap, onto.submap)

    def _register(self, pairs: Sequence[_Pair]) -> None:
        """Registers each pair that has not been tried, and solves the graph."""
        new = []
        for pair in pairs:
            ends = self._node_of[pair.attempt.source], self._node_of[pair.attempt.target]
            if ends not in self._tried:
                self._tried.add(ends)
                new.append(pair)
        links = self._map_scans(self._setup, _register, new)
        self.links += links
        self.descriptor_sets += sum(link.described for link in links)
        if any(link.transform for link in links):
            self._solve()

    def _solve(self) -> None:
        fitted = [link for link in self.links if link.transform]
        edges = [*self._steps]
        for link in fitted:
            source, target = self._ends(link)
            edges.append(replace(edge_of(link), source=source, target=target))
        poses, _, self.roots = pose_graph.chain([Sim3()] * len(self.nodes), edges)
        radius = float(np.median(self._radii))
        solved = pose_graph.optimise(poses, edges, scaled=False, radius=radius, soft=True)
        self.poses = solved.poses
        for edge, link in enumerate(fitted, len(self._steps)):
            self.outcomes[link] = EdgeOutcome(solved.weights[edge], solved.residuals[edge])

    def _ends(self, link: Link) -> tuple[int, int]:
        return self._node_of[link.attempt.source], self._node_of[link.attempt.target]


def _sample(submap: Submap) -> Array:
    return submap.points[:: len(submap.points) // _SAMPLE_POINTS + 1] + submap.centre


class _Pair(NamedTuple):
    attempt: Attempt
    source: Submap
    target: Submap


def _register(cache: ScanCache, pair: _Pair) -> Link:
    source, target = (SharedScan(cache.backend, one.cloud) for one in (pair.source, pair.target))
    link = link_scans(source, target, pair.attempt, cache.setup.options)
    if link.transform and not _agree(cache, pair, link.transform):
        cause = "the ground and walls fit, but too little of what stands across them"
        link = Link(pair.attempt, reason=cause, code="no_match", confidence=link.confidence)
    link.described = source.described + target.described
    return link


def _agree(cache: ScanCache, pair: _Pair, transform: Sim3) -> bool:
    """The check of a tracked step, on the part of the source that is within the target's range."""
    source, target = pair.source, pair.target
    reach = np.quantile(lengths(target.points), _IN_RANGE)
    centre = transform.inverse().apply(target.centre)
    cloud = source.cloud
    shared = cloud[lengths(cloud - centre) < reach]
    if len(shared) < FEWEST_POINTS:
        return False
    voxel = max(source.voxel, target.voxel)
    moving = Patch(cache.backend, shared, shared.mean(axis=0), voxel)
    onto = Patch(cache.backend, target.cloud, target.centre, voxel)
    found = match(moving, onto, transform, cache.setup.options, near=True)
    moved = motion.rms_shift(transform.inverse() @ found.pose, shared)
    return steps.bears_out(found) and (found.slides or moved < voxel)


def _describe(cache: ScanCache, submap: Submap) -> Array:
    scan = Scan(cache.backend, submap.cloud)
    descriptors = cache.backend.host(scan.describe(scan.voxel_for(COARSE_POINTS)).descriptors)
    rows = np.random.default_rng(0).permutation(len(descriptors))[:_DESCRIPTORS]
    return descriptors[rows].astype(np.float16)


class _Refinement(NamedTuple):
    submaps: Sequence[Submap]
    poses: Sequence[Sim3]
    pairs: Sequence[tuple[int, int]]


def _refine(cache: ScanCache, task: _Refinement) -> list[Sim3]:
    largest = max(len(submap.points) for submap in task.submaps)

    @functools.lru_cache(max(_HELD_POINTS // largest, 2))
    def scan(node: int) -> Scan:
        return Scan(cache.backend, task.submaps[node].cloud)

    def equations(queries: Sequence[joint.Query]) -> list[joint.Equations]:
        options = cache.setup.options
        return [
            joint.equations(scan(one.source), scan(one.target), one, options) for one in queries
        ]

    return joint.adjust(task.poses, task.pairs, equations, False, _PASSES)
