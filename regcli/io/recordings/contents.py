"""What a recording holds, by its index."""

from __future__ import annotations

from contextlib import closing
from typing import NamedTuple

from regcli.core.errors import InputError
from regcli.io.recordings import Address, bag


class Contents(NamedTuple):
    format: str
    topics: list[bag.Topic]
    start: float | None  # seconds, on the recorder's clock
    duration: float | None
    notes: list[str]


def read_contents(file: str) -> Contents:
    with closing(bag.Recording(file)) as recording:
        start = duration = None
        if any(topic.length for topic in recording.topics):
            first, last = recording.logged
            start, duration = first / bag.NANOSECONDS, (last - first) / bag.NANOSECONDS
        return Contents(recording.format, recording.topics, start, duration, recording.notes)


def kind_at(address: Address, wanted: str = "") -> str:
    """Whether this names "scans" or "poses". `wanted` decides if the recording has both."""
    if address.numbers or address.frames:
        return "scans" if address.numbers else "poses"
    with closing(bag.Recording(address.file)) as recording:
        if address.topic:
            topic = recording.named(address.topic)
            if topic.kind is None:
                raise InputError(f"{topic.name} holds {topic.type}, and neither scans nor poses")
            return "scans" if topic.kind == "scans" else "poses"
        scans, poses = recording.fitting("scans"), recording.fitting("poses")
    if scans and poses and not wanted:
        raise InputError(
            f"it has both scans and poses: {bag.listed([each.name for each in scans + poses])}; "
            f"choose a topic, as in {address.file}:{poses[0].name}"
        )
    if wanted == "poses" or (poses and not scans):
        return "poses"
    return "scans"
