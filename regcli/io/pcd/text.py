"""Text PCD bodies, with one point to a line."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError
from regcli.io import decimals
from regcli.io.files import Buffer
from regcli.io.limits import LONGEST_LINE
from regcli.io.pcd.header import PADDING, Field, Header, too_much_data, truncated
from regcli.io.text import printf_number


def widened_for_text(header: Header, axes: list[str]) -> Header:
    """Coordinates, padding and a float colour as float64: text may exceed the declared type."""
    packed = header.packed_colour()
    fields = []
    for field in header.fields:
        is_float_colour = field is packed and field.type.kind == "f"
        if field.name in (*axes, PADDING) or is_float_colour:
            field = field._replace(type=np.dtype("<f8"))
        fields.append(field)
    return replace(header, fields=tuple(fields))


def read_text_rows(data: Buffer, start: int, header: Header) -> Array:
    dtype = header.record_type()
    parts = []
    rows_found = 0
    for text, first_line, is_last in _text_chunks(data, start, header.line_count + 1):
        try:
            records = _parse_plain_lines(text, dtype)
        except (ValueError, OverflowError, DeprecationWarning):
            *lines, unterminated = text.decode("utf-8", "replace").split("\n")
            rows = _parse_line_by_line(lines, first_line, header.fields)
            try:
                rows += _parse_line_by_line([unterminated], first_line + len(lines), header.fields)
            except InputError:
                if is_last:
                    raise truncated(header, rows_found + len(rows)) from None
                raise
            with np.errstate(over="ignore"):
                records = np.array(rows, dtype)
        parts.append(records)
        rows_found += len(records)
    if rows_found < header.points:
        raise truncated(header, rows_found)
    if rows_found > header.points:
        raise too_much_data(f"{rows_found:,} rows for {header.points:,} points")
    return np.concatenate(parts)


def _text_chunks(data: Buffer, start: int, line: int) -> Iterator[tuple[bytes, int, bool]]:
    """Whole lines, the number of the first, and whether the file ends with them."""
    newline = b"\r" if data[start - 1 : start] == b"\r" else b"\n"
    while start < len(data):
        text = data[start : start + LONGEST_LINE + 1].replace(newline, b"\n")
        is_last = start + len(text) == len(data)
        if not is_last:
            text = text[: text.rfind(b"\n") + 1]
        if not text:
            raise InputError(
                f"line {line} is longer than the limit of 1 MiB; check that DATA is really ascii"
            )
        yield text, line, is_last
        start += len(text)
        line += text.count(b"\n")


@np.errstate(all="ignore")
def _parse_plain_lines(text: bytes, dtype: np.dtype[Any]) -> Array:
    """The fast path, which raises unless the lines are well formed."""
    table = decimals.table(text)
    records = np.empty(len(table), dtype)
    members = [records[name] for name in dtype.names or ()]
    ends = np.cumsum([member.shape[1] for member in members])
    if table.shape[1] != ends[-1]:
        raise ValueError
    for member, values in zip(members, np.hsplit(table, ends[:-1]), strict=True):
        member[:] = values
        if member.dtype.kind != "f" and not ((member == values) & (np.abs(values) < 2**53)).all():
            # Float64 may have rounded an integer, such as a time in nanoseconds. NumPy before 2.3
            # only warns when it cuts 1.5 to 1.
            with warnings.catch_warnings(action="error", category=DeprecationWarning):
                file = io.BytesIO(text)
                return np.loadtxt(file, dtype, ndmin=1, comments=None, encoding="latin-1")
    return records


def _parse_line_by_line(
    lines: list[str], first_line: int, fields: tuple[Field, ...]
) -> list[tuple[Any, ...]]:
    """The slow path, which takes comments and Windows' NaN, and can say what is wrong."""
    needed = sum(field.length for field in fields)
    rows = []
    for line_number, line in enumerate(lines, first_line):
        words = line.strip("\0\x1a").split()
        if not words or words[0].startswith("#"):
            continue
        if len(words) != needed:
            for word in words[:needed]:  # a bad word, such as 1,2,3, is the better explanation
                printf_number(word, line_number, "PCD")
            raise InputError(
                f"line {line_number} has {len(words)} values, and the header's fields need "
                f"{needed}; the file is damaged or truncated, or its header is wrong"
            )
        remaining = iter(words)
        row = [
            [_parse_value(next(remaining), field, line_number) for _ in range(field.length)]
            for field in fields
        ]
        rows.append(tuple(row))
    return rows


def _parse_value(word: str, field: Field, line: int) -> float:
    value = printf_number(word, line, "PCD")
    if field.type.kind == "f":
        return value
    if value.is_integer():
        integer = int(word) if re.fullmatch(r"[-+]?[0-9]{1,20}", word) else int(value)
        if np.iinfo(field.type).min <= integer <= np.iinfo(field.type).max:
            return integer
    raise InputError(
        f"line {line}: {field.name[:40]!r} is {word[:40]}, "
        f"which its type {field.type} cannot hold; mend the header"
    )


def write_text_rows(file: BinaryIO, header: Header, columns: list[Array]) -> None:
    """Each value is the shortest text that reads back the same in its field's type."""
    for rows in blocks(header.points, max((1 << 20) // header.row_size, 1)):
        words: list[list[str]] = []
        for field, column in zip(header.fields, columns, strict=True):
            words += column[rows].T.astype(field.type).astype(str).tolist()
        file.write("".join([" ".join(row) + "\n" for row in zip(*words, strict=True)]).encode())
