"""A topic of poses as a trajectory, and the fixed transform between two frames."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.io.poses.checks import poses_of
from regcli.io.poses.found import invalid_pose_notes
from regcli.io.recordings import Address, bag, tf

_NO_ROTATION = (0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Recorded(Trajectory):
    """The poses of the frame `child` in `parent`. A name is empty if the messages give none."""

    parent: str = ""
    child: str = ""


def read_poses(address: Address) -> Recorded:
    """A NavSatFix gives the format "gps", whose positions are longitude, latitude and height."""
    if address.numbers:
        raise InputError("@ chooses among scans; a topic of poses is read whole")
    with closing(bag.Recording(address.file)) as recording:
        topic = recording.choose(address.topic, "poses")
        if topic.type == bag.TF:
            found = _from_tf(recording, topic, address.frames)
        elif address.frames:
            raise InputError(f"PARENT.CHILD chooses frames of a TF topic, and not of {topic.name}")
        else:
            found = (_from_path if topic.type == bag.PATH else _from_messages)(recording, topic)
    if not finite_rows(found.positions).any():
        raise InputError(f"{topic.name} has no valid position")
    invalid = invalid_pose_notes(found.positions, found.rotations, lambda row: f"pose {row}")
    return replace(found, notes=(*recording.notes, *found.notes, *invalid))


def read_fixed(address: Address) -> Sim3:
    """The transform from CHILD to PARENT, of FILE:/tf_static:PARENT.CHILD."""
    with closing(bag.Recording(address.file)) as recording:
        topic = recording.named(address.topic) if address.topic else None
        if topic is None or topic.type != bag.TF or not address.frames:
            raise InputError(
                "this is a recording; for the transform between two of its frames, write "
                f"{address.file}:/tf_static:PARENT.CHILD"
            )
        tree = tf.Tree(recording, tf.topics_beside(recording, topic.name))
    parent, child = tree.pair(address.frames)
    transform = _fixed(_route(tree, parent, child))
    if transform is None:
        raise InputError(
            f"{child} moves in {parent}, so this is a trajectory and not one transform"
        )
    return transform


def find_fixed(file: str, parent: str, child: str) -> Sim3 | None:
    """The transform from `child` to `parent`, if the recording's TF has one that never changes."""
    with closing(bag.Recording(file)) as recording:
        static = recording.fitting("static frames")
        moving = [topic for topic in recording.fitting("poses") if topic.type == bag.TF]
        # The static topics have few messages, and mostly suffice.
        for topics in (static, static + moving):
            route = tf.Tree(recording, topics).route(parent, child)
            if route is not None:
                return _fixed(route)
    return None


def _fixed(route: list[tf.Step]) -> Sim3 | None:
    if any(step.link.moves for step in route):
        return None
    return Sim3.from_matrix(tf.chained(route, np.zeros(1))[0])


def _route(tree: tf.Tree, parent: str, child: str) -> list[tf.Step]:
    route = tree.route(parent, child)
    if route is None:
        raise InputError(f"nothing connects {parent} and {child}; TF links {tree.listed()}")
    return route


def _from_tf(recording: bag.Recording, topic: bag.Topic, frames: str | None) -> Recorded:
    """A pose at each stamp of the link that is published most often, with the rest interpolated."""
    tree = tf.Tree(recording, tf.topics_beside(recording, topic.name))
    pair = tree.pair(frames) if frames else tree.only_motion()
    if pair is None:
        raise InputError(
            f"choose two frames, as in {recording.file}:{topic.name}:PARENT.CHILD; "
            f"it links {tree.listed()}"
        )
    parent, child = pair
    route = _route(tree, parent, child)
    links = [step.link for step in route if not step.link.is_latched]
    if not links:
        raise InputError(
            f"{child} is fixed in {parent}, so this is one transform and no trajectory"
        )
    stamps = np.unique(max(links, key=lambda link: (link.moves, len(link.stamps))).stamps)
    poses = tf.chained(route, stamps)
    known = np.isfinite(poses).all(axis=(1, 2))
    notes = list(tree.notes)
    if not frames and len(route) > 1:
        notes.append(f"these are the poses of {child} in {parent}; :PARENT.CHILD chooses others")
    if not known.any():
        raise InputError(f"the links from {parent} to {child} are never all known at one time")
    if not known.all():
        notes.append(f"poses left out, as a link is not known at their time: {(~known).sum():,}")
    poses = poses[known]
    return _recorded(poses[:, :3, 3], poses[:, :3, :3], stamps[known].tolist(), notes, *pair)


def _from_messages(recording: bag.Recording, topic: bag.Topic) -> Recorded:
    rows, stamps, logged, frames = [], [], [], set()
    for message in recording.messages([topic]):
        decoded = recording.decode(message)
        header = getattr(decoded, "header", None)
        rows.append(_row(decoded))
        logged.append(message.logged)
        stamps.append(bag.stamp_of(header) if header else message.logged)
        names = header.frame_id if header else "", getattr(decoded, "child_frame_id", "")
        frames.add(tuple(map(bag.frame_name, names)))
    if not rows:
        raise InputError(recording.shortfall(topic, 0)[0])
    if len(frames) > 1:
        pairs = sorted(".".join(filter(None, names)) or "no name" for names in frames)
        raise InputError(f"{topic.name} mixes the poses of several frames: {bag.listed(pairs)}")
    stamps, notes = bag.settled_stamps(stamps, logged)
    notes += recording.shortfall(topic, len(rows))
    positions, rotations = poses_of(np.array(rows))
    if topic.type != bag.FIX:
        found = _recorded(positions, rotations, stamps, notes, *frames.pop())
        return found if found.has_rotation.any() else replace(found, format="positions")
    if np.isnan(positions[:, 2]).all():
        positions[:, 2] = 0
        notes.append("no fix has an altitude, so every height is taken as 0")
    return replace(_recorded(positions, rotations, stamps, notes), format="gps")


def _from_path(recording: bag.Recording, topic: bag.Topic) -> Recorded:
    """Each message holds the whole path so far, so the last is the SLAM's final word."""
    last, longest, count = None, 0, 0
    for last in recording.messages([topic]):
        longest, count = max(longest, len(last.data)), count + 1
    notes = recording.shortfall(topic, count)
    if last is None:
        raise InputError(notes[0])
    path = recording.decode(last)
    if not path.poses:
        raise InputError(f"the last path of {topic.name} is empty")
    if len(last.data) < longest:
        notes.append("the last path is read, though an earlier one was longer")
    stamps = [bag.stamp_of(pose.header) for pose in path.poses]
    if len(set(stamps)) == 1:
        notes.append("the path's poses have no times of their own")
        stamps = []
    positions, rotations = poses_of(np.array([_row(pose) for pose in path.poses]))
    return _recorded(positions, rotations, stamps, notes, bag.frame_name(path.header.frame_id))


def _row(message: Any) -> tuple[float, ...]:
    """x y z qx qy qz qw."""
    if hasattr(message, "latitude"):
        has_fix = message.status.status != -1 and (message.latitude or message.longitude)
        place = message.longitude, message.latitude, message.altitude
        return (*(place if has_fix else (np.nan,) * 3), *_NO_ROTATION)
    if hasattr(message, "point"):
        return (message.point.x, message.point.y, message.point.z, *_NO_ROTATION)
    if hasattr(message, "transform"):
        return tf.pose_row(message.transform.translation, message.transform.rotation)
    while hasattr(message, "pose"):
        message = message.pose
    return tf.pose_row(message.position, message.orientation)


def _recorded(
    positions: Array,
    rotations: Array,
    stamps: list[int],
    notes: list[str],
    parent: str = "",
    child: str = "",
) -> Recorded:
    seconds = np.array([stamp / bag.NANOSECONDS for stamp in stamps]) if stamps else None
    return Recorded(
        positions,
        rotations,
        seconds,
        "recording",
        tuple(stamps),
        notes=tuple(notes),
        parent=parent,
        child=child,
    )
