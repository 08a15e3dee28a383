"""`regcli info`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Json, Quiet, print_facts, print_json, warn

if TYPE_CHECKING:
    from regcli.core.cloud import Cloud
    from regcli.core.trajectory import Trajectory


def info(
    context: Context,
    file: Annotated[
        str, Argument(metavar="FILE", help="A cloud or a trajectory; - for standard input.")
    ],
    kind: flags.Kind = None,
    columns: flags.Columns = None,
    decimal: flags.Decimal = None,
    bin_columns: flags.BinColumns = None,
    intrinsics: flags.Intrinsics = None,
    depth_scale: flags.DepthScale = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Describe a cloud or a trajectory.

    Prints its format, size and bounds, and its fields or times.

    \b
    Examples:
      regcli info traj_reference.txt
      regcli info scan_a.ply --json | jq .points
    """
    from regcli.core.trajectory import Trajectory
    from regcli.io.hints import Hints
    from regcli.io.trajectories import read_either
    from regcli.report.document import SCHEMA
    from regcli.report.plain import Progress

    with Progress(quiet or file == "-") as progress:
        progress(f"reading {file}")
        found = read_either(file, kind, Hints(**flags.reading(context)))
        facts = {"file": file} | (
            _of_trajectory(found) if isinstance(found, Trajectory) else _of_cloud(found)
        )
    warn(found.notes)
    if json:
        print_json({"schema": SCHEMA, **facts, "warnings": found.notes})
    else:
        print_facts(
            (key.replace("_", " "), _words(value))
            for key, value in facts.items()
            if value not in ([], None)
        )


def _of_cloud(cloud: Cloud) -> dict[str, Any]:
    from regcli.core.arrays import blocks, bounds

    low, high, finite = bounds(cloud.points)
    return {
        "kind": "cloud",
        "format": cloud.format,
        "points": len(cloud),
        "non_finite": len(cloud) - finite,
        "at_origin": sum(
            int((~cloud.points[rows].any(axis=1)).sum()) for rows in blocks(len(cloud))
        ),
        "grid": list(cloud.grid),
        "dtype": "float32"
        if cloud.single and cloud.points.dtype.itemsize > 4
        else cloud.points.dtype.name,
        "min": low.tolist(),
        "max": high.tolist(),
        "fields": list(cloud.fields),
        "other": list(cloud.native_parts),
    }


def _of_trajectory(poses: Trajectory) -> dict[str, Any]:
    from regcli.core.arrays import bounds

    (low, high, finite), stamps = bounds(poses.positions), poses.stamps
    duration = None if stamps is None else float(stamps.max() - stamps.min())
    return {
        "kind": "trajectory",
        "format": poses.format,
        "poses": len(poses),
        "non_finite": len(poses) - finite,
        "start": None if stamps is None else float(stamps.min()),
        "duration": duration and round(duration, 6),
        "rate": round((len(poses) - 1) / duration, 6) if duration else None,
        "path_length": poses.path_length,
        "min": low.tolist(),
        "max": high.tolist(),
        "other": list(poses.unread),
    }


def _words(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(f"{item:.10g}" if isinstance(item, float) else str(item) for item in value)
    if isinstance(value, float):
        return repr(round(value, 6))
    return f"{value:,}" if isinstance(value, int) else str(value)
