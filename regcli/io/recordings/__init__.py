"""ROS 1 bags, ROS 2 bags and MCAP files. This module parses their addresses, and imports little.

`bag` reads messages through rosbags, and `messages` turns one into a cloud. `scans` reads a topic
of clouds, `poses` one of poses, and `tf` the tree of frames.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from regcli.core.errors import InputError
from regcli.io.files import PathLike, recording_format, split_key

_KEY = re.compile(r"([^:@]*)(?::([^@]+)|@([0-9]{1,18})(?:-([0-9]{1,18}))?)?")


class Address(NamedTuple):
    """FILE, FILE:TOPIC, FILE:TOPIC@NUMBER, FILE:TOPIC@FIRST-LAST or FILE:TOPIC:PARENT.CHILD."""

    file: str
    topic: str | None = None
    numbers: range | None = None  # of the messages, from 0
    frames: str | None = None

    @property
    def is_bare(self) -> bool:
        return self == Address(self.file)


def address_of(path: PathLike) -> Address | None:
    """None if `path` does not name a recording."""
    file, key = split_key(path)
    if recording_format(file) is None:
        return None
    found = _KEY.fullmatch(key or "")
    if not found or (found[4] and int(found[4]) < int(found[3])):
        raise InputError(
            "after a recording's name, expected :TOPIC, :TOPIC@NUMBER, :TOPIC@FIRST-LAST or "
            ":/tf:PARENT.CHILD"
        )
    topic, frames, first, last = found.groups()
    numbers = range(int(first), int(last or first) + 1) if first else None
    return Address(file, topic or None, numbers, frames)
