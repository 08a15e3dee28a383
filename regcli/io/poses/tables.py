"""A pose on each row of a text table: TUM, EuRoC, KITTI, DA3 and their relatives."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io import limits, text
from regcli.io.files import Buffer
from regcli.io.pose_formats import TRAJECTORY_DESCRIPTIONS
from regcli.io.poses.checks import poses_of
from regcli.io.poses.found import Guess, Stored, Unusable, invalid_pose_notes
from regcli.io.poses.layouts import USUAL_NAMES, Columns, Layout, columns, find_layout
from regcli.io.table import Table

_HEAD_BYTES = 1 << 16
_COMMENT = re.compile(
    rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*(?!%b)#[^\r\n]*" % text.ERROR_VALUE.pattern.encode()
)


class DamagedTable(Table):
    """Where most cells of a column start with a number, the others are NaN, and no error."""

    def column(self, which: str | int) -> Array:
        try:
            return super().column(which)
        except InputError:
            assert isinstance(which, int)
            starts = [text.NUMERAL.match(cell) for cell in self.cells(which)]
            if 2 * starts.count(None) >= len(starts):
                raise
        words = (
            start[0].rstrip(",").replace(self.decimal or ".", ".") if start else ""
            for start in starts
        )
        return np.array([text.number(word) for word in words], np.float64)


def guess(lines: list[bytes], decimal: str | None) -> Guess | None:
    # A damaged row must not hide what the file is, or a reader of clouds would get it. So a failure
    # is followed by fewer lines, and last by a table that overlooks damaged cells.
    counts = len(lines), min(40, len(lines) - 1), len(lines) // 4
    for count, kind in (*((count, Table) for count in counts), (len(lines), DamagedTable)):
        try:
            _, layout = _table_and_layout(b"\n".join(lines[:count]), None, decimal, kind)
        except Unusable:
            raise
        except InputError:
            continue
        return Guess(layout.format, layout.doubt) if layout else None
    return None


def parse(data: Buffer, format: str | None, decimal: str | None) -> Stored:
    """`format` is the one that the user named, if any."""
    limits.check_lines(data)
    table, layout = _table_and_layout(data, format, decimal)
    if layout is None:
        raise not_poses(len(table.names), format)
    trajectory = trajectory_of(table, layout, format, lambda row: f"line {table.line(row)}")
    nanoseconds: tuple[int, ...] = ()
    if layout.time_column is not None and layout.ticks_per_second == 1e9:
        nanoseconds = _exact_nanoseconds(data, table, table.column(layout.time_column))
    notes = (*table.notes[:3], *trajectory.notes)
    return replace(trajectory, nanoseconds=nanoseconds, notes=notes)


def not_poses(width: int, format: str | None) -> InputError:
    forms = [format] if format else ["tum", "kitti", "euroc"]
    listed = " or ".join(TRAJECTORY_DESCRIPTIONS[name] for name in forms)
    return InputError(
        f"its {width} columns are not poses with valid rotations; "
        f"save it as {listed}, or use `regcli align` for point clouds"
    )


def trajectory_of(
    table: Columns, layout: Layout, format: str | None, place: Callable[[int], str]
) -> Stored:
    """`place` names a row for messages."""
    positions, rotations = poses_of(columns(table, layout.pose_columns))
    notes = [layout.note] if layout.note else []
    if layout.doubt and format is None:
        notes.append(f"read as a trajectory, though it might be a cloud: {layout.doubt}")
    notes += invalid_pose_notes(positions, rotations, place)

    seconds = None
    if layout.time_column is not None:
        stamps = table.column(layout.time_column)
        missing = np.flatnonzero(~np.isfinite(stamps))
        if len(missing):
            raise InputError(f"{place(missing[0])} has no time; correct or delete it")
        if len(stamps) > 2 and len(np.unique(stamps)) <= len(stamps) / 2:
            notes.append("most times are repeated, as when a spreadsheet has rounded them")
        seconds = stamps / layout.ticks_per_second

    used = (*layout.pose_columns, layout.time_column)
    unread = [name for column, name in enumerate(table.names) if name and column not in used]
    return Stored(
        positions,
        rotations,
        seconds,
        layout.format,
        unread=tuple(unread),
        notes=tuple(notes),
        native=len(layout.pose_columns),
    )


def _exact_nanoseconds(data: Buffer, table: Table, stamps: Array) -> tuple[int, ...]:
    """EuRoC's stamps name its images, so all 19 digits matter. Empty unless they start the rows."""
    lines = re.split(r"\r\n|\r|\n", text.decode(data))
    rows = (lines[table.line(row) - 1] for row in range(len(table)))
    matches = (re.match(r"\W*(\d{1,19})\b", row) for row in rows)
    exact = tuple(int(match[1]) for match in matches if match)
    return exact if np.array_equal(np.array(exact, float), stamps) else ()


def _table_and_layout(
    data: Buffer, format: str | None, decimal: str | None, kind: type[Table] = Table
) -> tuple[Table, Layout | None]:
    comments = b"\n".join(_COMMENT.findall(data[:_HEAD_BYTES])).lower()
    # A comment such as "# format: time x y z qw qx qy qz" is no header, but tells where w is.
    order = [axis.decode() for axis in re.findall(rb"\bq_?([xyzw])\b", comments)]

    try:
        table = kind(data, USUAL_NAMES, decimal)
        layout = find_layout(table, format)
    except InputError:
        if not comments:
            raise
        layout = None
    if layout is None and comments:  # a comment may have passed for the header
        table = kind(_COMMENT.sub(b"", data), USUAL_NAMES, decimal)
        layout = find_layout(table, format)
        names_only_a_point = not order and re.search(rb"\bx\W+y\W+z\b", comments)
        has_quaternions = layout and len(layout.pose_columns) == 7
        if layout and format is None and has_quaternions and names_only_a_point:
            layout = layout._replace(doubt="a comment names x, y and z, but no quaternion")

    comment_gives_order = format is None and not table.named and sorted(order) == list("wxyz")
    if layout and len(layout.pose_columns) == 7 and comment_gives_order:
        position = layout.pose_columns[:3]
        quaternion = [position[-1] + 1 + order.index(axis) for axis in "xyzw"]
        layout = layout._replace(pose_columns=position + quaternion, note=None)
    return table, layout
