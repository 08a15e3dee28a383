"""One pose per scan, each `T_world_scan`."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.io import npy, text
from regcli.io.detection import unpacked
from regcli.io.files import PathLike, about, label, read_bytes, split_key
from regcli.io.poses import g2o
from regcli.io.poses.found import matrices_of
from regcli.io.sweeps import ScanFile, recorded_extrinsic
from regcli.io.trajectories import read_trajectory

_HEAD_BYTES = 1 << 16
_SCALE_TOLERANCE = 5e-3  # between rigid poses that were saved with few digits


class Start(NamedTuple):
    """The user's poses, of the sensor."""

    poses: list[Sim3 | None]  # None for a scan at whose time the trajectory has no pose
    odometry: Trajectory | None  # in the order of time, if the poses were found by time
    notes: list[str]


def read_scan_poses(path: PathLike, count: int, scaled: bool) -> list[Sim3]:
    """From a merge's report, from matrices as NPY or text, or from a trajectory.

    Matrices may differ in scale only if `scaled`.
    """
    source = _read(path)
    with about(path):
        return _in_order(source, count, scaled)


def read_start(
    path: PathLike, scans: Sequence[ScanFile], scaled: bool, extrinsic: Sim3 | None = None
) -> Start:
    """Pairs poses with scans by time if both have times, and otherwise by their order.

    `extrinsic` maps the sensor's frame to that of the poses. A recording may tell it.
    """
    source = _read(path)
    stamps = np.array([scan.stamp for scan in scans], float)
    notes: list[str] = []
    if isinstance(source, Trajectory):
        notes += source.notes
        if extrinsic is None:
            extrinsic, doubts = recorded_extrinsic(scans[0].path, source)
            notes += doubts
    with about(path):
        is_timed = isinstance(source, Trajectory) and source.stamps is not None
        if is_timed and np.isfinite(stamps).all():
            odometry = _extended(source.mounted(extrinsic or Sim3()))
            poses = _at_times(odometry, stamps)
            missing = poses.count(None)
            if not missing or len(source) != len(scans):
                if missing:
                    notes.append(f"{label(path)}: {_coverage(source, stamps, missing)}")
                return Start(poses, odometry, notes)
            notes.append(
                f"{label(path)}: taken in order, one pose per scan, as the times of {missing:,} "
                "scans are not among the poses'"
            )
        elif is_timed and len(source) != len(scans):
            raise InputError(
                f"there are {len(source):,} poses for {len(scans):,} scans, which have no times to "
                "pair them by; give one pose per scan, name the scans by their times, or put a "
                "times.txt beside them"
            )
        bodies = _in_order(source, len(scans), scaled)
    return Start([pose @ extrinsic if extrinsic else pose for pose in bodies], None, notes)


def _read(path: PathLike) -> Any:
    """A trajectory, or matrices that are not yet checked."""
    with about(path):
        if path == "-":
            raise InputError("--poses cannot be a pipe; save them to a file")
        matrices = _read_matrices(path)
    if matrices is not None:
        return matrices
    trajectory = read_trajectory(path)
    if not trajectory.has_rotation.any():
        with about(path):
            raise InputError("these are positions without rotations; give whole poses, or none")
    return trajectory


def _in_order(source: Any, count: int, scaled: bool) -> list[Sim3]:
    matrices = matrices_of(source) if isinstance(source, Trajectory) else source
    if len(matrices) != count:
        raise InputError(
            f"there are {len(matrices):,} poses for {count:,} scans; "
            "give one per scan, in their order"
        )
    poses = []
    for index, matrix in enumerate(matrices):
        with about(f"the pose of scan {index}"):
            poses.append(_pose(matrix))
    scale_errors = [abs(pose.scale / poses[0].scale - 1) for pose in poses]
    if not scaled and any(error > _SCALE_TOLERANCE for error in scale_errors):
        raise InputError("the poses differ in scale; use --model sim3")
    return poses


def _extended(trajectory: Trajectory) -> Trajectory:
    """The whole poses in the order of time, with the first and the last step repeated.

    Two topics of one recording seldom start and end together.
    """
    whole = trajectory.rows(np.flatnonzero(trajectory.has_rotation))
    whole = whole.rows(whole.distinct())
    if whole.stamps is None or len(whole) < 2:
        return whole
    matrices = matrices_of(whole)
    ends, inner = [0, -1], [1, -2]
    first, last = matrices[ends] @ np.linalg.solve(matrices[inner], matrices[ends])
    before, after = 2 * whole.stamps[ends] - whole.stamps[inner]
    matrices = np.array([first, *matrices, last])
    stamps = np.array([before, *whole.stamps, after])
    return Trajectory(matrices[:, :3, 3], matrices[:, :3, :3], stamps)


def _at_times(trajectory: Trajectory, stamps: Array) -> list[Sim3 | None]:
    found = trajectory.at(stamps)
    rows = zip(found.rotations, found.positions, found.has_rotation, strict=True)
    return [Sim3(1.0, rotation, position) if known else None for rotation, position, known in rows]


def _coverage(trajectory: Trajectory, stamps: Array, missing: int) -> str:
    """Words for scans that have no pose. Raises if none has."""
    assert trajectory.stamps is not None
    spans = (
        f"the poses run from {np.nanmin(trajectory.stamps):.3f} to "
        f"{np.nanmax(trajectory.stamps):.3f} s, and the scans from {stamps.min():.3f} to "
        f"{stamps.max():.3f} s"
    )
    if missing == len(stamps):
        raise InputError(f"no scan has a pose at its time: {spans}; put both on one clock")
    return f"{missing:,} scans have no pose at their time, and are tracked without: {spans}"


def _pose(matrix: Any) -> Sim3:
    if matrix is None:
        raise InputError("it is missing; leave that scan out of both the list and the file")
    try:
        values = np.asarray(matrix, np.float64)
    except (TypeError, ValueError):
        raise InputError("it is not a matrix of numbers") from None
    return Sim3.as_written(values.reshape(-1, 4) if values.shape in ((12,), (16,)) else values)


def _read_matrices(path: PathLike) -> Any:
    """A sequence of matrices, not yet checked. None if the file holds something else."""
    if os.path.isdir(path) or split_key(path)[1] is not None:
        return None
    data = unpacked(read_bytes(path))
    if data[:6] == npy.MAGIC:
        array = npy.parse(data)
        if array.dtype.kind not in "fiu" or array.ndim < 2:
            raise InputError(
                f"expected an array of 4x4 matrices, and found {array.dtype} of shape {array.shape}"
            )
        return array if array.shape[1:] in ((3, 4), (4, 4), (12,), (16,)) else None
    if b"\0" in data[:_HEAD_BYTES]:
        return None

    content = text.decode(data).strip()
    if g2o.is_graph(data[:_HEAD_BYTES]):
        return g2o.vertices(content)[0]
    if content.startswith("{"):
        with suppress(ValueError, KeyError, RecursionError):
            document = json.loads(content)
            if document.keys() & {"frames", "nodes"}:
                return None
            poses = document["poses"]
            if isinstance(poses, list):
                return poses
        raise InputError(
            "expected JSON with a list of 4x4 matrices under 'poses', as in a merge's report"
        )

    try:
        rows = text.number_rows(content)
    except InputError:
        return None
    widths = {len(row) for row in rows}
    if widths in ({12}, {16}):
        return rows
    if widths == {4} and len(rows) % 4 == 0 and np.allclose(rows[3], (0, 0, 0, 1)):
        return np.reshape(rows, (-1, 4, 4))
    return None
