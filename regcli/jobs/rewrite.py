"""`regcli convert` and `regcli apply`: read a cloud, poses, scans or a model, move it, write it."""

from __future__ import annotations

import os
from typing import Any

from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli.core.trajectory import Trajectory
from regcli.io import clouds, colmap, recordings, trajectories
from regcli.io.colmap.model import Model, check_model_output
from regcli.io.files import DESCRIPTORS, about, check_outputs, suffix
from regcli.io.formats import BY_NAME
from regcli.io.hints import Hints
from regcli.io.pose_formats import TRAJECTORY_FORMATS
from regcli.io.transforms import read_transform
from regcli.jobs.write_cloud import write_cloud
from regcli.report.document import SCHEMA

_MOVE_WHOLE = "for the whole model, give folders as IN and OUT"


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
    with about(source):
        address = recordings.address_of(source)
        is_model = colmap.is_model(source)
        if address and kind is None:
            kind = _recorded_kind(address, out, format)
    if address and kind == "cloud" and _names_a_folder_of_scans(out, format, address):
        from regcli.jobs.rewrite_scans import write_scans

        motion = _read_motion(transform, inverse)
        return write_scans(source, address, out, format or "pcd", encoding, motion, progress, hints)
    if is_model and _names_a_folder(out, format):
        _refuse_selection(hints, source, "a whole COLMAP model; name a cloud's file as OUT")
        check_model_output(out, inputs)
        return _rewrite_model(source, out, encoding, _read_motion(transform, inverse), progress)
    check_outputs([out], inputs)
    _check_format(out, format, encoding, is_model)
    if is_model and kind is None and _names_a_trajectory(out, format):
        kind = "colmap"

    motion = _read_motion(transform, inverse)
    progress(f"reading {source}")
    data = trajectories.read_either(source, kind, hints)
    if isinstance(data, Trajectory):
        _refuse_selection(hints, source, "a trajectory")
    if motion and data.format == "gps":
        raise InputError(f"{source}: a transform cannot move latitude and longitude")
    if motion:
        data = data.moved(motion)
    if data.format == "colmap":
        _check_model_part(out, data, format)

    progress(f"writing {out}")
    if isinstance(data, Trajectory):
        format = trajectories.output_format(out, data, format)
        warnings = trajectories.write_trajectory(out, data, format, encoding)
        if format == "colmap" and motion and colmap.model_files(os.path.dirname(source)):
            warnings.append(f"{source}: only the cameras moved, and not the points; {_MOVE_WHOLE}")
        counts = {"poses": len(data)}
    else:
        format = clouds.output_format(out, format, encoding)
        warnings = write_cloud(out, data, format=format, encoding=encoding)
        counts = {"points": len(data), "filtered": data.filtered}
    return {
        "schema": SCHEMA,
        "output": out,
        "format": format,
        **counts,
        "warnings": [*data.notes, *warnings],
    }


def _refuse_selection(hints: Hints, source: str, what: str) -> None:
    if hints.selection:
        raise InputError(f"{source}: {hints.selection} can filter a cloud, and not {what}")


def _read_motion(transform: str | None, inverse: bool) -> Sim3 | None:
    if transform is None:
        return None
    motion = read_transform(transform)
    return motion.inverse() if inverse else motion


def _extension(out: str) -> str:
    return suffix(out.lower().removesuffix(".gz"))[1:]


def _names_a_trajectory(out: str, format: str | None) -> bool:
    if not format and colmap.named_part(out) == "images":
        return True
    return (format or _extension(out)) in TRAJECTORY_FORMATS


def _names_a_folder(out: str, format: str | None) -> bool:
    """Whether OUT, for a COLMAP model, is to be the whole model and not one file."""
    if format not in (None, "", "colmap") or out == "-" or out.startswith(DESCRIPTORS):
        return False
    # A folder may be named as in `model.v2` or `scale_1.5`.
    has_extension = _extension(out).isalpha() or _extension(out) in (*BY_NAME, *TRAJECTORY_FORMATS)
    return os.path.isdir(out) or not has_extension


def _recorded_kind(address: recordings.Address, out: str, format: str | None) -> str:
    """The value of `--as` that the topic implies, or else that OUT does."""
    from regcli.io.recordings.contents import kind_at

    wanted = "poses" if _names_a_trajectory(out, format) else "scans"
    if (format or _extension(out)) in ("csv", "txt"):
        wanted = ""
    return "cloud" if kind_at(address, wanted) == "scans" else "tum"


def _names_a_folder_of_scans(out: str, format: str | None, address: recordings.Address) -> bool:
    if out.endswith(os.sep) or os.path.isdir(out):
        return True
    is_one_file = format and len(address.numbers or ()) == 1
    return not is_one_file and _names_a_folder(out, None)


def _rewrite_model(
    source: str, out: str, encoding: str | None, motion: Sim3 | None, progress: Listener
) -> dict[str, Any]:
    if encoding not in (None, "ascii", "binary"):
        raise InputError(f"--encoding is ascii or binary for a COLMAP model, and not {encoding!r}")
    progress(f"reading {source}")
    with about(source):
        model = Model(source)
    if motion:
        model.move(motion)
    progress(f"writing {out}")
    warnings = model.write(out, encoding == "binary" if encoding else model.is_binary)
    return {
        "schema": SCHEMA,
        "output": out,
        "format": "colmap",
        **model.counts,
        "warnings": [*model.notes, *warnings],
    }


def _check_model_part(out: str, data: Cloud | Trajectory, format: str | None) -> None:
    """Refuse one file of a model that COLMAP would ignore, or could not read."""
    if isinstance(data, Trajectory) and trajectories.output_format(out, data, format) == "colmap":
        if problem := trajectories.ignored_by_colmap(out, data):
            raise InputError(problem)
    elif colmap.named_part(out) and not format:
        raise InputError(f"{out}: this file of a COLMAP model is not written alone; {_MOVE_WHOLE}")


def _check_format(out: str, format: str | None, encoding: str | None, is_model: bool) -> None:
    """Refuse, before reading, an output that could hold neither a cloud nor a trajectory."""
    # Without an extension, a trajectory is written in its own format.
    if (format or _extension(out)) in ("", "json", *TRAJECTORY_FORMATS):
        return
    try:
        clouds.output_format(out, format, encoding)
    except InputError as error:
        listed = ", ".join(TRAJECTORY_FORMATS)
        folder = "; for the whole model, end the name with /" if is_model else ""
        raise InputError(f"{error}; for a trajectory also {listed}{folder}") from None
