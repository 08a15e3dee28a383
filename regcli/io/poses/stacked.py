"""Pose matrices one under another, and Redwood's .log, which has three integers above each."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io import text
from regcli.io.files import Buffer
from regcli.io.poses.checks import is_similarity, is_unit, mostly_valid, poses_of
from regcli.io.poses.found import Guess, Stored, Unusable, invalid_pose_notes, is_a_transform
from regcli.io.poses.layouts import columns, is_numeric
from regcli.io.table import Table

Rows = list[list[float]]


class LogHeaders(NamedTuple):
    rows: Rows  # the line above each matrix


@np.errstate(all="ignore")
def are_poses(matrices: Array) -> bool:
    """Of (N, 3, 4) or (N, 4, 4). Raises for matrices that are no poses, but no points either."""
    rows = matrices.reshape(len(matrices), -1)
    if mostly_valid(is_similarity(rows), rows):
        return True
    if matrices.shape[1] == 3:
        return False
    transposed = matrices.swapaxes(1, 2).reshape(-1, 16)
    is_affine = np.all(matrices[:, 3] == (0, 0, 0, 1), axis=1)
    is_affine &= np.all(matrices[:, :3, :3].any(axis=2), axis=1)
    is_affine &= (matrices[:, :3, 3] != 1).any(axis=1)  # or else it is points as x y z 1
    if mostly_valid(is_similarity(transposed), rows):
        problem = "look transposed, with the translation in the last row; transpose them"
    elif mostly_valid(is_affine, rows):
        problem = "mirror, shear or stretch, so they are not poses; correct their axes"
    else:
        return False
    if len(matrices) == 1:
        raise is_a_transform()
    raise Unusable(f"these are 4x4 matrices and not points, and they {problem}")


def refuse_transform(values: Array) -> None:
    """Raise if this 2D array, which is a whole file, is a transform in one of its forms."""
    if values.dtype.kind not in "fiu" or values.size > 16:
        return
    values = values.astype(np.float64)
    if values.shape in ((3, 4), (4, 4), (1, 12), (1, 16)):
        if are_poses(values.reshape(1, -1, 4)):
            raise is_a_transform()
    elif values.shape == (1, 8) and values[0, 0] > 0 and is_unit(values[:, 1:5], 1e-4)[0]:
        raise is_a_transform()  # COLMAP's scale, quaternion and translation


def number_rows(data: Buffer, decimal: str | None) -> Rows:
    """Unlike a `Table`'s, these may differ in width, or stand in brackets as NumPy prints them."""
    content = text.decode(data)
    with suppress(InputError):
        rows = text.number_rows(content)
        is_plain = set(map(len, rows)) == {4} and len(rows) == len(content.splitlines())
        # As a table, a .log whose lines end in a tab, as Redwood's do, would have four columns too.
        if is_plain or (rows and len(rows[0]) < 4 and _form(rows[:400])):
            return rows
    with suppress(InputError):  # a table may have names, empty cells, and thousands in groups
        table = Table(data, (), decimal)
        numeric = [column for column in range(len(table.names)) if is_numeric(table, column)]
        if len(numeric) == 4:
            return columns(table, numeric).tolist()
    return text.number_rows(content)


def guess(rows: Rows) -> Guess | None:
    """From a file's first rows."""
    form = _form(rows)
    return Guess("log" if form[0] else "matrices") if form else None


def _form(rows: Rows) -> tuple[int, int] | None:
    """The lines that an entry has above its matrix, and those in it."""
    above = int(bool(rows) and len(rows[0]) < 4)
    for height in (4, 3):
        widths = [len(row) for row in rows[:above]] + [4] * height
        count = _count_entries(rows, widths)
        if count and are_poses(_matrices(rows[: count * len(widths)], above, height)):
            # Three or four rows of a longer cloud may be a rotation by chance.
            return (above, height) if count > 1 or len(rows) < 2 * len(widths) else None
    return None


def _count_entries(rows: Rows, widths: list[int]) -> int:
    """The whole entries before the first row of a wrong width."""
    wrong = (i for i, row in enumerate(rows) if len(row) != widths[i % len(widths)])
    return next(wrong, len(rows)) // len(widths)


def _matrices(rows: Rows, above: int, height: int) -> Array:
    kept = [row for index, row in enumerate(rows) if index % (above + height) >= above]
    return np.array(kept).reshape(-1, height, 4)


def parse(rows: Rows) -> Stored:
    form = _form(rows[:400])
    if form is None:
        raise InputError("its rows are not 4x4 or 3x4 pose matrices, one under another")
    above, height = form
    widths = [len(row) for row in rows[:above]] + [4] * height
    count = _count_entries(rows, widths)
    if count * len(widths) != len(rows):
        raise InputError(
            f"matrix {count + 1} is not {height} rows of four numbers, as those before it are; "
            "the file may be truncated"
        )
    matrices = _matrices(rows, above, height)
    if not above:
        return from_matrices(matrices, "matrices")
    headers = rows[:: len(widths)]
    if _lists_pairs(headers):
        raise InputError(
            "this .log holds transforms between pairs of scans, as a gt.log does, and not a "
            "trajectory; `regcli bench recall` reads those"
        )
    return from_matrices(matrices, "log", LogHeaders(headers))


def _lists_pairs(headers: Rows) -> bool:
    """A gt.log has two scans' numbers and the count of scans. A trajectory's third number rises."""
    if len(headers[0]) != 3 or len({header[2] for header in headers}) > 1:
        return False
    return all(first < second < count for first, second, count in headers)


def from_matrices(matrices: Array, format: str, native: object = None) -> Stored:
    positions, rotations = poses_of(matrices.reshape(len(matrices), -1))
    if matrices.shape[1] == 4:  # a lost or repeated row shifts all that follow it
        positions = np.where(np.abs(matrices[:, 3, 3:] - 1) < 1e-6, positions, np.nan)
    notes = invalid_pose_notes(positions, rotations, lambda row: f"matrix {row + 1}")
    return Stored(positions, rotations, None, format, notes=tuple(notes), native=native)
