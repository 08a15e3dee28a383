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

_RIGID_ENOUGH = 5e-3


def read_scan_poses(path: PathLike, count: int, scaled: bool) -> list[Sim3]:
    """From a merge's report, from matrices as NPY or text (these may carry a scale), or from a trajectory."""
    with about(path):
        if path == "-":
            raise InputError("--poses cannot be a pipe; save them to a file")
        matrices = _matrices(path)
    if matrices is None:
        trajectory = read_trajectory(path)
        matrices = np.concatenate([trajectory.rotations, trajectory.positions[:, :, None]], axis=2)
    with about(path):
        if len(matrices) != count:
            raise InputError(
                f"there are {len(matrices):,} poses for {count:,} scans; give one per scan, in their order"
            )
        poses = []
        for index, matrix in enumerate(matrices):
            with about(f"the pose of scan {index}"):
                poses.append(_pose(matrix))
        if not scaled and any(
            abs(pose.scale / poses[0].scale - 1) > _RIGID_ENOUGH for pose in poses
        ):
            raise InputError("the poses differ in scale; use --model sim3")
    return poses


def _pose(matrix: Any) -> Sim3:
    if matrix is None:
        raise InputError("it is missing; leave that scan out of both the list and the file")
    try:
        values = np.asarray(matrix, np.float64)
    except (TypeError, ValueError):
        raise InputError("it is not a matrix of numbers") from None
    return Sim3.from_matrix(values.reshape(-1, 4) if values.shape in ((12,), (16,)) else values)


def _matrices(path: PathLike) -> Any:
    """None if the file holds something else."""
    data = unpacked(read_bytes(path))
    if data[:6] == npy.MAGIC:
        if (array := npy.parse(data)).dtype.kind not in "fiu" or array.ndim < 2:
            raise InputError(
                f"expected an array of 4x4 matrices, and found {array.dtype} of shape {array.shape}"
            )
        return array
    if (content := text.decode(data).strip()).startswith("{"):
        with suppress(ValueError, KeyError, RecursionError):
            if isinstance(poses := json.loads(content)["poses"], list):
                return poses
        raise InputError(
            "expected JSON with a list of 4x4 matrices under 'poses', as in a merge's report"
        )
    with suppress(InputError):
        rows = text.number_rows(content)
        if (widths := {len(row) for row in rows}) in ({12}, {16}):
            return rows
        if widths == {4} and len(rows) % 4 == 0:
            return np.reshape(rows, (-1, 4, 4))
    return None
