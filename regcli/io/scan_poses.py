"""One pose per scan, each `T_world_scan`."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

import numpy as np

from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import npy, text
from regcli.io.detection import unpacked
from regcli.io.files import PathLike, about, read_bytes, split_key
from regcli.io.poses import g2o
from regcli.io.poses.found import matrices_of
from regcli.io.trajectories import read_trajectory

_HEAD_BYTES = 1 << 16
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
        matrices = matrices_of(read_trajectory(path))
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
