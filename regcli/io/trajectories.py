"""Reading and writing trajectories, and reading a file that may be either a trajectory or a cloud.

The forms themselves are in `poses` and `colmap`.
"""

from __future__ import annotations

import gzip
import os
import re
from dataclasses import replace

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.trajectory import Trajectory
from regcli.io import colmap, formats, npy, npz, recordings
from regcli.io.clouds import parse_cloud, read_cloud, write_cloud
from regcli.io.colmap import images, points
from regcli.io.colmap.model import Model
from regcli.io.detection import detect, unpacked
from regcli.io.files import (
    Buffer,
    PathLike,
    about,
    label,
    read_bytes,
    recording_format,
    split_key,
    suffix,
    writing,
)
from regcli.io.hints import Hints
from regcli.io.pose_formats import TRAJECTORY_EXTENSIONS, TRAJECTORY_FORMATS
from regcli.io.poses import arrays, content, documents, stacked
from regcli.io.poses import writing as encoders
from regcli.io.poses.found import Guess, Stored, motion_of, native_of

FORMATS = TRAJECTORY_FORMATS
_INVERSE_KEYS = re.compile(r"w2c|world_?(2|to)_?cam|extrinsic")  # of arrays in an NPZ


def read_trajectory(
    path: PathLike, format: str | None = None, decimal: str | None = None
) -> Trajectory:
    """From a file, standard input for `-`, an NPZ's array, a recording, or a COLMAP model."""
    if format not in (None, *FORMATS):
        raise InputError(
            f"a trajectory's format cannot be {format!r}; choose from {', '.join(FORMATS)}"
        )
    with about(path):
        if address := recordings.address_of(path):
            from regcli.io.recordings.poses import read_poses

            return _with_path_in_notes(read_poses(address), path)
        if colmap.is_model(path):
            model = Model(path)
            found = Stored(**vars(model.trajectory()), native=model.files.get("frames"))
            return _with_path_in_notes(found, path)
        data = unpacked(read_bytes(split_key(path)[0]))
    return parse_trajectory(path, data, format, decimal)


def parse_trajectory(
    path: PathLike, data: Buffer, format: str | None = None, decimal: str | None = None
) -> Trajectory:
    """Parse the unpacked content of `path`."""
    file, key = split_key(path)
    if recording_format(file):
        return read_trajectory(path)
    with about(path):
        colmap.refuse_other_parts(file)
        module = _module(data, file)
        if module in ("npy", "npz"):
            found = _parse_array(data, key, format)
        elif key is not None:
            raise InputError(f"only an NPZ has arrays of poses to choose with ':{key}'")
        elif module == "colmap.images":
            found = images.parse_binary(data)
        elif module == "delimited":
            found = content.parse(data, format, decimal)
        else:
            raise InputError("this is not a trajectory; for point clouds, use `regcli align`")
    if found.format == "colmap":
        found = Stored(**vars(found), native=colmap.frames_beside(file))
    return _with_path_in_notes(found, path)


def holds_poses(path: PathLike, data: Buffer, decimal: str | None = None) -> bool:
    """Whether the unpacked content of `path` is, or may be, a trajectory."""
    with about(path):
        return _guess(path, data, decimal) is not None


def read_either(path: PathLike, kind: str | None, hints: Hints) -> Cloud | Trajectory:
    """`kind` is "cloud" or a trajectory's format.

    Without it the content decides, and a file that may be either is refused.
    """
    if kind not in (None, "cloud", *FORMATS):
        raise InputError(f"--as cannot be {kind!r}; choose from cloud, {', '.join(FORMATS)}")
    if kind in FORMATS:
        if hints.columns is not None:
            raise InputError(
                f"--columns is for clouds, and --as {kind} reads a trajectory; drop one of them"
            )
        return read_trajectory(path, kind, hints.decimal)
    with about(path):
        address = recordings.address_of(path)
        if address and kind is None:
            from regcli.io.recordings.contents import kind_at

            kind = "cloud" if kind_at(address) == "scans" else None
    if address and kind is None:
        return read_trajectory(path)
    if address or hints.columns is not None or os.path.isdir(path):
        return read_cloud(path, hints=hints)
    with about(path):
        stored = read_bytes(split_key(path)[0])
        data = unpacked(stored)
        guess = None if kind else _guess(path, data, hints.decimal)
        if guess and guess.doubt:
            raise InputError(
                f"this may be a trajectory or a cloud: {guess.doubt}; "
                f"give --as {guess.format} or --as cloud"
            )
    if guess:
        return parse_trajectory(path, data, None, hints.decimal)
    return parse_cloud(path, data, data is stored, replace(hints, whole=True), bool(kind))


def _with_path_in_notes(trajectory: Trajectory, path: PathLike) -> Trajectory:
    return replace(trajectory, notes=tuple(f"{label(path)}: {note}" for note in trajectory.notes))


def _module(data: Buffer, file: str) -> str | None:
    """The module in `regcli.io` that knows this kind of file."""
    if images.is_binary(data, file):
        return "colmap.images"
    try:
        module = detect(data, "")
    except InputError:
        return None
    return "colmap.points" if module == "delimited" and points.is_text(data, file) else module


def _guess(path: PathLike, data: Buffer, decimal: str | None) -> Guess | None:
    file, key = split_key(path)
    module = _module(data, file)
    if module == "colmap.images":
        return Guess("colmap")
    if module == "delimited" and key is None:
        return content.guess(data, decimal)
    if module == "npy" and key is None:
        return _guess_array(npy.parse(data))
    if module == "npz":
        archive = npz.Archive(data)
        if key is None and len(archive.keys) == 1:
            key = archive.keys[0]
        if key in archive.headers and arrays.may_be_poses(archive.headers[key].shape):
            return _guess_array(archive.load(key))
    return None


def _guess_array(array: Array) -> Guess | None:
    stacked.refuse_transform(np.atleast_2d(array))
    return arrays.guess(array)


def _parse_array(data: Buffer, key: str | None, format: str | None) -> Trajectory:
    if data[:6] == npy.MAGIC:
        return arrays.parse(npy.parse(data), format)
    archive = npz.Archive(data)
    shapes = {name: header.shape for name, header in archive.headers.items()}
    candidates = [name for name, shape in shapes.items() if arrays.may_be_poses(shape)]
    key = archive.choose(key, ("poses", "c2w"), candidates)
    found = arrays.parse(archive.load(key), format)
    if not _INVERSE_KEYS.search(key.lower()):
        return found
    # Depth-Anything-3 and VGGT keep 3x4 inverses under this name, and VGGT-Long 4x4 poses.
    if "extrinsic" in key.lower() and shapes[key][-2:] != (3, 4):
        raise InputError(
            f"under the name {key!r}, some programs store cameras' poses and others their "
            "inverses; save the array as c2w or as w2c"
        )
    rotations = found.rotations.swapaxes(1, 2)
    positions = -np.einsum("nij,nj->ni", rotations, found.positions)
    note = f"{key} is taken for world-to-camera matrices, and inverted into the cameras' poses"
    return replace(found, positions=positions, rotations=rotations, notes=(*found.notes, note))


def output_format(path: PathLike, trajectory: Trajectory, format: str | None = None) -> str:
    """`.txt` keeps the trajectory's own text format, and `.csv` is EuRoC.

    A cloud's format takes the positions, except that a moved array stays one in an `.npy`.
    """
    extension = suffix(os.fspath(path).lower().removesuffix(".gz"))[1:]
    chosen = format or extension
    if trajectory.format == "gps":
        with about("--format" if format else path):
            if chosen not in ("", "txt", "csv", "gps"):
                raise InputError(
                    "latitude and longitude are no lengths, and are written only as csv; "
                    "`regcli traj` projects them"
                )
        return "gps"
    if not format and extension == "npy" and trajectory.format == "array" and motion_of(trajectory):
        chosen = "array"
    elif (chosen == "txt" and trajectory.format in ("array", "nerf")) or (
        chosen in ("", "txt") and trajectory.format not in FORMATS
    ):
        chosen = "kitti" if trajectory.stamps is None else "tum"
    elif chosen in ("", "txt"):
        chosen = trajectory.format
    chosen = TRAJECTORY_EXTENSIONS.get(chosen, chosen)
    with about("--format" if format else path):
        if chosen not in (*FORMATS, *formats.WRITABLE):
            raise InputError(
                f"cannot write a trajectory as {chosen}; "
                f"use {', '.join(FORMATS)}, or npy, ply or xyz for the positions"
            )
        if chosen in FORMATS:
            encoders.check(trajectory, chosen)
    return chosen


def write_trajectory(
    path: PathLike, trajectory: Trajectory, format: str | None = None, encoding: str | None = None
) -> list[str]:
    """Returns warnings: of what the format cannot hold, and of what was not moved with it."""
    chosen = output_format(path, trajectory, format)
    if chosen in (*FORMATS, "gps"):
        if encoding is not None:
            raise InputError(
                f"--encoding is for PLY and PCD, and not for {chosen.upper()}; drop it"
            )
        data = encoders.encode(trajectory, chosen)
        with writing(path) as file:
            file.write(gzip.compress(data, 4, mtime=0) if suffix(path) == ".gz" else data)
    else:
        write_cloud(path, Cloud(np.ascontiguousarray(trajectory.positions)), chosen, encoding)

    warnings = []
    if lost := encoders.left_out(trajectory, chosen):
        warnings.append(f"left out of this {chosen.upper()}: {', '.join(lost)}")
    if chosen == "nerf" and (keys := documents.outdated_keys(trajectory)):
        warnings.append(f"kept as they were, so still in the old frame: {', '.join(keys)}")
    if chosen == "colmap" and (problem := ignored_by_colmap(path, trajectory)):
        warnings.append(problem)
    return [f"{path}: {warning}" for warning in warnings]


def ignored_by_colmap(path: PathLike, trajectory: Trajectory) -> str | None:
    """Why a moved images.txt at `path` would have no effect on its model."""
    frames = native_of(trajectory) or colmap.frames_beside(path)
    if not motion_of(trajectory) or not frames:
        return None
    return (
        f"COLMAP takes this model's poses from {frames}, so a moved images.txt has no effect; "
        "move all of the model with `regcli apply TRANSFORM IN_FOLDER OUT_FOLDER`"
    )
