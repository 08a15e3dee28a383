"""What a merge's page and its plot both show: the maps, the paths and the links on them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.jobs.merge import maps
from regcli.jobs.merge.maps import GroupMap
from regcli.jobs.merge.plan import Merged, Plan
from regcli.report import content, wording
from regcli.report.content import Heading
from regcli.report.views.top import Top

Edge = dict[str, Any]  # one of the report's `edges`

# The classes of links and their colours, in the order in which they are drawn.
LINKS = {
    "refused": "#8a63d2",
    "kept": "#56b4e9",
    "loop": "#00a651",
    "weak": "#ff3dbb",
    "dropped": "#e00000",
}
DOUBTFUL = ("dropped", "weak", "refused")
NO_POINTS = "No scan has points to draw."
LOOP_NOTE = "The scan that is named first is orange, and the other blue."

_WEAK_CONFIDENCE = 0.9
_WEAK_WEIGHT = 0.5
_MAX_NUMBERS = 20  # beside the scans on a map
_NUMBER_GAP = 0.025  # between two, over the map's size

# Of the largest group, and of each of the next ones.
_MAX_SCANS = (480, 39, 39, 39)
_MAX_POINTS = (1_500_000, 150_000, 150_000, 150_000)
_MAX_PIXELS = (1500, 500, 500, 500)
_MAX_SCAN_POINTS = 150_000


def weakness(edge: Edge) -> str | None:
    """Why a kept link is weak."""
    if edge["confidence"] is not None and edge["confidence"] < _WEAK_CONFIDENCE:
        return "its own fit is unsure"
    if edge["weight"] is not None and edge["weight"] < _WEAK_WEIGHT:
        return "the other links pull against it"
    return None


def link_class(edge: Edge) -> str:
    if edge["status"] != "kept":
        return edge["status"]
    if weakness(edge):
        return "weak"
    return "loop" if edge["kind"] == "loop" else "kept"


class Path(NamedTuple):
    name: str
    colour: str
    places: Array  # a row for each scan of the group


class Links(NamedTuple):
    """The links of one class on one map."""

    name: str
    colour: str
    edges: list[Edge]
    ends: Array  # (n, 2, 2). A link to another group has both at its scan in this one

    @property
    def lines(self) -> Array:
        """x and y, with NaN between one link and the next."""
        return np.hstack([self.ends, np.full((len(self.ends), 1, 2), np.nan)]).reshape(-1, 2).T


class Sheet(NamedTuple):
    """One group from above."""

    title: str
    group: GroupMap
    top: Top
    paths: list[Path]  # the final one is last
    links: list[Links]

    @property
    def numbered(self) -> tuple[list[str], Array]:
        """Some scans' numbers, which do not cover each other, and their x and y."""
        scans, places = self.group.scans, self.paths[-1].places[:, :2]
        gap = _NUMBER_GAP * (self.top.high - self.top.low).max()
        stride = 1
        if len(scans) > 3 * _MAX_NUMBERS:
            stride = int(content.round_length(2.5 * len(scans) / _MAX_NUMBERS))
        rows = [0]
        for row in (len(scans) - 1, *range(0, len(scans), stride)):
            if lengths(places[rows] - places[row]).min() > gap:
                rows.append(row)
        return [str(scans[row]) for row in rows], places[rows]


@dataclass(frozen=True, eq=False)
class Overview:
    plan: Plan
    merged: Merged
    report: dict[str, Any]
    groups: list[GroupMap]  # the largest first
    loop: Edge | None  # the one that moved its two scans most
    loop_scans: list[Array]  # its source's points and its target's

    @classmethod
    def of(
        cls,
        plan: Plan,
        merged: Merged,
        report: dict[str, Any],
        read: Callable[[list[int]], Iterable[Array]],
    ) -> Overview:
        poses = merged.group_poses
        largest = sorted(merged.groups, key=len, reverse=True)[: len(_MAX_SCANS)]
        budgets: dict[int, int] = {}  # points, by scan
        for group, most, points in zip(largest, _MAX_SCANS, _MAX_POINTS, strict=False):
            chosen = maps.spaced(group, poses, most)
            budgets |= dict.fromkeys(chosen, min(points // len(chosen), _MAX_SCAN_POINTS))
        loop = _largest_loop(merged, report["edges"], set(largest[0]))
        ends = [loop["source"], loop["target"]] if loop else []

        wanted = sorted({*budgets, *ends})
        samples, close_ups = {}, {}
        for scan, cloud in zip(wanted, read(wanted), strict=True):
            if scan in ends:
                close_ups[scan] = maps.thinned(cloud, _MAX_SCAN_POINTS)
            if scan in budgets and len(sample := maps.thinned(cloud, budgets[scan])):
                samples[scan] = sample
        groups = [
            GroupMap(group, poses, {scan: samples[scan] for scan in group if scan in samples})
            for group in largest
        ]
        drawable = [group for group in groups if group.samples]
        return cls(plan, merged, report, drawable, loop, [close_ups[scan] for scan in ends])

    @property
    def heading(self) -> Heading:
        count, attached = len(self.merged.poses), len(self.merged.attached)
        verdict, colour = f"Merged {count:,} scans", content.GOOD
        if self.report["reason"]:
            verdict, colour = f"Failed: {attached:,} of {count:,} scans attached", content.BAD
        inputs = (self.name(0), "to", self.name(-1))
        return Heading(verdict, colour, inputs, self.report["reason"], self.report["warnings"])

    @property
    def has_path(self) -> bool:
        """Whether the largest group's scans were taken one after another by a moving sensor."""
        main = self.groups[0]
        return not self.plan.unordered and main.has_sensors and len(main.scans) > 1

    def name(self, scan: int) -> str:
        return self.report["scans"][scan]["path"]

    @cached_property
    def edges(self) -> dict[str, list[Edge]]:
        """By class."""
        found: dict[str, list[Edge]] = {name: [] for name in LINKS}
        for edge in self.report["edges"]:
            found[link_class(edge)].append(edge)
        return found

    @property
    def rated(self) -> dict[str, list[Edge]]:
        """The edges that have a confidence, in the classes that have any."""
        found = {
            name: [edge for edge in edges if edge["confidence"] is not None]
            for name, edges in self.edges.items()
        }
        return {name: edges for name, edges in found.items() if edges}

    @cached_property
    def sheets(self) -> list[Sheet]:
        return list(map(self._sheet, self.groups, _MAX_PIXELS))

    def _sheet(self, group: GroupMap, pixels: int) -> Sheet:
        title = "The map, from above"
        if len(self.merged.groups) > 1:
            first, count = group.scans[0], len(group.scans)
            title = f"Scan {first} and {count - 1:,} more" if count > 1 else f"Scan {first} alone"
            title += ", not attached" if first else ""
        final = group.places(group.poses)
        earlier = [
            ("--poses", "#8c6d31", self.plan.start),
            ("before", content.SOURCE, self.merged.before),
        ]
        paths = [
            Path(name, colour, group.places(poses)) for name, colour, poses in earlier if poses
        ]
        paths = [
            path for path in paths if (lengths(path.places - final) > 1e-6 * group.radius).any()
        ]
        paths.append(Path("after" if paths else "scans", content.TARGET, final))

        place = dict(zip(group.scans, final[:, :2], strict=True))
        links = []
        for name, colour in LINKS.items():
            edges, ends = [], []
            for edge in self.edges[name]:
                here = [place[scan] for scan in (edge["source"], edge["target"]) if scan in place]
                on_path = name == "kept" and edge["kind"] == "neighbour"
                if here and (self.plan.unordered or not on_path):
                    edges.append(edge)
                    ends.append([here[0], here[-1]])
            if edges:
                links.append(Links(name, colour, edges, np.array(ends)))
        return Sheet(title, group, group.top(pixels), paths, links)

    @cached_property
    def close_ups(self) -> dict[str, Top]:
        """The two scans of the largest loop from above, before and after, by title."""
        if not (self.loop and self.merged.before):
            return {}
        source, target = self.loop["source"], self.loop["target"]
        to_picture = self.groups[0].frame.from_world @ self.merged.group_poses[target]
        earlier = to_picture.apply(self.loop_scans[1])
        final = self.groups[0].frame.from_world @ self.merged.group_poses[source]
        centre = np.median(earlier, axis=0) + final.apply(np.median(self.loop_scans[0], axis=0))
        centre, half = centre / 2, 1.1 * self.groups[0].radius
        tops = {}
        for when, poses in (("before", self.merged.before), ("after", self.merged.group_poses)):
            later = (to_picture @ poses[target].inverse() @ poses[source]).apply(self.loop_scans[0])
            clouds = [(later, content.SOURCE), (earlier, content.TARGET)]
            tops[f"Loop {source} to {target}, {when}"] = Top.of(
                clouds, centre - half, centre + half, 330
            )
        return tops

    @property
    def facts(self) -> wording.Rows:
        report = self.report
        rows = [("refusal", report["code"])] if report["code"] else []
        sizes = sorted(map(len, self.merged.groups), reverse=True)
        if len(sizes) > 1:
            listed = ", ".join(f"{size:,}" for size in sizes[:8]) + ", ..." * (len(sizes) > 8)
            rows.append(("groups", f"{len(sizes):,}, of {listed} scans"))
        rows.append(("model", f"{report['model']}, {report['backend']} on {report['device']}"))
        statuses = Counter(edge["status"] for edge in report["edges"])
        loops = sum(edge["kind"] == "loop" and edge["status"] == "kept" for edge in report["edges"])
        kept = f"{statuses['kept']:,} kept (loops {loops:,}, weak {len(self.edges['weak']):,})"
        rows.append(
            ("links", f"{kept}, {statuses['dropped']:,} dropped, {statuses['refused']:,} refused")
        )
        if not self.sheets:
            return rows
        *earlier, final = self.sheets[0].paths
        if self.has_path:
            rows.append(("path", f"{lengths(np.diff(final.places, axis=0)).sum():,.5g} long"))
        for path in earlier:
            moves = lengths(path.places - final.places)
            scan = self.groups[0].scans[int(np.nanargmax(moves))]
            since = "from --poses" if path.name == "--poses" else "by loops and refinement"
            rows.append(("moved", f"up to {np.nanmax(moves):,.4g} {since}, at scan {scan}"))
        return rows

    @property
    def sampling_note(self) -> str:
        if not self.groups:
            return ""
        samples = [points for group in self.groups for points in group.samples.values()]
        main = self.groups[0]
        return (
            f"Drawn: {sum(map(len, samples)):,} points of {len(samples):,} scans. "
            f"Up is {main.frame.up_name}. Scans are numbered from 0, and marked at their "
            f"{'origins' if main.has_sensors else 'centres'}."
        )


def _largest_loop(merged: Merged, edges: list[Edge], group: set[int]) -> Edge | None:
    before, after = merged.before, merged.group_poses
    if not before:
        return None

    def correction(edge: Edge) -> float:
        source, target = edge["source"], edge["target"]
        change = before[source].inverse() @ before[target] @ after[target].inverse() @ after[source]
        turn = math.radians(change.degrees) * merged.sizes[source].radius
        return after[source].scale * (float(lengths(change.translation)) + turn)

    loops = [
        edge
        for edge in edges
        if edge["kind"] == "loop" and edge["status"] == "kept" and edge["source"] in group
    ]
    return max(loops, key=correction, default=None)
