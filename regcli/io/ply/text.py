"""Text PLY bodies, with one row to a line."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io import decimals
from regcli.io.files import Buffer
from regcli.io.ply.header import Element, Header, Lists, Property, too_much_data, truncated
from regcli.io.text import printf_number

_TEXT_CHUNK_BYTES = 1 << 22


class _LineReader:
    """Hands out the lines that are not blank, a few megabytes at a time."""

    def __init__(self, data: Buffer, start: int, lines_read: int) -> None:
        self._data = data
        self._offset = start
        self._lines_read = lines_read
        self._newline = b"\r" if data[start - 1 : start] == b"\r" else b"\n"

    @property
    def at_end(self) -> bool:
        return self._offset >= len(self._data)

    def take(self, count: int) -> Iterator[tuple[bytes, Array]]:
        """Chunks of text with up to `count` such lines in all, each with its lines' numbers."""
        while count and not self.at_end:
            wanted = min(_TEXT_CHUNK_BYTES, 256 * count)
            end = self._data.find(self._newline, self._offset + wanted) + 1 or len(self._data)
            text = self._data[self._offset : end].replace(self._newline, b"\n")

            chars = np.frombuffer(text, np.uint8)
            line_starts = np.concatenate([[0], np.flatnonzero(chars[:-1] == ord("\n")) + 1])
            is_filled = chars[line_starts] > ord(" ")
            if not is_filled.all():  # an indented line may be filled too
                is_filled = np.maximum.reduceat(chars, line_starts) > ord(" ")
            filled = np.flatnonzero(is_filled)[:count]

            lines_used = int(filled[-1]) + 1 if len(filled) == count else len(line_starts)
            size = int(line_starts[lines_used]) if lines_used < len(line_starts) else len(text)
            line_numbers = self._lines_read + 1 + filled
            self._offset += size
            self._lines_read += lines_used
            count -= len(filled)
            if len(filled):
                yield text[:size], line_numbers


def read_text_body(data: Buffer, start: int, header: Header, axes: list[str]) -> None:
    lines = _LineReader(data, start, header.line_count)
    vertex = header.vertex()
    for element in header.elements:
        if element.properties:
            # Coordinates stay float64, as text often has more digits than its declared type.
            _read_text_element(lines, element, keep_float64=axes if element is vertex else ())
    extra = sum(len(line_numbers) for _, line_numbers in lines.take(len(data)))
    if extra:
        raise too_much_data("1 more line" if extra == 1 else f"{extra:,} more lines")


def _read_text_element(lines: _LineReader, element: Element, keep_float64: Collection[str]) -> None:
    value_parts: dict[str, list[Array]] = {prop.name: [] for prop in element.properties}
    length_parts: dict[str, list[Array]] = {prop.name: [] for prop in element.list_properties}
    rows_found = 0
    for text, line_numbers in lines.take(element.count):
        rows_found += len(line_numbers)
        if lines.at_end and rows_found < element.count:
            break  # before a line that was cut short gets the blame
        columns = _parse_uniform_lines(text, element, len(line_numbers))
        if columns is None:
            columns = _parse_line_by_line(text, element, line_numbers)
        for prop in element.properties:
            if prop.length_type is not None:
                lengths = _cast(columns[prop.length_key], prop.length_type, prop.name, line_numbers)
                length_parts[prop.name].append(lengths)
            values = columns[prop.name]
            if prop.name not in keep_float64:
                values = _cast(values, prop.type, prop.name, line_numbers)
            value_parts[prop.name].append(values)
    if rows_found < element.count:
        raise truncated(element, rows_found)

    for prop in element.properties:
        empty = [np.empty(0, prop.type)]
        values = np.concatenate(value_parts.pop(prop.name) or empty)
        if prop.length_type is None:
            element.scalars[prop.name] = values
        else:
            lengths = np.concatenate(length_parts.pop(prop.name) or empty)
            element.lists[prop.name] = Lists(lengths, values)


def _parse_uniform_lines(text: bytes, element: Element, rows: int) -> dict[str, Array] | None:
    """The fast path. None unless the lines are well formed and each list keeps one length."""
    try:
        table = decimals.table(text)
    except ValueError:
        return None
    width = table.shape[1]
    columns = {}
    column = 0
    for prop in element.properties:
        if column >= width:
            return None
        values = table[:, column]
        column += 1
        if prop.length_type is None:
            columns[prop.name] = values
            continue
        if not 0 <= values[0] <= width or (values != values[0]).any():
            return None
        length = int(values[0])
        columns[prop.length_key] = values
        columns[prop.name] = table[:, column : column + length].ravel()
        column += length
    return columns if table.shape == (rows, column) else None


def _parse_line_by_line(text: bytes, element: Element, line_numbers: Array) -> dict[str, Array]:
    """The slow path, which takes ragged lists and Windows' NaN, and can say what is wrong."""
    columns: dict[str, list[float]] = {prop.name: [] for prop in element.properties}
    columns |= {prop.length_key: [] for prop in element.list_properties}
    lines = (line for line in text.split(b"\n") if max(line, default=0) > ord(" "))
    for line, line_number in zip(lines, line_numbers, strict=True):
        words = [word.decode("utf-8", "replace") for word in line.split()]
        values = [printf_number(word, line_number, "PLY") for word in words]
        used = 0
        for prop in element.properties:
            length = 1
            if prop.length_type is not None and used < len(values):
                declared = values[used]
                used += 1
                columns[prop.length_key].append(declared)
                length = int(declared) if 0 <= declared <= len(values) else len(values)
            columns[prop.name] += values[used : used + length]
            used += length
        if used != len(values):
            raise InputError(
                f"line {line_number} has {len(values)} numbers, and a row of {element.name} "
                f"needs {used}; the file is damaged or truncated, or its header is wrong"
            )
    return {name: np.array(values) for name, values in columns.items()}


def _cast(values: Array, dtype: np.dtype[Any], name: str, line_numbers: Array) -> Array:
    """Refuses a value that an integer type cannot hold."""
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if dtype.kind == "f":
        return converted
    wrong = converted != values
    if not wrong.any():
        return converted
    first = int(np.argmax(wrong))
    if len(values) == len(line_numbers):
        place = f"line {line_numbers[first]}"
    else:  # the items of a list
        place = f"after line {line_numbers[0] - 1}"
    raise InputError(
        f"{place}: {name} is {values[first]:g}, which its type {dtype} cannot hold; mend the header"
    )


def text_rows(element: Element) -> bytes:
    """Each value is the shortest text that reads back the same in its property's type."""

    def words(values: Array, prop: Property) -> list[str]:
        return values.astype(prop.type).astype(str).tolist()

    columns = []
    for prop in element.properties:
        if prop.length_type is None:
            columns.append(words(element.scalars[prop.name], prop))
        else:
            lists = element.lists[prop.name]
            items = iter(words(lists.items, prop))
            lengths = lists.lengths.tolist()
            columns.append([" ".join([str(n), *itertools.islice(items, n)]) for n in lengths])
    return "".join([" ".join(row) + "\n" for row in zip(*columns, strict=True)]).encode()
