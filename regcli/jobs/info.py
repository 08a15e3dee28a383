"""`regcli info`: the facts about a cloud or a trajectory."""

from __future__ import annotations

from typing import Any

from regcli.core.arrays import blocks, bounds
from regcli.core.cloud import Cloud
from regcli.core.stages import Listener
from regcli.core.trajectory import Trajectory
from regcli.io.hints import Hints
from regcli.io.trajectories import read_either
from regcli.report.document import SCHEMA


def describe(path: str, kind: str | None, hints: Hints, progress: Listener) -> dict[str, Any]:
    """The JSON report. `kind` is the value of `--as`."""
    progress(f"reading {path}")
    data = read_either(path, kind, hints)
    facts = _trajectory_facts(data) if isinstance(data, Trajectory) else _cloud_facts(data)
    return {"schema": SCHEMA, "file": path, **facts, "warnings": data.notes}


def summary(report: dict[str, Any]) -> list[tuple[str, str]]:
    """The report's facts as labelled lines, without the empty ones."""
    return [
        (key.replace("_", " "), _as_text(value))
        for key, value in report.items()
        if key not in ("schema", "warnings") and value not in ([], None)
    ]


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
    start = duration = rate = None
    if trajectory.stamps is not None:
        start = float(trajectory.stamps.min())
        seconds = float(trajectory.stamps.max()) - start
        duration = round(seconds, 6)
        rate = round((len(trajectory) - 1) / seconds, 6) if seconds else None
    return {
        "kind": "trajectory",
        "format": trajectory.format,
        "poses": len(trajectory),
        "non_finite": len(trajectory) - finite,
        "start": start,
        "duration": duration,
        "rate": rate,
        "path_length": trajectory.path_length,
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
