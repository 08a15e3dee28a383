"""`regcli info`: the facts about a cloud, a trajectory, a recording or a folder of scans."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from regcli.core.arrays import Array, blocks, bounds
from regcli.core.cloud import Cloud
from regcli.core.stages import Listener
from regcli.core.trajectory import Trajectory
from regcli.io import colmap, recordings
from regcli.io.clouds import read_cloud
from regcli.io.files import about
from regcli.io.hints import Hints
from regcli.io.point_times import point_times
from regcli.io.scan_folders import scans_in, stamps_of
from regcli.io.trajectories import read_either
from regcli.report.document import SCHEMA


def describe(path: str, kind: str | None, hints: Hints, progress: Listener) -> dict[str, Any]:
    """The JSON report. `kind` is the value of `--as`."""
    progress(f"reading {path}")
    with about(path):
        address = recordings.address_of(path)
        if address and kind is None and (facts := _recording_facts(address)):
            return {"schema": SCHEMA, "file": path, **facts}
        if not address and kind is None and os.path.isdir(path) and not colmap.is_model(path):
            paths, left_out = scans_in(path)
            stamps, notes = stamps_of(paths)
            facts = _scan_facts(paths, stamps, "", left_out + notes, hints)
            return {"schema": SCHEMA, "file": path, **facts}
    data = read_either(path, kind, hints)
    facts = _trajectory_facts(data) if isinstance(data, Trajectory) else _cloud_facts(data)
    return {"schema": SCHEMA, "file": path, **facts, "warnings": data.notes}


def summary(report: dict[str, Any]) -> list[tuple[str, str]]:
    """The report's facts as labelled lines, without the empty ones."""
    lines = [
        (key.replace("_", " "), _as_text(value))
        for key, value in report.items()
        if key not in ("schema", "warnings", "topics") and value not in ([], None)
    ]
    for index, topic in enumerate(report.get("topics", [])):
        holds = f" ({topic['holds']})" if topic["holds"] else ""
        words = f"{topic['name']}: {topic['messages']:,} {topic['type']}{holds}"
        lines.append(("" if index else "topics", words))
    return lines


def _recording_facts(address: recordings.Address) -> dict[str, Any] | None:
    """Of a whole recording, or of a topic's scans. None for one scan, and for poses."""
    from regcli.io.recordings import contents, scans

    if address.is_bare:
        found = contents.read_contents(address.file)
        return {
            "kind": "recording",
            "format": found.format,
            "messages": sum(topic.length for topic in found.topics),
            "start": found.start,
            "duration": found.duration,
            "topics": [
                {"name": each.name, "type": each.type, "messages": each.length, "holds": each.kind}
                for each in found.topics
            ],
            "warnings": [f"{address.file}: {note}" for note in found.notes],
        }
    if len(address.numbers or ()) == 1 or contents.kind_at(address) != "scans":
        return None
    listing = scans.list_topic(address)
    stamps = [stamp / 10**9 for stamp in listing.stamps]
    return _scan_facts(listing.paths, stamps, listing.frame, listing.notes, Hints())


def _scan_facts(
    paths: list[str], stamps: list[float] | None, frame: str, notes: list[str], hints: Hints
) -> dict[str, Any]:
    """The points and fields are those of the first scan."""
    first = read_cloud(paths[0], hints=hints)
    times = point_times(first, stamps[0] if stamps else None)
    return {
        "kind": "scans",
        "format": first.format,
        "scans": len(paths),
        **_time_facts(np.array(stamps) if stamps else None),
        "frame": frame or None,
        "points": len(first),
        "fields": list(first.fields),
        "point_times": None if times is None else np.round([times.min(), times.max()], 6).tolist(),
        "warnings": [*notes, *first.notes],
    }


def _time_facts(stamps: Array | None) -> dict[str, float | None]:
    if stamps is None:
        return {"start": None, "duration": None, "rate": None}
    start = float(stamps.min())
    seconds = float(stamps.max()) - start
    rate = round((len(stamps) - 1) / seconds, 6) if seconds else None
    return {"start": start, "duration": round(seconds, 6), "rate": rate}


def _cloud_facts(cloud: Cloud) -> dict[str, Any]:
    points = cloud.points
    low, high, finite = bounds(points)
    at_origin = sum(int((~points[rows].any(axis=1)).sum()) for rows in blocks(len(cloud)))
    was_widened = cloud.single and points.dtype.itemsize > 4  # the file declares float32
    return {
        "kind": "cloud",
        "format": cloud.format,
        "points": len(cloud),
        "non_finite": len(cloud) - finite,
        "at_origin": at_origin,
        "grid": list(cloud.grid),
        "dtype": "float32" if was_widened else points.dtype.name,
        "min": low.tolist(),
        "max": high.tolist(),
        "crs": cloud.crs.name if cloud.crs else None,
        "fields": list(cloud.fields),
        "other": list(cloud.native_parts),
    }


def _trajectory_facts(trajectory: Trajectory) -> dict[str, Any]:
    low, high, finite = bounds(trajectory.positions)
    return {
        "kind": "trajectory",
        "format": trajectory.format,
        "poses": len(trajectory),
        "non_finite": len(trajectory) - finite,
        **_time_facts(trajectory.stamps),
        "path_length": None if trajectory.format == "gps" else trajectory.path_length,
        "min": low.tolist(),
        "max": high.tolist(),
        "other": list(trajectory.unread),
    }


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(f"{item:.10g}" if isinstance(item, float) else str(item) for item in value)
    if isinstance(value, float):
        return repr(round(value, 6))
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)
