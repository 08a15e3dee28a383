"""Binary PLY bodies.

Rows of one size are viewed in place; "ragged" rows, whose lists differ in length, are gathered.
"""

from __future__ import annotations

import struct
from array import array
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io.files import Buffer
from regcli.io.ply.header import (
    ByteOrder,
    Element,
    Header,
    Lists,
    Property,
    too_much_data,
    truncated,
)


def read_binary_body(data: Buffer, start: int, header: Header) -> None:
    for element in header.elements:
        if not element.properties:
            continue
        min_row_size = sum((prop.length_type or prop.type).itemsize for prop in element.properties)
        if min_row_size * element.count > len(data) - start:
            raise truncated(element, (len(data) - start) // min_row_size)
        size = _view_uniform_rows(data, start, element, header.byte_order)
        if size is None:
            size = _read_ragged_rows(data, start, element, header.byte_order)
        start += size
    if len(data) - start > 2 or data[start:].strip():  # a final newline is harmless
        raise too_much_data(f"{len(data) - start:,} bytes more")


def _view_uniform_rows(data: Buffer, start: int, element: Element, order: ByteOrder) -> int | None:
    """Fill the element and return its size, if every list is as long as in the first row."""
    first_row = _list_lengths(data, start, element, order, min(element.count, 1))
    lengths = {name: int(values[0]) if len(values) else 0 for name, values in first_row.items()}
    fields: list[Any] = []
    for prop in element.properties:
        if prop.length_type is None:
            fields.append((prop.name, prop.type.newbyteorder(order)))
        else:
            fields.append((prop.length_key, prop.length_type.newbyteorder(order)))
            fields.append((prop.name, prop.type.newbyteorder(order), (lengths[prop.name],)))
    dtype = np.dtype(fields)
    if dtype.itemsize * element.count > len(data) - start:
        return None
    records = np.ndarray(element.count, dtype, data, start)
    for prop in element.list_properties:
        if (records[prop.length_key] != lengths[prop.name]).any():
            return None

    element.records = records
    for prop in element.properties:
        values = records[prop.name]
        if prop.length_type is None:
            element.scalars[prop.name] = values
        else:
            element.lists[prop.name] = Lists(records[prop.length_key], values.reshape(-1))
    return records.nbytes


def _read_ragged_rows(data: Buffer, start: int, element: Element, order: ByteOrder) -> int:
    """Fill the element and return its size."""
    lengths = _list_lengths(data, start, element, order, element.count)
    offsets, size = _property_offsets(element, lengths)
    for prop in element.properties:
        values = _unaligned_view(data, prop.type, order, start)
        if prop.length_type is None:
            element.scalars[prop.name] = values[offsets[prop.name]]
        else:
            items = _item_offsets(prop, offsets[prop.name], lengths[prop.name])
            element.lists[prop.name] = Lists(lengths[prop.name], values[items])
    return size


def _list_lengths(
    data: Buffer, start: int, element: Element, order: ByteOrder, rows: int
) -> dict[str, Array]:
    """Each list's length in the first `rows` rows. A row's place depends on all before it."""
    steps = []
    scalar_bytes = 0  # since the previous list
    for prop in element.properties:
        if prop.length_type is None:
            scalar_bytes += prop.type.itemsize
            continue
        code = {1: "b", 2: "h", 4: "i", 8: "q"}[prop.length_type.itemsize]
        if prop.length_type.kind == "u":
            code = code.upper()
        unpack = struct.Struct(order + code).unpack_from
        steps.append((scalar_bytes, unpack, prop.length_type.itemsize, prop.type.itemsize))
        scalar_bytes = 0

    lengths = array("q")
    offset = start
    end = len(data)
    for row in range(rows):
        for skipped, unpack, length_size, item_size in steps:
            offset += skipped
            if offset + length_size > end:
                raise truncated(element, row)
            (length,) = unpack(data, offset)
            if length < 0:
                raise InputError(
                    f"row {row} of {element.name} has a list of length {length}; "
                    "the file is damaged"
                )
            offset += length_size + length * item_size
            if offset > end:
                raise truncated(element, row)
            lengths.append(length)
        offset += scalar_bytes
    if offset > end:
        raise truncated(element, rows - 1)
    table = np.array(lengths, np.int64).reshape(rows, len(steps))
    return {prop.name: table[:, index] for index, prop in enumerate(element.list_properties)}


def _property_offsets(element: Element, lengths: dict[str, Array]) -> tuple[dict[str, Array], int]:
    """The byte at which each property starts in each row, and the size of all the rows."""
    row_sizes = np.zeros(element.count, np.int64)
    within_row = {}
    for prop in element.properties:
        within_row[prop.name] = row_sizes.copy()
        if prop.length_type is None:
            row_sizes += prop.type.itemsize
        else:
            row_sizes += prop.length_type.itemsize + lengths[prop.name] * prop.type.itemsize
    row_starts = np.cumsum(row_sizes) - row_sizes
    offsets = {name: row_starts + offset for name, offset in within_row.items()}
    return offsets, int(row_sizes.sum())


def _item_offsets(prop: Property, list_offsets: Array, lengths: Array) -> Array:
    """The byte at which each item of each list starts, end to end."""
    assert prop.length_type is not None
    item_size = prop.type.itemsize
    items_before = np.cumsum(lengths) - lengths
    origins = list_offsets + prop.length_type.itemsize - item_size * items_before
    return np.repeat(origins, lengths) + item_size * np.arange(lengths.sum())


def _unaligned_view(data: Any, dtype: np.dtype[Any], order: ByteOrder, start: int = 0) -> Array:
    """An array whose item i is the value that starts at byte `start + i`."""
    count = max(len(data) - start - dtype.itemsize + 1, 0)
    return np.ndarray(count, dtype.newbyteorder(order), data, start, strides=(1,))


def binary_rows(element: Element, order: ByteOrder) -> bytes:
    if not element.lists:
        dtype = [(prop.name, prop.type.newbyteorder(order)) for prop in element.properties]
        records = np.empty(element.count, dtype)
        for name, values in element.scalars.items():
            records[name] = values
        return records.tobytes()

    lengths = {name: lists.lengths for name, lists in element.lists.items()}
    offsets, size = _property_offsets(element, lengths)
    out = bytearray(size)
    for prop in element.properties:
        starts = offsets[prop.name]
        values = _unaligned_view(out, prop.type, order)
        if prop.length_type is None:
            values[starts] = element.scalars[prop.name]
        else:
            lists = element.lists[prop.name]
            _unaligned_view(out, prop.length_type, order)[starts] = lists.lengths
            values[_item_offsets(prop, starts, lists.lengths)] = lists.items
    return bytes(out)
