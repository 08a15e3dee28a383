"""The two inputs of a comparison, as poses or as positions, in Cartesian coordinates."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from regcli.backends.tensors import poses_to_host, to_host
from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.io import positions, trajectories, transforms
from regcli.io.detection import unpacked
from regcli.io.files import PathLike, about, label, read_bytes, split_key
from regcli.io.poses import arrays
from regcli.jobs.traj.geodesy import Projection
from regcli.jobs.traj.options import POSITION_FORMATS


def load(given: Any, format: str | None, decimal: str | None, role: str) -> Trajectory:
    """From a path or an array. `role` is "estimate" or "reference".

    A result of the format "gps" is still in degrees.
    """
    choices = (*trajectories.FORMATS, *POSITION_FORMATS)
    if format not in (None, *choices):
        raise InputError(f"--{role}-format cannot be {format!r}; choose from {', '.join(choices)}")
    if isinstance(given, str | os.PathLike):
        return read(os.fspath(given), format, decimal, role)
    array = poses_to_host(given, f"the {role}")
    with about(f"the {role}"):
        poses = _from_array(array, format)
        if format is None and positions.may_be_degrees(poses.positions):
            raise InputError(
                "its positions look like latitude, longitude and height; give "
                f"{role}_format='gps' if they are, and {poses.format!r} if they are lengths"
            )
    return poses


def read(path: PathLike, format: str | None, decimal: str | None, role: str) -> Trajectory:
    poses = _read_any(path, format, decimal)
    may_be_unlabelled = format is None and poses.format not in ("gps", "recording")
    if may_be_unlabelled and positions.may_be_degrees(poses.positions):
        raise InputError(
            f"{label(path)}: its positions look like latitude, longitude and height; if they are, "
            "name the columns in a header, such as `time lat lon alt`, and if they are lengths, "
            f"give --{role}-format {poses.format}"
        )
    return poses


def _from_array(array: Array, format: str | None) -> Trajectory:
    """As the same array would be read from an NPY."""
    if array.size == 0:
        raise InputError("it has no poses")
    is_narrow = array.shape[1:] in ((3,), (4,))
    if format in POSITION_FORMATS or (format is None and is_narrow and not arrays.guess(array)):
        return positions.from_array(array, format == "gps")
    return arrays.parse(array, format)


def _read_any(path: PathLike, format: str | None, decimal: str | None) -> Trajectory:
    is_one_file = not os.path.isdir(path) and split_key(path)[1] is None
    if not is_one_file or format not in (None, *POSITION_FORMATS):
        return trajectories.read_trajectory(path, format, decimal)
    with about(path):
        data = unpacked(read_bytes(path))
    if format is None:
        try:
            return trajectories.parse_trajectory(path, data, None, decimal)
        except InputError:
            if not positions.may_hold(data) or trajectories.holds_poses(path, data, decimal):
                raise
    with about(path):
        found = positions.parse(data, POSITION_FORMATS.get(format or ""), decimal)
    return replace(found, notes=tuple(f"{label(path)}: {note}" for note in found.notes))


def project(
    estimate: Trajectory, reference: Trajectory, crs: str | None
) -> tuple[Trajectory, Trajectory, Projection | None]:
    """Both in lengths. Whichever are in degrees share one projection, the reference's if it can."""
    in_degrees = [poses for poses in (reference, estimate) if poses.format == "gps"]
    if not in_degrees:
        if crs is not None:
            raise InputError(
                "--crs projects latitude and longitude, and neither file has them; drop it, or "
                "name the columns in a header, such as `time lat lon alt`"
            )
        return estimate, reference, None
    degrees = in_degrees[0].positions
    first = degrees[finite_rows(degrees).argmax()]
    projection = Projection.about(first) if crs is None else Projection.named(crs, first)
    estimate, reference = (
        replace(poses, positions=projection.apply(poses.positions))
        if poses.format == "gps"
        else poses
        for poses in (estimate, reference)
    )
    return estimate, replace(reference, notes=reference.notes + projection.notes), projection


def read_extrinsic(given: Any) -> Sim3:
    """From a path, a matrix or a `Sim3`."""
    if isinstance(given, str | os.PathLike):
        given = transforms.read_transform(given)
    elif not isinstance(given, Sim3):
        given = Sim3.from_matrix(to_host(given, "--extrinsic"))
    if abs(given.scale - 1) > 5e-3:
        raise InputError(
            f"--extrinsic must be rigid, and this one has a scale of {given.scale:.6g}; "
            "the scale between the two paths is found by the fit"
        )
    return Sim3(1.0, given.rotation, given.translation)
