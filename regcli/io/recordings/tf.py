"""The tree of frames that a recording's TF topics describe."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.trajectory import Trajectory
from regcli.io.poses.checks import poses_of
from regcli.io.poses.found import matrices_of
from regcli.io.recordings import bag


def pose_row(position: Any, rotation: Any) -> tuple[float, ...]:
    return position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w


class Link:
    """The poses of a frame in its parent."""

    def __init__(self) -> None:
        self.stamps = array("q")
        self._values = array("d")
        self.is_latched = False

    def add(self, stamp: int, row: tuple[float, ...], is_latched: bool) -> None:
        if is_latched:  # a later static transform replaces an earlier one
            del self.stamps[:], self._values[:]
        self.stamps.append(stamp)
        self._values.extend(row)
        self.is_latched = is_latched

    @property
    def rows(self) -> Array:
        return np.array(self._values).reshape(-1, 7)

    @property
    def moves(self) -> bool:
        """ROS 1 repeats static transforms on /tf."""
        rows = self.rows
        return not np.allclose(rows, rows[0], rtol=0, atol=1e-9)

    def matrices(self, stamps: Array) -> Array:
        """NaN at the stamps, in nanoseconds, where the link is not known."""
        if not self.moves:
            return matrices_of(Trajectory(*poses_of(self.rows[:1])))
        origin = self.stamps[0]
        poses = Trajectory(*poses_of(self.rows), (np.array(self.stamps) - origin) / 1e9)
        return matrices_of(poses.at((stamps - origin) / 1e9))


class Step(NamedTuple):
    link: Link
    is_upward: bool  # from a child to its parent


class Tree:
    def __init__(self, recording: bag.Recording, topics: list[bag.Topic]) -> None:
        self.links: dict[str, dict[str, Link]] = {}  # by child, and then by parent
        counts = dict.fromkeys((topic.name for topic in topics), 0)
        for message in recording.messages(topics):
            counts[message.topic.name] += 1
            for each in recording.decode(message).transforms:
                parents = self.links.setdefault(bag.frame_name(each.child_frame_id), {})
                link = parents.setdefault(bag.frame_name(each.header.frame_id), Link())
                row = pose_row(each.transform.translation, each.transform.rotation)
                link.add(bag.stamp_of(each.header), row, message.topic.kind != "poses")
        self.notes = [n for topic in topics for n in recording.shortfall(topic, counts[topic.name])]

    @property
    def frames(self) -> set[str]:
        return {*self.links, *(parent for parents in self.links.values() for parent in parents)}

    def pair(self, written: str) -> tuple[str, str]:
        """The frames of PARENT.CHILD, whose names may have dots too."""
        for index in (index for index, letter in enumerate(written) if letter == "."):
            pair = bag.frame_name(written[:index]), bag.frame_name(written[index + 1 :])
            if self.frames.issuperset(pair):
                return pair
        raise InputError(f"{written} is not PARENT.CHILD of two frames; it links {self.listed()}")

    def listed(self) -> str:
        """The links, those that move first."""
        links = [
            (not link.moves, f"{parent}.{child}")
            for child, parents in self.links.items()
            for parent, link in parents.items()
        ]
        return bag.listed([name for _, name in sorted(links)]) or "none"

    def only_motion(self) -> tuple[str, str] | None:
        """The root and the last frame that moves, if all that move hang one under another."""
        moving = {
            child
            for child, parents in self.links.items()
            if any(link.moves for link in parents.values())
        }
        for child in moving:
            line = list(self._ancestors(child))
            if moving.issubset(line):
                return line[-1], child
        return None

    def route(self, parent: str, child: str) -> list[Step] | None:
        """The links from `parent` to `child`. None if the two are not connected."""
        up, down = list(self._ancestors(parent)), list(self._ancestors(child))
        common = next((frame for frame in up if frame in down), None)
        if common is None:
            return None
        steps = [Step(self._link(frame), True) for frame in up[: up.index(common)]]
        return steps + [
            Step(self._link(frame), False) for frame in down[: down.index(common)][::-1]
        ]

    def _link(self, child: str) -> Link:
        if len(self.links[child]) > 1:
            parents = bag.listed(sorted(self.links[child]))
            raise InputError(f"the frame {child} has several parents, so TF is no tree: {parents}")
        return next(iter(self.links[child].values()))

    def _ancestors(self, frame: str) -> Iterator[str]:
        """The frame itself, and those above it."""
        seen = set()
        while frame not in seen:
            seen.add(frame)
            yield frame
            frame = next(iter(self.links.get(frame, [frame])))


def topics_beside(recording: bag.Recording, name: str) -> list[bag.Topic]:
    """A TF topic and its static twin. Robots in other namespaces may reuse the frames' names."""
    stem = name.removesuffix("_static").strip("/")
    topics = [topic for topic in recording.topics if topic.type == bag.TF and topic.length]
    twins = [topic for topic in topics if topic.name.strip("/") in (stem, f"{stem}_static")]
    if any(topic.kind != "poses" for topic in twins):
        return twins
    return twins + [topic for topic in topics if topic.name.strip("/") == "tf_static"]


def chained(route: list[Step], stamps: Array) -> Array:
    """(N, 4, 4) poses of the route's last frame in its first."""
    poses = np.tile(np.eye(4), (len(stamps), 1, 1))
    for link, is_upward in route:
        matrices = link.matrices(stamps)
        if is_upward:
            matrices[:, :3, :3] = matrices[:, :3, :3].swapaxes(1, 2).copy()
            matrices[:, :3, 3:] = -matrices[:, :3, :3] @ matrices[:, :3, 3:]
        poses = poses @ matrices
    return poses
