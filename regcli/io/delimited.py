"""Clouds as delimited text: XYZ, CSV, TXT and PTS.

`Table` works out a file's form from its first lines, and plain rows then go through `decimals`.
`columns` says what each column means.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import decimals, limits, text
from regcli.io.columns import (
    NORMALS,
    RGB,
    USUAL_NAMES,
    are_serial_numbers,
    check_unnamed_axes,
    chosen_axes,
    find_axes,
    other_fields,
)
from regcli.io.crs import from_columns
from regcli.io.files import Buffer, suffix
from regcli.io.hints import Hints
from regcli.io.table import Table, is_name

_HEAD_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 22
_MOST_CONTROL_POINTS = 10_000
_COUNT_LINE = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*(\d{1,12})[ \t,;]*\r?$")
_ROW_START = re.compile(rb"(?m)^[ \t\"]*[-+.\d]+\S*[ \t,;|]+\S")
_TWO_NUMBERS = re.compile(rb"\d\"?[ \t,;|]+\"?[-+.\d]")
# The shape of text: a number starts after a space, and only zero differs from the other digits.
_SHAPES = bytes.maketrans(b"23456789dDE\t\n,;|", b"11111111eee     ")
# A cell starts after any of these in some spreadsheet's import, and is a formula if it starts so.
_FORMULA = re.compile(
    r"""((?:^|[,;|\t])[\s"]*)(?=[=@]|[+-](?![\d.]*(?:[eE][-+]?\d+)?\s*(?:$|[,;|\t])))"""
    r"""|( "?)(?==\S)"""
)


class Layout(NamedTuple):
    """How a text file was laid out, for writing it the same way."""

    titles: dict[str, str]  # the header's name of each axis and field; empty if it had no header
    order: list[str]  # the axes and fields
    comments: list[str]
    separator: str

    def moved(self, transform: Sim3) -> Layout:
        """A unit in the titles, as in `X (ft)`, does not outlive a change of scale."""
        declared = from_columns([self.titles.get(axis, axis) for axis in "xyz"])
        if declared is None or declared.unit is None or abs(transform.scale - 1) <= 0.01:
            return self
        return self._replace(titles=self.titles | {axis: axis for axis in "xyz"})


def read(data: Buffer, hints: Hints) -> Cloud:
    data, declared_count = _blank_count_lines(_checked_text(data))
    head = data
    if len(data) > _HEAD_BYTES:
        head = data[: _line_end(data, _HEAD_BYTES)]
    table, numbers = _parse(data, head, hints)

    width = len(table.names)
    if width > limits.MOST_FIELDS:
        raise InputError(
            f"the rows have {width:,} columns, over the limit of {limits.MOST_FIELDS:,}"
        )

    extension = suffix(hints.name)[1:]
    notes = table.notes[:3]
    if hints.columns is None:
        axes, guesses = find_axes(table)
        notes += guesses
        if len(axes) == 2 and not table.named and extension in ("xyz", "pts"):
            raise InputError(
                f"the rows have 2 columns, and a .{extension} file has x, y and z; "
                "give --columns 1,2 if it is a 2D scan"
            )
    else:
        axes = chosen_axes(table, hints.columns)
    if numbers is None:
        points = np.column_stack([table.column(column) for column in axes])
    else:
        points = numbers.take(axes, axis=1)
    if declared_count is not None and declared_count != len(points):
        is_short = len(points) < declared_count
        raise InputError(
            f"{'the file is truncated' if is_short else 'there are too many rows'}: "
            f"its count lines promise {declared_count:,} points, and it has {len(points):,}"
        )
    if hints.columns is None and not table.named and axes[0] == 0:
        notes += check_unnamed_axes(table, points)

    fields = other_fields(table, numbers, axes) if _keeps_fields(hints, len(points)) else {}
    names = {column: name for column, (name, _) in fields.items()}
    in_order = dict(sorted((names | dict(zip(axes, "xyz", strict=False))).items()))
    titles = {name: table.names[column] for column, name in in_order.items() if table.named}
    order = list(in_order.values())
    if len(axes) == 2:
        points = np.column_stack([points, np.zeros(len(points))])
        order.insert(max(order.index("x"), order.index("y")) + 1, "z")
    comments = table.comments + table.titles
    return Cloud(
        points,
        dict(fields.values()),
        extension if extension in ("xyz", "csv", "txt", "pts") else "text",
        native=Layout(titles, order, comments, table.separator),
        native_parts=("comments",) if comments else (),
        notes=tuple(notes),
        crs=from_columns([table.names[column] for column in axes]) if table.named else None,
    )


def _keeps_fields(hints: Hints, count: int) -> bool:
    """A short table may be control points, which pair by name."""
    return hints.whole or count <= _MOST_CONTROL_POINTS


def _checked_text(data: Buffer) -> Buffer:
    """`data` with lines that end in a line feed. Refuses text that cannot be a cloud."""
    data = text.with_line_feeds(data)
    nul = data.find(b"\0")
    if nul >= 0:
        line = data[:nul].count(b"\n") + 1
        raise InputError(
            f"line {line} holds a NUL byte, as a file that was cut off by a crash does; "
            "repair that line"
        )
    if not re.search(rb"(?m)^(?![ \t]*(#\s|//)).*\d", data[: limits.LONGEST_HEADER]):
        raise InputError("there are no points: no row of this text holds a number")
    return data


def _line_end(data: Buffer, offset: int) -> int:
    """The offset just after the line that holds `offset`."""
    return data.find(b"\n", offset) + 1 or len(data)


def _blank_count_lines(data: Buffer) -> tuple[Buffer, int | None]:
    """`data` with its count lines blank, and their sum if it has any.

    PTS puts a count before each scan, and CloudCompare one below the header.
    """
    head = data[:_HEAD_BYTES]
    first_count = _COUNT_LINE.search(head)
    first_row = _ROW_START.search(head)
    if not first_count or not first_row or first_count.start() > first_row.start():
        return data, None
    if not _TWO_NUMBERS.search(head):
        return data, None

    newlines = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    starts = np.r_[0, newlines + 1]
    ends = np.r_[newlines, len(data)]
    blanked = bytearray(data)
    total = 0
    for start in starts[ends - starts < 32].tolist():
        if match := _COUNT_LINE.match(data, start):
            total += int(match[1])
            blanked[match.start(1) : match.end(1)] = b" " * len(match[1])
    return bytes(blanked), total


def _parse(data: Buffer, head: Buffer, hints: Hints) -> tuple[Table, Array | None]:
    """The head's table and the whole file's numbers, or, if a row is not plain, the whole table."""
    if head is not data:
        try:
            table = Table(head, USUAL_NAMES, hints.decimal)
            numbers = _parse_plain_rows(data, table)
            if not (_keeps_fields(hints, len(numbers)) and _may_hold_text(data, table, numbers)):
                return table, numbers
        except ValueError:  # an InputError too: the whole table gives the right message
            pass
    return Table(data, USUAL_NAMES, hints.decimal), None


def _may_hold_text(data: Buffer, head_table: Table, numbers: Array) -> bool:
    """Whether a column that parsed as numbers may be names or codes, such as 007 and 12E3."""
    whole = [are_serial_numbers(values[:64]) and are_serial_numbers(values) for values in numbers.T]
    if any(is_name(title) and not whole[column] for column, title in enumerate(head_table.names)):
        return True
    if not any(whole):
        return False
    for chunk in _chunks_of_rows(data, head_table):
        if head_table.decimal == ",":
            chunk = chunk.replace(b",", b".")
        shapes = np.frombuffer(b" " + chunk.translate(_SHAPES), np.uint8)
        digit_follows = (shapes[2:] == ord("0")) | (shapes[2:] == ord("1"))
        is_padding = (shapes[:-2] == ord(" ")) & (shapes[1:-1] == ord("0"))
        if (digit_follows & (is_padding | (shapes[1:-1] == ord("e")))).any():
            return True
    return False


def _chunks_of_rows(data: Buffer, head_table: Table) -> Iterator[bytes]:
    start = len(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else 0
    for _ in range(head_table.line(0) - 1):
        start = data.find(b"\n", start) + 1
    while start < len(data):
        chunk = data[start : _line_end(data, start + _CHUNK_BYTES)]
        start += len(chunk)
        yield chunk


def _parse_plain_rows(data: Buffer, head_table: Table) -> Array:
    """The fast path. Raises ValueError unless all rows are numbers in the form of the head's."""
    parts = []
    for chunk in _chunks_of_rows(data, head_table):
        if b"_" in chunk:
            raise ValueError
        if head_table.decimal == ",":
            if b"." in chunk or head_table.separator == ",":
                raise ValueError
            chunk = chunk.replace(b",", b".")
        rows = decimals.table(chunk, head_table.separator)
        if len(rows):
            parts.append(rows)
    numbers = np.concatenate(parts)
    if numbers.shape[1] != len(head_table.names):
        raise ValueError
    if not np.array_equal(numbers[: len(head_table), 0], head_table.column(0), equal_nan=True):
        raise ValueError
    return numbers


# Writing, with every number in its shortest exact form.


def write(file: BinaryIO, cloud: Cloud, format: str) -> list[str]:
    """Returns the names of what the format cannot hold."""
    columns, lost = _flat_columns(cloud)
    if isinstance(cloud.native, Layout):
        layout = cloud.native
    else:
        layout = Layout({}, list("xyz"), [], " ")
        lost = [*cloud.native_parts, *lost]

    if format == "pts":
        separator = " "
        order = ["x", "y", "z"]
        if all(name in columns for name in RGB):
            columns.setdefault("intensity", np.zeros(len(cloud), np.uint8))
            order += ["intensity", *RGB]
        elif "intensity" in columns:
            order.append("intensity")
        lost += [name for name in columns if name not in order]
        if layout.comments:
            lost.append("comments")
        head = [str(len(cloud))]
    else:
        separator = layout.separator
        if format == "csv" and separator not in ",;":
            separator = ","
        # Other programs take an XYZ's first three columns as the point, whatever its header says.
        first = [] if format == "csv" else ["x", "y", "z"]
        wanted = dict.fromkeys([*first, *layout.order, *columns])
        order = [name for name in wanted if name in columns]
        header = separator.join(_quote(layout.titles.get(name, name), separator) for name in order)
        had_no_header = layout is cloud.native and not layout.titles and order == layout.order
        head = [_without_formulas(f"# {line}") for line in layout.comments]
        if format == "csv":
            head.append(header)
        elif len(order) > 3 and not had_no_header:
            head.append(f"# {header}")

    file.write("".join(line + "\n" for line in head).encode(errors="backslashreplace"))
    for rows in blocks(len(cloud), 1 << 14):
        cells = zip(*(_cells(columns[name][rows], separator) for name in order), strict=True)
        lines = "\n".join(map(separator.join, cells)) + "\n"
        file.write(lines.encode(errors="backslashreplace"))
    return lost


def _flat_columns(cloud: Cloud) -> tuple[dict[str, Array], list[str]]:
    """The coordinates and fields as columns of single values, and the fields that do not fit."""
    points = cloud.points.astype(cloud.storage_type(), copy=False)
    columns = dict(zip("xyz", points.T, strict=True))
    lost = []
    for name, values in cloud.fields.items():
        table = values.reshape(len(values), -1)
        width = table.shape[1]
        names: Sequence[str] = [name] if width == 1 else [f"{name}_{k}" for k in range(width)]
        if width == 3:
            names = {"colors": RGB, "normals": NORMALS}.get(name.lower(), names)
        if values.dtype.kind in "fiubU" and columns.keys().isdisjoint(names):
            columns |= dict(zip(names, table.T, strict=True))
        else:
            lost.append(name)
    return columns, lost


def _cells(values: Array, separator: str) -> list[str]:
    if values.dtype.kind == "U":
        return [_quote(value, separator) for value in values.tolist()]
    if values.dtype.kind == "f" and values.dtype.itemsize < 8:
        return list(map(str, values))  # as Python floats, they would gain digits
    if values.dtype == bool:
        values = values.view(np.uint8)
    return list(map(repr, values.tolist()))


def _without_formulas(words: str) -> str:
    """One line, with an apostrophe before whatever a spreadsheet would run."""
    return _FORMULA.sub(r"\g<0>'", re.sub(r"[\r\n]+", " ", words))


def _quote(cell: str, separator: str) -> str:
    """Text that stays one cell, and that a spreadsheet does not run as a formula."""
    cell = _without_formulas(cell)
    would_vanish = not cell and separator == " "
    if would_vanish or separator in cell or re.search(r'["#,;|\t]|^\s|^//', cell):
        return '"' + cell.replace('"', '""') + '"'
    return cell
