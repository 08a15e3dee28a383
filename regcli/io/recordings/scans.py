"""A topic of clouds: the list of its scans, and any one of them by its number."""

from __future__ import annotations

import bisect
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import blocks, finite_rows
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.files import about, input_files, reading_errors
from regcli.io.recordings import Address, bag
from regcli.io.recordings.messages import Scan, scan_of

_lock = threading.Lock()  # over the open topics, each of which has one position


class Listing(NamedTuple):
    paths: list[str]  # for `read_cloud`
    stamps: list[int]  # nanoseconds
    frame: str
    notes: list[str]


class _OpenTopic:
    """Streams on from the last message, and goes back by the logged times that it has seen."""

    def __init__(self, file: str, topic: str | None) -> None:
        self.recording = bag.Recording(file)
        weakref.finalize(self, self.recording.close)
        self.topic = self.recording.choose(topic, "scans")
        self.logged: list[int] = []
        self._can_seek = self.recording.is_in_order
        self._stream: Iterator[bag.Message] | None = None
        self._next = 0

    def scan(self, number: int) -> Scan | None:
        """None past the last message."""
        known = min(number, len(self.logged) - 1)
        seek = 0
        if self._can_seek and known > 0:
            seek = bisect.bisect_left(self.logged, self.logged[known])
        stream, self._stream = self._stream, None  # one that fails or ends is not used again
        if stream is None or not seek <= self._next <= number:
            stream = self.recording.messages([self.topic], self.logged[seek] if seek else None)
            self._next = seek
        for message in stream:
            if self._next == len(self.logged):
                self.logged.append(message.logged)
            self._next += 1
            if self._next > number:
                self._stream = stream
                with about(f"message {number}"), np.errstate(invalid="ignore"):
                    return scan_of(self.recording, message)
        return None


@functools.lru_cache(maxsize=4)
def _kept_open(file: str, version: object) -> dict[str | None, _OpenTopic]:
    return {}


def _opened(address: Address) -> _OpenTopic:
    if address.frames:
        raise InputError("PARENT.CHILD chooses frames of a TF topic, which holds no scans")
    with reading_errors():
        statuses = [os.stat(file) for file in input_files(address.file) if os.path.isfile(file)]
    # A forked process must not share its parent's position in the file.
    version = os.getpid(), *((each.st_ino, each.st_size, each.st_mtime_ns) for each in statuses)
    topics = _kept_open(address.file, version)
    if address.topic not in topics:
        opened = _OpenTopic(address.file, address.topic)
        topics[address.topic] = topics.setdefault(opened.topic.name, opened)
    return topics[address.topic]


def list_topic(address: Address) -> Listing:
    """Reads the topic through once, as only the messages themselves have the sensor's stamps."""
    numbers, stamps, frames, empty = [], [], [], 0
    with _lock:
        opened = _opened(address)
        number = address.numbers.start if address.numbers else 0
        while (not address.numbers or number in address.numbers) and (scan := opened.scan(number)):
            if _has_points(scan.cloud):
                numbers.append(number)
                stamps.append(scan.stamp)
                frames.append(scan.frame)
            else:
                empty += 1
            number += 1
    if not numbers:
        raise InputError("its scans are all empty") if empty else _past_the_end(opened)
    stamps, notes = bag.settled_stamps(stamps, [opened.logged[number] for number in numbers])
    notes += opened.recording.notes
    if not address.numbers or number in address.numbers:
        notes += opened.recording.shortfall(opened.topic, number)
    if empty:
        notes.append(f"scans left out, as they have no points: {empty:,}")
    if len(set(frames)) > 1:
        notes.append(f"its scans are in several frames: {bag.listed(sorted(set(frames)))}")
    name = f"{address.file}:{opened.topic.name}"
    paths = [f"{name}@{number}" for number in numbers]
    return Listing(paths, stamps, frames[0], [f"{name}: {note}" for note in notes])


def read_scan(address: Address) -> Scan:
    """The scan of the address's number, or the topic's only one."""
    with _lock:
        opened = _opened(address)
        numbers = address.numbers or range(opened.topic.length)
        if len(numbers) > 1:
            raise InputError(
                f"these are {len(numbers):,} scans, and not one cloud; choose one, as in "
                f"{address.file}:{opened.topic.name}@{numbers[0]}, or join them with `regcli merge`"
            )
        scan = opened.scan(numbers[0])
    if scan is None:
        raise _past_the_end(opened)
    return scan


def _past_the_end(opened: _OpenTopic) -> InputError:
    count = len(opened.logged)
    causes = [f"{opened.topic.name} has {count:,} messages, numbered from 0"]
    return InputError("; ".join(causes + opened.recording.shortfall(opened.topic, count)))


def _has_points(cloud: Cloud) -> bool:
    """A beam with no return is NaN or zero."""
    parts = (cloud.points[rows] for rows in blocks(len(cloud), 1024))
    return any(part[finite_rows(part)].any() for part in parts)
