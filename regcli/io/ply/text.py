"""The body of a text PLY: one row to a line."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError
from regcli.io import decimals
from regcli.io.files import Buffer
from regcli.io.ply.header import Element, Header, Lists, Property, too_much_data, truncated
from regcli.io.text import printf_number

_CHUNK = 1 << 22


def read_body(data: Buffer, at: int, header: Header, exact: Sequence[Property]) -> None:
    """Fill the header's elements. `exact` properties stay float64, as text often has more digits than its type."""
    lines = _Lines(data, at, header.lines)
    for element in header.elements:
        if element.properties:
            _read_element(lines, element, exact)
    if extra := sum(len(numbers) for _, numbers in lines.take(len(data))):
        raise too_much_data(f"{extra:,} more line{'s' * (extra > 1)}")


class _Lines:
    """Hands out the lines that are not blank, a few megabytes at a time."""

    def __init__(self, data: Buffer, at: int, lines_before: int) -> None:
        self._data, self._at, self._before = data, at, lines_before
        self._newline = b"\r" if data[at - 1 : at] == b"\r" else b"\n"

    def take(self, count: int) -> Iterator[tuple[bytes, Array]]:
        """Pieces of text with up to `count` such lines in all, each with its lines' numbers."""
        while count and self._at < len(self._data):
            stop = self._data.find(self._newline, self._at + min(_CHUNK, 256 * count)) + 1 or len(
                self._data
            )
            text = self._data[self._at : stop].replace(self._newline, b"\n")
            codes = np.frombuffer(text, np.uint8)
            starts = np.concatenate([[0], np.flatnonzero(codes[:-1] == 10) + 1])
            marked = codes[starts] > 32
            filled = np.flatnonzero(
                marked if marked.all() else np.maximum.reduceat(codes, starts) > 32
            )[:count]
            used = filled[-1] + 1 if len(filled) == count else len(starts)
            size = int(starts[used]) if used < len(starts) else len(text)
            numbers = self._before + 1 + filled
            self._at, self._before, count = (
                self._at + size,
                self._before + used,
                count - len(filled),
            )
            if len(filled):
                yield text[:size], numbers

    @property
    def ended(self) -> bool:
        return self._at >= len(self._data)


def _read_element(lines: _Lines, element: Element, exact: Sequence[Property]) -> None:
    parts: dict[str, list[Array]] = {name: [] for p in element.properties for name in _keys(p)}
    found = 0
    for text, numbers in lines.take(element.count):
        if lines.ended and found + len(numbers) < element.count:
            raise truncated(element, found + len(numbers))
        columns = _even_columns(text, element, len(numbers)) or _columns_by_line(
            text, numbers, element
        )
        for p in element.properties:
            for name in _keys(p):
                dtype = p.type if name == p.name else p.length_type
                parts[name].append(
                    columns[name]
                    if any(p is q for q in exact)
                    else _typed(columns[name], dtype, p, numbers)
                )
        found += len(numbers)
    if found < element.count:
        raise truncated(element, found)
    for p in element.properties:
        whole = [np.concatenate(parts.pop(name) or [np.empty(0, p.type)]) for name in _keys(p)]
        if p.length_type:
            element.lists[p.name] = Lists(*whole)
        else:
            element.scalars[p.name] = whole[0]


def _keys(p: Property) -> list[str]:
    """A list has a column of lengths too, under a name that no property can have."""
    return [f" {p.name}", p.name] if p.length_type else [p.name]


def _even_columns(text: bytes, element: Element, rows: int) -> dict[str, Array] | None:
    """The quick way, for well-formed lines whose lists have one length."""
    try:
        table = decimals.table(text)
    except ValueError:
        return None
    columns, at = {}, 0
    for p in element.properties:
        if at >= table.shape[1]:
            return None
        columns[_keys(p)[0]] = values = table[:, at]
        at += 1
        if p.length_type:
            if not 0 <= values[0] <= table.shape[1] or (values != values[0]).any():
                return None
            columns[p.name] = table[:, at : at + int(values[0])].ravel()
            at += int(values[0])
    return columns if table.shape == (rows, at) else None


def _columns_by_line(text: bytes, numbers: Array, element: Element) -> dict[str, Array]:
    columns: dict[str, list[float]] = {name: [] for p in element.properties for name in _keys(p)}
    lines = (line for line in text.split(b"\n") if max(line, default=0) > 32)
    for line, where in zip(lines, numbers, strict=True):
        values, at = (
            [
                printf_number(word.decode("utf-8", "replace"), where, "PLY")
                for word in line.split()
            ],
            0,
        )
        for p in element.properties:
            columns[_keys(p)[0]] += values[at : at + 1]
            at += 1
            if p.length_type and at <= len(values):
                length = int(values[at - 1]) if 0 <= values[at - 1] <= len(values) else len(values)
                columns[p.name] += values[at : at + length]
                at += length
        if at != len(values):
            raise InputError(
                f"line {where} has {len(values)} numbers, and a row of {element.name} needs {at}; "
                "the file is damaged or truncated, or its header is wrong"
            )
    return {name: np.array(values) for name, values in columns.items()}


def _typed(values: Array, dtype: Any, p: Property, numbers: Array) -> Array:
    with np.errstate(all="ignore"):
        typed = values.astype(dtype)
    if dtype.kind != "f" and (wrong := typed != values).any():
        first = int(np.argmax(wrong))
        where = (
            f"line {numbers[first]}"
            if len(values) == len(numbers)
            else f"after line {numbers[0] - 1}"
        )
        raise InputError(
            f"{where}: {p.name} is {values[first]:g}, which its type {dtype} cannot hold; mend the header"
        )
    return typed


def write_body(file: BinaryIO, header: Header) -> None:
    for element in header.elements:
        done = dict.fromkeys(element.lists, 0)
        for rows in blocks(element.count if element.properties else 0):
            columns = []
            for p in element.properties:
                if p.length_type:
                    lengths = element.lists[p.name].lengths[rows].tolist()
                    items = iter(
                        _words(element.lists[p.name].items[done[p.name] :][: sum(lengths)], p)
                    )
                    columns.append(
                        [" ".join([str(n), *itertools.islice(items, n)]) for n in lengths]
                    )
                    done[p.name] += sum(lengths)
                else:
                    columns.append(_words(element.scalars[p.name][rows], p))
            file.write(
                "".join([" ".join(row) + "\n" for row in zip(*columns, strict=True)]).encode()
            )


def _words(values: Array, p: Property) -> list[str]:
    """The shortest text that reads back as the same value of the property's type."""
    return values.astype(p.type).astype(str).tolist()
