"""`regcli convert` and `regcli apply`: read a cloud or a trajectory, perhaps move it, write it."""

from __future__ import annotations

from typing import Any

from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.core.trajectory import Trajectory
from regcli.io import clouds, trajectories
from regcli.io.files import check_outputs, suffix
from regcli.io.hints import Hints
from regcli.io.pose_formats import TRAJECTORY_FORMATS
from regcli.io.transforms import read_transform
from regcli.report.document import SCHEMA


def rewrite_cloud(
    source: str,
    out: str,
    format: str | None,
    encoding: str | None,
    transform: str | None,
    inverse: bool,
    progress: Listener,
    hints: Hints | None = None,
    kind: str | None = None,
) -> dict[str, Any]:
    """Returns the JSON report. `transform` names a file, and `kind` is the value of `--as`."""
    hints = hints or Hints()
    if source == transform == "-":
        raise InputError("only one input can be '-', standard input; save the other to a file")
    inputs = [path for path in (source, transform, hints.intrinsics) if isinstance(path, str)]
    check_outputs([out], inputs)
    _check_format(out, format, encoding)

    motion = None if transform is None else read_transform(transform)
    progress(f"reading {source}")
    data = trajectories.read_either(source, kind, hints)
    if motion:
        data = data.moved(motion.inverse() if inverse else motion)

    progress(f"writing {out}")
    if isinstance(data, Trajectory):
        format = trajectories.output_format(out, data, format)
        warnings = trajectories.write_trajectory(out, data, format, encoding)
        counted = "poses"
    else:
        format = clouds.output_format(out, format, encoding)
        warnings = clouds.write_cloud(out, data, format, encoding)
        counted = "points"
    return {
        "schema": SCHEMA,
        "output": out,
        "format": format,
        counted: len(data),
        "warnings": [*data.notes, *warnings],
    }


def _check_format(out: str, format: str | None, encoding: str | None) -> None:
    """Refuse, before reading, an output that could hold neither a cloud nor a trajectory."""
    extension = suffix(out.lower().removesuffix(".gz"))[1:]
    # Without an extension, a trajectory is written in its own format.
    if (format or extension) in ("", *TRAJECTORY_FORMATS):
        return
    try:
        clouds.output_format(out, format, encoding)
    except InputError as error:
        listed = ", ".join(TRAJECTORY_FORMATS)
        raise InputError(f"{error}; for a trajectory also {listed}") from None
