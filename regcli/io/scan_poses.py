"""One pose per scan, each `T_world_scan`."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import numpy as np

from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import npy, text
from regcli.io.detection import unpacked
from regcli.io.files import PathLike, about, read_bytes
from regcli.io.trajectories import read_trajectory

_SCALE_TOLERANCE = 5e-3  # between rigid poses that were saved with few digits


def read_scan_poses(path: PathLike, count: int, scaled: bool) -> list[Sim3]:
    """From a merge's report, from matrices as NPY or text, or from a trajectory.

    Matrices may differ in scale only if `scaled`.
    """
    with about(path):
        if path == "-":
            raise InputError("--poses cannot be a pipe; save them to a file")
        matrices = _read_matrices(path)
    if matrices is None:
        trajectory = read_trajectory(path)
        matrices = np.concatenate([trajectory.rotations, trajectory.positions[:, :, None]], axis=2)
    with about(path):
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
    data = unpacked(read_bytes(path))
    if data[:6] == npy.MAGIC:
        array = npy.parse(data)
        if array.dtype.kind not in "fiu" or array.ndim < 2:
            raise InputError(
                f"expected an array of 4x4 matrices, and found {array.dtype} of shape {array.shape}"
            )
        return array

    content = text.decode(data).strip()
    if content.startswith("{"):
        with suppress(ValueError, KeyError, RecursionError):
            poses = json.loads(content)["poses"]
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
    if widths == {4} and len(rows) % 4 == 0:
        return np.reshape(rows, (-1, 4, 4))
    return None
