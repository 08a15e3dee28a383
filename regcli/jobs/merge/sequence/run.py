"""The stages of merging a dense sequence, in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from regcli.core.cloud import Cloud
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener, Stages
from regcli.jobs.merge.links import Setup
from regcli.jobs.merge.plan import EdgeOutcome, Merged, Plan
from regcli.jobs.merge.sequence import steps
from regcli.jobs.merge.sequence.loops import Node, SubmapGraph
from regcli.jobs.merge.sequence.path import Path, Velocities, residual
from regcli.jobs.merge.sequence.sweeps import Sweeps
from regcli.jobs.merge.sequence.tracking import Tracked, TrackTask, track_all
from regcli.jobs.merge.workers import MapScans
from regcli.registration import coordinate_systems


def merge_sequence(
    plan: Plan, setup: Setup, map_scans: MapScans, stages: Stages, tell: Listener | None
) -> Merged:
    """Tracking is one task. `tell` hears of each sweep, and so must be in that task's process."""
    with stages("track", "tracking the sweeps"):
        (tracked,) = map_scans(setup, track_all, [TrackTask(plan, tell)])
        paths = [Path(trail.placed) for trail in tracked.trails]
        graph = SubmapGraph(_nodes(plan, tracked, paths), setup, map_scans)
    with stages("join", "joining the tracks"):
        graph.join(_unjoinable(tracked, paths))
        groups, before = _place(len(plan.paths), paths, graph)
    with stages("loops", "closing loops"):
        graph.close_loops(plan.loops)
    with stages("refine", "refining all poses together"):
        graph.refine()
        _, poses = _place(len(plan.paths), paths, graph)

    tracked_links = [link for path in paths for link in path.links()]
    outcomes = {link: EdgeOutcome(1.0, residual(link, poses)) for link in tracked_links}
    neighbours = sorted(tracked_links + tracked.refused, key=lambda link: link.attempt.source)
    velocities = {index: pair for path in paths for index, pair in path.velocities.items()}
    attached = set(groups[0])
    return Merged(
        poses=[pose if index in attached else None for index, pose in enumerate(poses)],
        groups=groups,
        sizes=tracked.sizes,
        links=neighbours + graph.links,
        outcomes=outcomes | graph.outcomes,
        descriptor_sets=graph.descriptor_sets + sum(one.descriptor_sets for one in tracked.trails),
        warnings=_warnings(plan, tracked, graph),
        group_poses=poses,
        before=before,
        tracking={"submaps": len(graph.nodes), "deskewed": tracked.deskewed},
        read=partial(_read, Sweeps(plan), velocities),
    )


def _unjoinable(tracked: Tracked, paths: Sequence[Path]) -> set[int]:
    """The tracks that a search could only misplace: those that begin in a scene that repeats, and
    single sweeps that slide."""
    codes = defaultdict(set)
    for link in tracked.refused:
        codes[link.attempt.source].add(link.code)
        if link.code == steps.SLIDING.code:
            codes[link.attempt.target].add(link.code)
    return {
        track
        for track, path in enumerate(paths)
        if steps.AMBIGUOUS.code in codes[min(path.poses)]
        or (len(path.poses) == 1 and steps.SLIDING.code in codes[min(path.poses)])
    }


def _read(sweeps: Sweeps, velocities: dict[int, Velocities], index: int) -> Cloud:
    return sweeps.at_stamp(index, *velocities.get(index, np.zeros((2, 6))))


def _nodes(plan: Plan, tracked: Tracked, paths: Sequence[Path]) -> list[Node]:
    """The submaps move out of the trails, so that they are not held twice."""
    nodes = []
    for track, (trail, path) in enumerate(zip(tracked.trails, paths, strict=True)):
        while trail.submaps:
            submap = trail.submaps.pop()
            pose = path.poses[submap.anchor]
            start = plan.start[submap.anchor] if plan.start else None
            nodes.append(
                Node(submap.moved(pose.inverse()), track, pose, start, len(path.poses) == 1)
            )
    return sorted(nodes, key=lambda node: node.submap.anchor)


def _place(
    count: int, paths: Sequence[Path], graph: SubmapGraph
) -> tuple[list[list[int]], list[Sim3]]:
    """The groups, and each sweep's pose onto the first of its group."""
    anchors: dict[int, dict[int, Sim3]] = defaultdict(dict)
    root_of = {}
    for node, pose, root in zip(graph.nodes, graph.poses, graph.roots, strict=True):
        anchors[node.track][node.submap.anchor] = pose
        root_of[node.track] = root
    members: dict[int, dict[int, Sim3]] = defaultdict(dict)
    for track, path in enumerate(paths):
        members[root_of[track]] |= path.corrected(anchors[track], rigidly=not graph.has_loops)

    poses = [Sim3()] * count
    groups = [sorted(group) for group in members.values()]
    for (first, *others), group in zip(groups, members.values(), strict=True):
        back = group[first].inverse()
        for index in others:
            poses[index] = back @ group[index]
    shapeless = set(range(count)).difference(*groups)
    return sorted(groups + [[index] for index in shapeless]), poses


def _warnings(plan: Plan, tracked: Tracked, graph: SubmapGraph) -> list[str]:
    names = plan.paths
    warnings = [note for size in tracked.sizes for note in size.notes]
    first, *others = map(coordinate_systems.Declared, names, (size.crs for size in tracked.sizes))
    warnings += coordinate_systems.compare(others, first)
    placed = (one for trail in tracked.trails for one in trail.placed)
    guided = sorted(one.index for one in placed if one.match and one.match.slides)
    if guided:
        warnings.append(
            f"the geometry does not hold {len(guided):,} of the steps from {names[guided[0]]} to "
            f"{names[guided[-1]]} in some direction, so --poses decided that"
        )
    for link, outcome in graph.outcomes.items():
        pair = f"{names[link.attempt.source]} onto {names[link.attempt.target]}"
        if not outcome.weight:
            warnings.append(
                f"{pair}: dropped, because the other links put it {outcome.residual:.3g} away"
            )
        elif link.attempt.kind != "loop":
            warnings += [f"{pair}: {warning}" for warning in link.warnings]
    return warnings
