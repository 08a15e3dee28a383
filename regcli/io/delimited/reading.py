"""Reading a text cloud. `Table` works out the form from the first lines; plain rows then go through NumPy's parser."""

from __future__ import annotations

import codecs
import re

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io import decimals, limits, text
from regcli.io.delimited import columns
from regcli.io.files import Buffer, suffix
from regcli.io.hints import Hints
from regcli.io.table import Table, key

_HEAD, _CHUNK = 1 << 16, 1 << 22
_COUNT = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*(\d{1,12})[ \t,;]*\r?$")
_WIDE_ROW = re.compile(rb"\d\"?[ \t,;|]+\"?[-+.\d]")
_COMMENT = re.compile(r"(?m)^[ \t]*(?:#|//)[ \t]?(.*?)\r?$")


def read(data: Buffer, hints: Hints) -> Cloud:
    limits.check_lines(data)
    if (
        b"\n" not in data[: limits.LONGEST_LINE]
    ):  # old Macs, and Excel on them, end lines with a carriage return
        data = bytes(data).replace(b"\r", b"\n")
    if (nul := data.find(b"\0")) >= 0:
        line = data[:nul].count(b"\n") + 1
        raise InputError(
            f"line {line} holds a NUL byte, as a file that was cut off by a crash does; repair that line"
        )
    if not re.search(rb"(?m)^[^#/\n]*\d", data[: limits.LONGEST_HEADER]):
        raise InputError("there are no points: no row of this text holds a number")
    data, promised = _without_counts(data)
    head = data if len(data) <= _HEAD else data[: data.find(b"\n", _HEAD) + 1 or len(data)]
    table, numbers = _form(data, head, hints)
    width = len(table.names)
    if width > limits.MOST_FIELDS:
        raise InputError(
            f"the rows have {width:,} columns, over the limit of {limits.MOST_FIELDS:,}"
        )
    if width >= 8 and hints.columns is None:
        from regcli.io.trajectories import refuse_as_cloud

        refuse_as_cloud(head, hints.decimal)
    axes = columns.coordinates(table.names, table.named, hints.columns)
    points = (
        np.column_stack([table.column(k) for k in axes])
        if numbers is None
        else numbers.take(axes, axis=1)
    )
    if promised is not None and promised != len(points):
        cause = "the file is truncated" if promised > len(points) else "there are too many rows"
        raise InputError(
            f"{cause}: its count lines promise {promised:,} points, and it has {len(points):,}"
        )
    if not table.named and hints.columns is None:
        columns.check_unnamed(points[:, 0], width)
    others = {k: _field(table, numbers, k) for k in range(width) if k not in axes and hints.whole}
    others = {k: v for k, v in others.items() if (table.named and table.names[k]) or not _empty(v)}
    names = columns.field_names(table.names, others, table.named)
    by_column = dict(sorted((names | dict(zip(axes, "xyz", strict=True))).items()))
    titles = {name: table.names[k] for k, name in by_column.items()} if table.named else {}
    comments = [line for line in _COMMENT.findall(text.decode(head)) if not _is_header(line, table)]
    comments += [note.partition(": ")[2][1:-1] for note in table.notes if "title" in note[:40]]
    layout = columns.Layout(titles, list(by_column.values()), comments, table.separator)
    notes = table.notes[:3] + _unnamed_axes(table, axes, hints)
    format = (
        suffix(hints.name)[1:] if suffix(hints.name) in (".xyz", ".csv", ".txt", ".pts") else "text"
    )
    kept = ("comments",) * bool(comments)
    return Cloud(
        points,
        {names[k]: values for k, values in others.items()},
        format,
        native=layout,
        native_parts=kept,
        notes=tuple(notes),
    )


def _without_counts(data: Buffer) -> tuple[Buffer, int | None]:
    """PTS puts a count before each scan, and CloudCompare one below the header. They become blank lines."""
    first, row = (
        _COUNT.search(data[:_HEAD]),
        re.search(rb"(?m)^[ \t\"]*[-+.\d]+\S*[ \t,;|]+\S", data[:_HEAD]),
    )
    if not first or not row or first.start() > row.start() or not _WIDE_ROW.search(data[:_HEAD]):
        return data, None
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    starts, blanked, total = np.r_[0, ends + 1], bytearray(data), 0
    for start in starts[np.r_[ends, len(data)] - starts < 32].tolist():
        if count := _COUNT.match(data, start):
            total += int(count[1])
            blanked[count.start(1) : count.end(1)] = b" " * len(count[1])
    return bytes(blanked), total


def _form(data: Buffer, head: Buffer, hints: Hints) -> tuple[Table, Array | None]:
    """The table of the head and the numbers of the whole file; or, if any row is not plain, the whole table."""
    if head is not data:
        try:
            table = Table(head, columns.USUAL, hints.decimal)
            return table, _plain_rows(data, table)
        except ValueError:
            pass
    return Table(data, columns.USUAL, hints.decimal), None


def _plain_rows(data: Buffer, table: Table) -> Array:
    at, parts = len(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else 0, []
    for _ in range(table.line(0) - 1):
        at = data.find(b"\n", at) + 1
    while at < len(data):
        chunk = data[at : data.find(b"\n", at + _CHUNK) + 1 or len(data)]
        at += len(chunk)
        if b"_" in chunk or (table.decimal == "," and (b"." in chunk or table.separator == ",")):
            raise ValueError
        chunk = chunk.replace(b",", b".") if table.decimal == "," else chunk
        rows = decimals.table(chunk, table.separator)
        parts += [rows] if len(rows) else []
    numbers = np.concatenate(parts)
    if numbers.shape[1] != len(table.names) or not np.array_equal(
        numbers[: len(table), 0], table.column(0), equal_nan=True
    ):
        raise ValueError
    return numbers


def _field(table: Table, numbers: Array | None, column: int) -> Array:
    try:
        values = table.column(column) if numbers is None else numbers[:, column].copy()
    except InputError:
        cells = table.texts(column)
        limits.check_unpacked(4 * len(cells) * max(map(len, cells)))
        return np.array(cells)
    return columns.narrowed(values)


def _empty(values: Array) -> bool:
    """As the column after a trailing separator is."""
    return values.dtype.kind == "f" and bool(np.isnan(values).all())


def _is_header(line: str, table: Table) -> bool:
    return table.named and re.findall(r"\w+", line) == re.findall(r"\w+", " ".join(table.names))


def _unnamed_axes(table: Table, axes: list[int], hints: Hints) -> list[str]:
    named = [table.names[k] for k in axes]
    if (
        table.named
        and hints.columns is None
        and not any(key(name)[:1] in "xyz" for name in named if name)
    ):
        return [f"the columns {', '.join(named)[:100]} are taken for x, y and z"]
    return []
