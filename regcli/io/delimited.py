"""Clouds as delimited text: XYZ, CSV, TXT and PTS.

`Table` works out a file's form from its first lines, and plain rows then go through `decimals`.
In order: reading, what the columns mean, writing.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from regcli.core.arrays import Array, blocks, lengths
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io import decimals, limits, text
from regcli.io.files import Buffer, suffix
from regcli.io.hints import Hints
from regcli.io.table import Table, key, key_without_unit

_HEAD_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 22
_COUNT_LINE = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*(\d{1,12})[ \t,;]*\r?$")
_ROW_START = re.compile(rb"(?m)^[ \t\"]*[-+.\d]+\S*[ \t,;|]+\S")
_TWO_NUMBERS = re.compile(rb"\d\"?[ \t,;|]+\"?[-+.\d]")
_COMMENT = re.compile(r"(?m)^[ \t]*(?:#|//)[ \t]?(.*?)\r?$")

_RGB = ("red", "green", "blue")
_NORMALS = ("nx", "ny", "nz")
_PLAN_NAMES = (("easting", "northing"), ("east", "north"), ("e", "n"), ("x", "y"))
_HEIGHT_NAMES = ("elevation", "height", "elev", "altitude", "z", "h")
# The names of x, y and z, as `table.key` gives them, best first.
_AXIS_NAMES = [
    ("x", "y", "z"),
    *((f"{p}x", f"{p}y", f"{p}z") for p in ("p", "pos", "position", "point", "coord", "t")),
    *((f"x{end}", f"y{end}", f"z{end}") for end in ("m", "mm", "coord", "coordinate")),
    ("points:0", "points:1", "points:2"),  # ParaView
    *((*plan, height) for plan in _PLAN_NAMES for height in _HEIGHT_NAMES),
]
_USUAL_NAMES = {name for names in _AXIS_NAMES for name in names} - {"e", "n", "h"}
# Groups of columns, and the names that the other formats give them.
_FIELD_NAMES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("r", "g", "b"): _RGB,
    ("normalx", "normaly", "normalz"): _NORMALS,
    _RGB: _RGB,
    _NORMALS: _NORMALS,
    ("intensity",): ("intensity",),
}


class Layout(NamedTuple):
    """How a text file was laid out, for writing it the same way."""

    titles: dict[str, str]  # the header's name of each axis and field; empty if it had no header
    order: list[str]  # the axes and fields
    comments: list[str]
    separator: str


def read(data: Buffer, hints: Hints) -> Cloud:
    data, declared_count = _blank_count_lines(_checked_text(data))
    head = data
    if len(data) > _HEAD_BYTES:
        head = data[: _line_end(data, _HEAD_BYTES)]
    table, numbers = _parse(data, head, hints.decimal)

    width = len(table.names)
    if width > limits.MOST_FIELDS:
        raise InputError(
            f"the rows have {width:,} columns, over the limit of {limits.MOST_FIELDS:,}"
        )
    if width >= 8 and hints.columns is None:
        from regcli.io.trajectories import refuse_as_cloud

        refuse_as_cloud(head, hints.decimal)

    axes = _find_axes(table) if hints.columns is None else _chosen_axes(table, hints.columns)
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
    notes = table.notes[:3]
    if hints.columns is None:
        if table.named:
            notes += _notes_on_axis_names([table.names[column] for column in axes])
        elif width > 3:
            _refuse_index_or_time(points[:, 0])

    others = _other_columns(table, numbers, axes) if hints.whole else {}
    names = _field_names(table, others)
    in_order = dict(sorted((names | dict(zip(axes, "xyz", strict=True))).items()))
    titles = {name: table.names[column] for column, name in in_order.items() if table.named}
    comments = _comments(head, table)
    extension = suffix(hints.name)[1:]
    return Cloud(
        points,
        {names[column]: values for column, values in others.items()},
        extension if extension in ("xyz", "csv", "txt", "pts") else "text",
        native=Layout(titles, list(in_order.values()), comments, table.separator),
        native_parts=("comments",) if comments else (),
        notes=tuple(notes),
    )


def _checked_text(data: Buffer) -> Buffer:
    """`data` with lines that end in a line feed. Refuses text that cannot be a cloud."""
    limits.check_lines(data)
    if b"\n" not in data[: limits.LONGEST_LINE]:  # old Macs, and Excel on them, use a bare CR
        data = bytes(data).replace(b"\r", b"\n")
    nul = data.find(b"\0")
    if nul >= 0:
        line = data[:nul].count(b"\n") + 1
        raise InputError(
            f"line {line} holds a NUL byte, as a file that was cut off by a crash does; "
            "repair that line"
        )
    if not re.search(rb"(?m)^[^#/\n]*\d", data[: limits.LONGEST_HEADER]):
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


def _parse(data: Buffer, head: Buffer, decimal: str | None) -> tuple[Table, Array | None]:
    """The head's table and the whole file's numbers, or, if a row is not plain, the whole table."""
    if head is not data:
        try:
            table = Table(head, _USUAL_NAMES, decimal)
            return table, _parse_plain_rows(data, table)
        except ValueError:  # an InputError too: the whole table gives the right message
            pass
    return Table(data, _USUAL_NAMES, decimal), None


def _parse_plain_rows(data: Buffer, head_table: Table) -> Array:
    """The fast path. Raises ValueError unless all rows are numbers in the form of the head's."""
    start = len(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else 0
    for _ in range(head_table.line(0) - 1):
        start = data.find(b"\n", start) + 1
    parts = []
    while start < len(data):
        chunk = data[start : _line_end(data, start + _CHUNK_BYTES)]
        start += len(chunk)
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


def _comments(head: Buffer, table: Table) -> list[str]:
    """The comments other than the header, and then the titles."""
    comments = _COMMENT.findall(text.decode(head))
    if table.named:
        header_words = re.findall(r"\w+", " ".join(table.names))
        comments = [line for line in comments if re.findall(r"\w+", line) != header_words]
    return comments + table.titles


# What the columns mean.


def _chosen_axes(table: Table, choice: str | Sequence[str | int]) -> list[int]:
    """The columns that --columns names, or numbers from 1."""
    names = table.names
    keys = [key_without_unit(name) for name in names]

    def column(word: str) -> int:
        if word.isdecimal() and len(word) < 9 and 1 <= int(word) <= len(names):
            return int(word) - 1
        if word in names:
            return names.index(word)
        if key(word) in keys:
            return keys.index(key(word))
        raise InputError(
            f"--columns: there is no column {word!r}; there are {', '.join(names)[:200]}"
        )

    words = choice.split(",") if isinstance(choice, str) else map(str, choice)
    axes = [column(word.strip()) for word in words]
    if len(axes) != 3 or len(set(axes)) != 3:
        raise InputError(
            f"--columns needs three different columns, such as 2,3,4, and not {choice!r}"
        )
    return axes


def _find_axes(table: Table) -> list[int]:
    """The columns of x, y and z: by name, or else the first three."""
    names = table.names
    keys = [key_without_unit(name) for name in names] if table.named else []
    for axes in _AXIS_NAMES:
        if all(axis in keys for axis in axes):
            for axis in axes:
                if keys.count(axis) > 1:
                    raise InputError(
                        f"two columns are named {axis}; "
                        "choose the coordinates by number with --columns"
                    )
            return [keys.index(axis) for axis in axes]
    if len(names) < 3:
        columns = "columns" if len(names) > 1 else "column"
        raise InputError(f"the rows have {len(names)} {columns}, and a cloud needs x, y and z")
    if {"lat", "latitude"} & set(keys):
        raise InputError(
            "latitude and longitude are angles, not lengths; "
            "project them first, or insist with --columns"
        )
    if len(keys) > 3 or {"x", "y", "z"} & set(keys):
        raise InputError(
            f"no x, y, z among the columns {', '.join(names)[:200]}; choose three with --columns"
        )
    return [0, 1, 2]


def _notes_on_axis_names(names: list[str]) -> list[str]:
    if any(key(name)[:1] in "xyz" for name in names if name):
        return []
    return [f"the columns {', '.join(names)[:100]} are taken for x, y and z"]


def _refuse_index_or_time(first_column: Array) -> None:
    """Survey files put a point number first, and other files a time. Either would pass for x."""
    steps = np.diff(first_column[np.isfinite(first_column)])
    if len(steps) <= 3 or not (steps >= 0).all():
        return
    is_unix_time = first_column[0] > 1e9
    is_index = (first_column == first_column.round()).all() and np.median(steps) == 1
    if is_unix_time or is_index:
        raise InputError(
            "the first column looks like a point number or a time, and there is no header; "
            "give --columns 2,3,4 if it is, or --columns 1,2,3 if it is x"
        )


def _other_columns(table: Table, numbers: Array | None, axes: list[int]) -> dict[int, Array]:
    """The columns that are not coordinates, as numbers or as text."""
    others = {}
    for column, name in enumerate(table.names):
        if column in axes:
            continue
        try:
            values = table.column(column) if numbers is None else numbers[:, column].copy()
        except InputError:
            cells = table.texts(column)
            limits.check_unpacked(4 * len(cells) * max(map(len, cells)))
            others[column] = np.array(cells)
            continue
        # A trailing separator makes an empty column with no name.
        if (table.named and name) or not np.isnan(values).all():
            others[column] = _narrow_integers(values)
    return others


def _narrow_integers(values: Array) -> Array:
    """Whole numbers as an integer type that every format has."""
    if (values == values.round()).all():
        for dtype in (np.uint8, np.uint16, np.int32):
            if np.iinfo(dtype).min <= values.min() and values.max() <= np.iinfo(dtype).max:
                return values.astype(dtype)
    return values


def _field_names(table: Table, others: dict[int, Array]) -> dict[int, str]:
    """A unique name for each of `others`, in the words that the other formats share."""
    names = {column: f"column_{column}" for column in others}
    if table.named:
        names |= {column: table.names[column] for column in others if table.names[column]}
        by_key = {key(name): column for column, name in names.items()}
        for words, usual in _FIELD_NAMES.items():
            if all(word in by_key for word in words):
                names |= {by_key[word]: name for word, name in zip(words, usual, strict=True)}
    else:
        names |= _guess_field_names(others)
    taken = {"x", "y", "z"}
    for column, name in names.items():
        names[column] = f"{name}_{column}" if name in taken else name
        taken.add(names[column])
    return names


def _guess_field_names(others: dict[int, Array]) -> dict[int, str]:
    """Searching from the right, normals are known by their length and colours by their range."""
    names: dict[int, str] = {}
    numeric = [column for column, values in others.items() if values.dtype.kind != "U"]
    end = len(numeric)
    while end >= 3:
        columns = numeric[end - 3 : end]
        triple = [others[column] for column in columns]
        if "nx" not in names.values() and _are_unit_vectors(triple):
            names |= dict(zip(columns, _NORMALS, strict=True))
            end -= 3
        elif "red" not in names.values() and all(values.dtype == np.uint8 for values in triple):
            names |= dict(zip(columns, _RGB, strict=True))
            end -= 3
        else:
            end -= 1
    # As in PTS: x y z intensity, perhaps with three more.
    if others.keys() - names.keys() == {3} and len(others) in (1, 4):
        names[3] = "intensity"
    return names


def _are_unit_vectors(columns: list[Array]) -> bool:
    stride = len(columns[0]) // 4096 + 1
    sample = np.column_stack([values[::stride] for values in columns]).astype(float)
    return bool(np.mean(np.abs(lengths(sample) - 1) < 0.01) > 0.9)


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
        if all(name in columns for name in _RGB):
            columns.setdefault("intensity", np.zeros(len(cloud), np.uint8))
            order += ["intensity", *_RGB]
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
        head = [f"# {line}" for line in layout.comments]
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
            names = {"colors": _RGB, "normals": _NORMALS}.get(name.lower(), names)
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


def _quote(cell: str, separator: str) -> str:
    """Text that stays one cell, and that a spreadsheet does not run as a formula."""
    cell = re.sub(r"[\r\n]+", " ", cell)
    if re.match(r"\s*[=@]|\s*[+-](?![\d.]*\s*$)", cell):
        cell = "'" + cell
    would_vanish = not cell and separator == " "
    if would_vanish or separator in cell or re.search(r'["#]|^\s|^//', cell):
        return '"' + cell.replace('"', '""') + '"'
    return cell
