"""Poses in arrays: (N, 4, 4), (N, 3, 4), and the rows of any text form."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io.poses import stacked, tables
from regcli.io.poses.found import Guess, Stored
from regcli.io.poses.layouts import LIKELY_A_SURFACE, find_layout

_HEAD_ROWS = 1200  # a multiple of 3 and of 4
_TABLE_WIDTHS = range(7, 19)


class _Columns:
    """An array as a table without a header."""

    named = False
    separator = " "

    def __init__(self, array: Array) -> None:
        self._array = array
        self.names = [str(column + 1) for column in range(array.shape[1])]

    def column(self, which: int) -> Array:
        return self._array[:, which].astype(np.float64)

    def texts(self, index: int) -> list[str]:
        return []


def may_be_poses(shape: tuple[int, ...]) -> bool:
    if len(shape) < 2 or 0 in shape:
        return False
    is_matrices = shape[-2:] in ((3, 4), (4, 4)) and len(shape) > 2
    return is_matrices or (len(shape) == 2 and (shape[1] == 4 or shape[1] in _TABLE_WIDTHS))


def guess(array: Array) -> Guess | None:
    if array.dtype.kind not in "fiu" or not may_be_poses(array.shape):
        return None
    if array.shape[-1] == 4:
        return Guess("array") if _matrix_height(array) else None
    layout = find_layout(_Columns(array[:_HEAD_ROWS]), None)
    # Arrays are often sorted by x, as `numpy.unique` leaves them, and --columns cannot insist.
    if layout is None or layout.doubt == LIKELY_A_SURFACE:
        return None
    return Guess(layout.format, layout.doubt)


def check_cloud(array: Array) -> tuple[str, ...]:
    """Raises if an array that is wanted as a cloud holds poses. Returns a warning if it may."""
    found = guess(array)
    return found.cloud_notes() if found else ()


def _matrix_height(array: Array) -> int | None:
    """The rows of each pose matrix in an array whose last axis has four."""
    heights = [array.shape[-2]] if array.ndim > 2 else [4, 3]
    for height in heights:
        if array.ndim == 2 and (len(array) % height or len(array) == height):
            continue
        head = array[:_HEAD_ROWS].reshape(-1, height, 4)[:_HEAD_ROWS]
        if stacked.are_poses(head.astype(np.float64)):
            return height
    return None


def parse(array: Array, format: str | None) -> Stored:
    """`format` is the one that the user named, if any."""
    format = None if format == "array" else format
    fits = array.dtype.kind in "fiu" and may_be_poses(array.shape)
    if fits and array.shape[-1] != 4:
        table = _Columns(array)
        layout = find_layout(table, format)
        if layout is None:
            raise tables.not_poses(array.shape[1], format)
        trajectory = tables.trajectory_of(table, layout, format, lambda row: f"row {row}")
        width = len(layout.pose_columns) + (layout.time_column is not None)
        return replace(trajectory, format="array", native=(len(array), width))
    if fits and (height := _matrix_height(array)):
        matrices = array.reshape(-1, height, 4).astype(np.float64)
        return stacked.from_matrices(matrices, "array", array.shape)
    raise InputError(
        f"an array of {array.dtype} with shape {array.shape} is not poses with valid rotations, "
        "as (N, 4, 4), (N, 3, 4), (N, 7) or (N, 8); for point clouds, use `regcli align`"
    )
