"""The body of a binary PLY. Rows of one size are viewed in place."""

from __future__ import annotations

import struct
from array import array
from typing import Any, BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.errors import InputError
from regcli.io.files import Buffer
from regcli.io.ply.header import Element, Header, Lists, positions, too_much_data, truncated


def read_body(data: Buffer, at: int, header: Header) -> None:
    """Fill the header's elements."""
    for element in header.elements:
        least = sum((p.length_type or p.type).itemsize for p in element.properties)
        if least * element.count > len(data) - at:
            raise truncated(element, (len(data) - at) // least)
        if least:
            at = _read_even(data, at, element, header.order) or _read_ragged(
                data, at, element, header.order
            )
    if len(data) - at > 2 or data[at:].strip():
        raise too_much_data(f"{len(data) - at:,} bytes more")


def _read_even(data: Buffer, at: int, element: Element, order: Any) -> int | None:
    """Try every list having the length that it has in the first row. Returns where the element ends."""
    first = iter(_list_lengths(data, at, element, order, min(element.count, 1)).ravel().tolist())
    lengths = {p.name: next(first, 0) for p in element.properties if p.length_type}
    fields: list[Any] = []
    for p in element.properties:
        if p.length_type:
            fields.append((f" {p.name}", p.length_type.newbyteorder(order)))
        fields.append(
            (p.name, p.type.newbyteorder(order), (lengths[p.name],) if p.length_type else ())
        )
    dtype = np.dtype(fields)
    if dtype.itemsize * element.count > len(data) - at:
        return None
    records = np.ndarray(element.count, dtype, data, at)
    if any((records[f" {name}"] != length).any() for name, length in lengths.items()):
        return None
    element.records = records
    element.scalars = {p.name: records[p.name] for p in element.properties if not p.length_type}
    element.lists = {
        name: Lists(records[f" {name}"], records[name].reshape(-1)) for name in lengths
    }
    return at + records.nbytes


def _list_lengths(data: Buffer, at: int, element: Element, order: Any, rows: int) -> Array:
    """(rows, lists), by walking the rows: each one's place depends on all before it."""
    steps, skipped = [], 0
    for p in element.properties:
        if p.length_type:
            code = {1: "b", 2: "h", 4: "i", 8: "q"}[p.length_type.itemsize]
            unpack = struct.Struct(
                order + (code.upper() if p.length_type.kind == "u" else code)
            ).unpack_from
            steps.append((skipped, unpack, p.length_type.itemsize, p.type.itemsize))
        skipped = 0 if p.length_type else skipped + p.type.itemsize
    lengths, size = array("q"), len(data)
    for row in range(rows):
        for before, unpack, own, item in steps:
            length = unpack(data, at + before)[0] if at + before + own <= size else size
            at += before + own + length * item
            if length < 0:
                raise InputError(
                    f"row {row} of {element.name} has a list of length {length}; the file is damaged"
                )
            if at > size:
                raise truncated(element, row)
            lengths.append(length)
        at += skipped
    if at > size:
        raise truncated(element, rows - 1)
    return np.array(lengths, np.int64).reshape(rows, len(steps))


def _places(element: Element, lengths: dict[str, Array], rows: int) -> tuple[dict[str, Array], int]:
    """Where each property starts in each row, and the size of all the rows."""
    within, places = np.zeros(rows, np.int64), {}
    for p in element.properties:
        places[p.name] = within
        within = within + (
            p.length_type.itemsize + lengths[p.name] * p.type.itemsize
            if p.length_type
            else p.type.itemsize
        )
    starts = np.cumsum(within) - within
    return {name: starts + place for name, place in places.items()}, int(within.sum())


def _at_every_byte(data: Any, dtype: np.dtype[Any], order: Any, start: int = 0) -> Array:
    """Item i is the value whose first byte is byte `start + i`."""
    return np.ndarray(
        max(len(data) - start - dtype.itemsize + 1, 0), dtype.newbyteorder(order), data, start, (1,)
    )


def _read_ragged(data: Buffer, at: int, element: Element, order: Any) -> int:
    names = [p.name for p in element.properties if p.length_type]
    lengths = dict(
        zip(names, _list_lengths(data, at, element, order, element.count).T, strict=True)
    )
    places, size = _places(element, lengths, element.count)
    for p in element.properties:
        values = _at_every_byte(data, p.type, order, at)
        if p.length_type:
            items = positions(
                places[p.name] + p.length_type.itemsize, lengths[p.name], p.type.itemsize
            )
            element.lists[p.name] = Lists(lengths[p.name], values[items])
        else:
            element.scalars[p.name] = values[places[p.name]]
    return at + size


def write_body(file: BinaryIO, header: Header) -> None:
    for element in header.elements:
        done = dict.fromkeys(element.lists, 0)
        for rows in blocks(element.count if element.properties else 0):
            file.write(
                _ragged_rows(element, rows, done, header.order)
                if done
                else _even_rows(element, rows, header.order)
            )


def _even_rows(element: Element, rows: slice, order: Any) -> bytes:
    records = np.empty(
        rows.stop - rows.start, [(p.name, p.type.newbyteorder(order)) for p in element.properties]
    )
    for name, values in element.scalars.items():
        records[name] = values[rows]
    return records.tobytes()


def _ragged_rows(element: Element, rows: slice, done: dict[str, int], order: Any) -> bytes:
    """`done` counts each list's items that are written already."""
    lengths = {name: lists.lengths[rows].astype(np.int64) for name, lists in element.lists.items()}
    places, size = _places(element, lengths, rows.stop - rows.start)
    out = bytearray(size)
    for p in element.properties:
        if p.length_type:
            _at_every_byte(out, p.length_type, order)[places[p.name]] = lengths[p.name]
            items = positions(
                places[p.name] + p.length_type.itemsize, lengths[p.name], p.type.itemsize
            )
            _at_every_byte(out, p.type, order)[items] = element.lists[p.name].items[done[p.name] :][
                : len(items)
            ]
            done[p.name] += len(items)
        else:
            _at_every_byte(out, p.type, order)[places[p.name]] = element.scalars[p.name][rows]
    return bytes(out)
