"""The body of a text PCD: one point to a line."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError
from regcli.io import decimals
from regcli.io.files import Buffer
from regcli.io.limits import LONGEST_LINE
from regcli.io.pcd.header import Field, Header, record_type, too_much_data, truncated
from regcli.io.text import printf_number


def _records(text: bytes, dtype: np.dtype[Any]) -> Array:
    """The quick way, for well-formed lines. Raises ValueError otherwise."""
    table = decimals.table(text)
    with np.errstate(all="ignore"):
        records = np.empty(len(table), dtype)
        members = [records[name] for name in dtype.names or ()]
        ends = np.cumsum([member.shape[1] for member in members])
        if table.shape[1] != ends[-1]:
            raise ValueError
        for member, values in zip(members, np.hsplit(table, ends[:-1]), strict=True):
            member[:] = values
            if (
                member.dtype.kind != "f"
                and not ((member == values) & (np.abs(values) < 2**53)).all()
            ):
                return _exact_records(text, dtype)
    return records


def _exact_records(text: bytes, dtype: np.dtype[Any]) -> Array:
    """For whole numbers that float64 may have rounded, such as times in nanoseconds."""
    with warnings.catch_warnings(
        action="error", category=DeprecationWarning
    ):  # NumPy before 2.3 would cut 1.5 to 1
        return np.loadtxt(io.BytesIO(text), dtype, ndmin=1, comments=None, encoding="latin-1")


def read_rows(data: Buffer, at: int, header: Header) -> Array:
    """Records with the header's types."""
    dtype, parts, found = record_type(header.fields), [], 0
    for text, first_line, last in _pieces(data, at, header.lines + 1):
        try:
            parts.append(_records(text, dtype))
        except (ValueError, OverflowError, DeprecationWarning):
            lines = text.decode("utf-8", "replace").split("\n")
            rows = _by_line(lines[:-1], first_line, header.fields)
            try:
                rows += _by_line(lines[-1:], first_line + len(lines) - 1, header.fields)
            except InputError:
                if last:  # it has no newline
                    raise truncated(header, found + len(rows)) from None
                raise
            with np.errstate(over="ignore"):
                parts.append(np.array(rows, dtype))
        found += len(parts[-1])
    if found < header.points:
        raise truncated(header, found)
    if found > header.points:
        raise too_much_data(f"{found:,} rows for {header.points:,} points")
    return np.concatenate(parts)


def _pieces(data: Buffer, at: int, line: int) -> Iterator[tuple[bytes, int, bool]]:
    """Whole lines, the number of the first, and whether the file ends with them."""
    newline = b"\r" if data[at - 1 : at] == b"\r" else b"\n"
    while at < len(data):
        text = data[at : at + LONGEST_LINE + 1].replace(newline, b"\n")
        if not (last := at + len(text) == len(data)) and not (
            text := text[: text.rfind(b"\n") + 1]
        ):
            raise InputError(
                f"line {line} is longer than the limit of 1 MiB; check that DATA is really ascii"
            )
        yield text, line, last
        at, line = at + len(text), line + text.count(b"\n")


def _by_line(lines: list[str], first_line: int, fields: tuple[Field, ...]) -> list[tuple[Any, ...]]:
    """The slow way, which takes odd spellings and can say what is wrong."""
    rows, needed = [], sum(field.length for field in fields)
    for where, line in enumerate(lines, first_line):
        words = line.strip("\0\x1a").split()
        if not words or words[0].startswith("#"):
            continue
        if len(words) != needed:
            for word in words[:needed]:
                printf_number(word, where, "PCD")
            raise InputError(
                f"line {where} has {len(words)} values, and the header's fields need {needed}; "
                "the file is damaged or truncated, or its header is wrong"
            )
        remaining = iter(words)
        rows.append(
            tuple([_value(next(remaining), f, where) for _ in range(f.length)] for f in fields)
        )
    return rows


def _value(word: str, field: Field, line: int) -> float:
    value = printf_number(word, line, "PCD")
    if field.type.kind == "f":
        return value
    if value.is_integer():
        whole = int(word) if re.fullmatch(r"[-+]?[0-9]{1,20}", word) else int(value)
        if np.iinfo(field.type).min <= whole <= np.iinfo(field.type).max:
            return whole
    raise InputError(
        f"line {line}: {field.name[:40]!r} is {word[:40]}, which its type {field.type} cannot hold; mend the header"
    )


def write_rows(file: BinaryIO, header: Header, columns: list[Array]) -> None:
    """Each value as the shortest text that reads back the same in its type."""
    for rows in blocks(header.points, max((1 << 20) // header.row_size, 1)):
        words = [
            values
            for field, column in zip(header.fields, columns, strict=True)
            for values in column[rows].T.astype(field.type).astype(str).tolist()
        ]
        file.write("".join([" ".join(row) + "\n" for row in zip(*words, strict=True)]).encode())
