"""A recording's topics and messages, streamed through rosbags."""

from __future__ import annotations

import functools
import itertools
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from regcli.core.errors import InputError
from regcli.io.files import input_files, recording_format, suffix

NANOSECONDS = 10**9
POINT_CLOUD = "sensor_msgs/msg/PointCloud2"
LASER_SCAN = "sensor_msgs/msg/LaserScan"
PATH = "nav_msgs/msg/Path"
FIX = "sensor_msgs/msg/NavSatFix"
TF = "tf2_msgs/msg/TFMessage"

# What each type of message that can be read holds.
KINDS = {
    POINT_CLOUD: "scans",
    "livox_ros_driver/msg/CustomMsg": "scans",
    "livox_ros_driver2/msg/CustomMsg": "scans",
    "livox_interfaces/msg/CustomMsg": "scans",
    LASER_SCAN: "scans",
    "nav_msgs/msg/Odometry": "poses",
    "geometry_msgs/msg/Pose": "poses",
    "geometry_msgs/msg/PoseStamped": "poses",
    "geometry_msgs/msg/PoseWithCovarianceStamped": "poses",
    "geometry_msgs/msg/TransformStamped": "poses",
    "geometry_msgs/msg/PointStamped": "poses",
    PATH: "poses",
    FIX: "poses",
    TF: "poses",
}
_OLD_TYPES = {"tf/msg/tfMessage": TF}
_EXTENSIONS = {"mcap": ".mcap", "sqlite3": ".db3"}  # rosbags goes by them
_REPAIRS = {
    "ros1": "`rosbag reindex`",
    "ros2": "`ros2 bag reindex`, after `mcap recover` or sqlite3's `.recover` on its last file",
    "mcap": "`mcap recover`",
    "sqlite3": "sqlite3's `.recover`",
}
_MOST_LISTED = 12


class Topic(NamedTuple):
    name: str
    type: str  # as ROS 2 spells it
    length: int  # its messages
    connections: tuple[Any, ...]

    @property
    def kind(self) -> str | None:
        """What it holds: "scans", "poses", "static frames", or None for anything else."""
        if self.type == TF and self.name.endswith("tf_static"):
            return "static frames"
        return KINDS.get(self.type)


class Message(NamedTuple):
    topic: Topic
    logged: int  # nanoseconds, on the recorder's clock
    data: bytes


class Recording:
    """An open recording. Only one of its `messages` may be under way at a time."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.format = recording_format(file) or ""
        self.is_ros1 = self.format == "ros1"
        self._check_files()
        with self._errors("nothing was read"):
            for part in input_files(file):
                # SQLite would read the missing end of its last page as zeros.
                if suffix(part) == ".db3" and os.path.getsize(part) % _page_size(part):
                    raise EOFError(f"{os.path.basename(part)} ends within a page")
            self._reader: Any = (rosbag1 if self.is_ros1 else rosbag2).Reader(Path(file))
            self._reader.open()
        by_topic: dict[tuple[str, str], list[Any]] = {}
        for connection in self._reader.connections:
            type = _OLD_TYPES.get(connection.msgtype, connection.msgtype)
            by_topic.setdefault((connection.topic, type), []).append(connection)
        self.topics = [
            Topic(name, type, sum(each.msgcount for each in connections), tuple(connections))
            for (name, type), connections in sorted(by_topic.items())
        ]
        self.notes = [
            f"{os.path.basename(part)}-wal has messages that a stopped recorder did not store, and "
            f"they were not read; store them with `sqlite3 {part} 'PRAGMA wal_checkpoint'`"
            for part in input_files(file)
            if os.path.isfile(f"{part}-wal") and os.path.getsize(f"{part}-wal")
        ]

    def close(self) -> None:
        self._reader.close()

    @property
    def logged(self) -> tuple[int, int]:
        """When the first and the last message were recorded."""
        return self._reader.start_time, self._reader.end_time - 1

    @property
    def is_in_order(self) -> bool:
        """Whether messages come by their logged times. A clock may be set back between files."""
        parts = self._reader.storage.storages if self.format == "ros2" else []
        spans = [part.metadata for part in parts if part.metadata.message_count]
        return all(a.end_time - 1 <= b.start_time for a, b in itertools.pairwise(spans))

    def named(self, name: str) -> Topic:
        """The leading slash may be left out."""
        found = [topic for topic in self.topics if topic.name.strip("/") == name.strip("/")]
        if not found:
            raise InputError(f"there is no topic {name}; {self._offer()}")
        return max(found, key=lambda topic: (topic.name == name, bool(topic.kind), topic.length))

    def choose(self, name: str | None, kind: str) -> Topic:
        """The topic of this name, or else the only one that holds `kind`."""
        if name is not None:
            topic = self.named(name)
            if topic.kind != kind:
                held = topic.kind or topic.type
                raise InputError(f"{topic.name} holds {held}, and not {kind}; {self._offer(kind)}")
            if not topic.length:
                raise InputError(f"{topic.name} has no messages; {self._offer(kind)}")
            return topic
        fitting = self.fitting(kind)
        # A 2D scan beside a cloud is mostly a slice of it.
        fitting = [topic for topic in fitting if topic.type != LASER_SCAN] or fitting
        if len(fitting) > 1:
            raise InputError(
                f"several topics hold {kind}: {listed([topic.name for topic in fitting])}; "
                f"choose one, as in {self.file}:{fitting[0].name}"
            )
        if not fitting:
            raise InputError(f"no topic holds {kind}; {self._offer()}")
        return fitting[0]

    def fitting(self, kind: str) -> list[Topic]:
        return [topic for topic in self.topics if topic.kind == kind and topic.length]

    def messages(self, topics: Sequence[Topic], start: int | None = None) -> Iterator[Message]:
        """Those logged from `start` on, in the order of the recording."""
        by_id = {connection.id: topic for topic in topics for connection in topic.connections}
        connections = [connection for topic in topics for connection in topic.connections]
        stream = self._reader.messages(connections, start) if connections else iter(())
        for count in itertools.count():
            with self._errors(f"it broke off after {count:,} messages"):
                found = next(stream, None)
            if found is None:
                return
            yield Message(by_id[found[0].id], found[1], found[2])

    def shortfall(self, topic: Topic, count: int) -> list[str]:
        """A warning if `count`, the messages that were found, is less than the index promised."""
        if count >= topic.length:
            return []
        return [f"the recording is cut off: read {count:,} of its {topic.length:,} messages"]

    def decode(self, message: Message) -> Any:
        store = _types(self.is_ros1)
        decode = store.deserialize_ros1 if self.is_ros1 else store.deserialize_cdr
        try:
            return decode(message.data, message.topic.type)
        except Exception as error:  # rosbags passes on those of struct, NumPy and the codecs
            raise InputError(f"a message is no valid {message.topic.type} ({error})") from None

    def _offer(self, kind: str | None = None) -> str:
        if kind and (fitting := self.fitting(kind)):
            return f"those that do: {listed([topic.name for topic in fitting])}"
        names = [topic.name for topic in self.topics if topic.length]
        return f"it has {listed(names)}" if names else "the recording is empty"

    def _check_files(self) -> None:
        extension = _EXTENSIONS.get(self.format)
        if extension and Path(self.file).suffix != extension:
            raise InputError(f"the name of this recording must end in {extension}; rename it")
        # rosbags hands the path to SQLite as a URI, unquoted.
        for part in input_files(self.file):
            if suffix(part) == ".db3" and (found := re.search(r"[#?]|%[0-9A-Fa-f]{2}", part)):
                raise InputError(f"SQLite cannot open a path with {found[0]} in it; rename it")
        if self.format == "ros2" and not os.path.isfile(os.path.join(self.file, "metadata.yaml")):
            part = next(
                part for part in input_files(self.file) if suffix(part) in _EXTENSIONS.values()
            )
            raise InputError(
                "this ROS 2 bag has no metadata.yaml, as when a recording is cut off; run "
                f"`ros2 bag reindex` on it, or name a file such as {part}"
            )

    @contextmanager
    def _errors(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # rosbags passes on those of struct, SQLite and the codecs
            is_explained = not isinstance(error, AssertionError | LookupError | struct.error)
            words = " ".join(str(error).split()).rstrip(".") if is_explained else ""
            detail = re.sub(r": \(.*", "", words) or "a bad record"
            raise InputError(
                f"the recording is cut off, damaged or of an unknown kind ({detail}), so "
                f"{outcome}; copy it again, or repair it with {_REPAIRS[self.format]}"
            ) from None


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def stamp_of(header: Any) -> int:
    return int(header.stamp.sec) * NANOSECONDS + int(header.stamp.nanosec)


def frame_name(name: str) -> str:
    """ROS 1 allows a leading slash, which means nothing."""
    return name.lstrip("/")


def settled_stamps(stamps: list[int], logged: list[int]) -> tuple[list[int], list[str]]:
    """The headers' stamps, unless the publisher did not fill them in; and warnings."""
    if len(stamps) > 1 and len(set(stamps)) == 1 and stamps != logged:
        return logged, ["its messages all have one stamp, so the times of recording are used"]
    late = sum(later <= earlier for earlier, later in itertools.pairwise(stamps))
    return stamps, [f"stamps that are not after the one before: {late:,}"] if late else []


def _page_size(database: str) -> int:
    with open(database, "rb") as file:
        size = int.from_bytes(file.read(18)[16:], "big")
    return size if size > 1 else 1 << 16


@functools.cache
def _types(is_ros1: bool) -> Any:
    """The standard messages. Theirs are the same in every release, and many bags define none."""
    if not is_ros1:
        return get_typestore(Stores.LATEST)
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TF))
    return store
