"""PLY, as text and in both byte orders. Every element, property and comment is kept for writing.

In order: the header's types, reading and writing a cloud, the header, binary bodies, text bodies.
"""

from __future__ import annotations

import itertools
import re
import struct
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud, moved_fields
from regcli.core.errors import InputError
from regcli.core.fields import mapped, vectors
from regcli.core.sim3 import Sim3
from regcli.io import decimals, faces
from regcli.io.arrays import column_names, coordinate_names, no_points
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.limits import LONGEST_HEADER
from regcli.io.text import printf_number

ByteOrder = Literal["<", ">"]

# The header's word for each value of --encoding.
_ENCODINGS = {"ascii": "ascii", "binary": "binary_little_endian", "big-endian": "binary_big_endian"}
_STANDARD_TYPES: dict[str, np.dtype[Any]] = {
    "char": np.dtype("i1"),
    "uchar": np.dtype("u1"),
    "short": np.dtype("i2"),
    "ushort": np.dtype("u2"),
    "int": np.dtype("i4"),
    "uint": np.dtype("u4"),
    "float": np.dtype("f4"),
    "double": np.dtype("f8"),
}
_TYPE_NAMES = {dtype: name for name, dtype in _STANDARD_TYPES.items()}
# Many writers use NumPy's names, such as float32, and three types that the standard lacks.
_TYPES = _STANDARD_TYPES | {
    dtype.name: dtype for dtype in (*_TYPE_NAMES, np.dtype("i8"), np.dtype("u8"), np.dtype("f2"))
}
_TEXT_CHUNK_BYTES = 1 << 22


class Property(NamedTuple):
    name: str
    type: np.dtype[Any]
    length_type: np.dtype[Any] | None = None  # set for a list

    @property
    def length_key(self) -> str:
        """A name for the column of a list's lengths. No property's name holds a space."""
        return f" {self.name}"


class Lists(NamedTuple):
    """The values of a list property: every row's length, and all the items end to end."""

    lengths: Array
    items: Array


@dataclass(eq=False)
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)
    scalars: dict[str, Array] = field(default_factory=dict)
    lists: dict[str, Lists] = field(default_factory=dict)
    records: Array | None = None  # the structured array that `scalars` are views of, if any

    @property
    def is_vertex(self) -> bool:
        return self.name.lower() in ("vertex", "vertices")

    @property
    def list_properties(self) -> list[Property]:
        return [prop for prop in self.properties if prop.length_type is not None]

    def coordinate_names(self) -> list[str]:
        return coordinate_names([prop.name for prop in self.properties if prop.length_type is None])

    def moved(self, transform: Sim3) -> Element:
        """Moves what follows the vertices: faces' normals, and the camera that PCL writes."""
        scalars = self.scalars
        if self.count and not self.is_vertex:
            scalars, _ = moved_fields(scalars, transform)
            rotation = Sim3(rotation=transform.rotation)
            motions = {"viewp": transform, "xaxis": rotation, "yaxis": rotation, "zaxis": rotation}
            for stem, motion in motions.items():
                for names in vectors(scalars, stem, "xyz"):
                    scalars = scalars | mapped(scalars, names, motion.apply)
        new_types = {
            name: values.dtype.newbyteorder("=")
            for name, values in scalars.items()
            if values is not self.scalars[name]
        }
        properties = [
            prop._replace(type=new_types.get(prop.name, prop.type)) for prop in self.properties
        ]
        return Element(self.name, self.count, properties, scalars, self.lists)


@dataclass
class Header:
    """Reading the body fills in the elements' values."""

    encoding: str = ""
    comments: list[bytes] = field(default_factory=list)  # with obj_info lines, and not decoded
    elements: list[Element] = field(default_factory=list)
    line_count: int = 0

    @property
    def byte_order(self) -> ByteOrder:
        return ">" if self.encoding == "binary_big_endian" else "<"

    def vertex(self) -> Element:
        for element in self.elements:
            if element.is_vertex:
                return element
        raise InputError("there are no points: the header declares no vertex element")

    def moved(self, transform: Sim3) -> Header:
        return replace(self, elements=[element.moved(transform) for element in self.elements])


def read(data: Buffer, hints: Hints) -> Cloud:
    header, start = _parse_header(data)
    vertex = header.vertex()
    axes = vertex.coordinate_names()
    if vertex.count == 0:
        raise no_points()
    if header.encoding == "ascii":
        _read_text_body(data, start, header, axes)
    else:
        _read_binary_body(data, start, header)

    if vertex.records is not None:
        points = structured_to_unstructured(vertex.records[axes])  # a view, if evenly spaced
    else:
        points = np.column_stack([vertex.scalars[name] for name in axes])
    axis_types = [prop.type for prop in vertex.properties if prop.name in axes]
    other_elements = [each for each in header.elements if each is not vertex and each.count]
    native_parts = [*vertex.lists, *(f"element {each.name}" for each in other_elements)]
    if header.comments:
        native_parts.append("comments")
    cloud = Cloud(
        points,
        {name: values for name, values in vertex.scalars.items() if name not in axes},
        "ply",
        single=all(np.can_cast(dtype, np.float32) for dtype in axis_types),
        native=header,
        native_parts=tuple(native_parts),
    )
    return _with_faces(cloud, other_elements)


def _with_faces(cloud: Cloud, elements: list[Element]) -> Cloud:
    for element in elements:
        lists = {name.lower(): values for name, values in element.lists.items()}
        corners = lists.get("vertex_indices") or lists.get("vertex_index")
        if corners is None:
            continue
        if element.name.lower() in ("face", "faces"):
            return faces.with_polygons(cloud, *corners)
        if element.name.lower() == "tristrips":  # a strip ends with its row, or at a -1
            ends = np.cumsum(corners.lengths, dtype=np.intp)
            triangles = faces.strip(np.insert(corners.items.astype(np.intp), ends, -1))
            return faces.with_triangles(cloud, triangles[(triangles != -1).all(axis=1)])
    return cloud


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    """Returns the names of what PLY cannot hold."""
    if isinstance(cloud.native, Header):
        header = cloud.native
        axes = header.vertex().coordinate_names()
        lost_parts: tuple[str, ...] = ()
    else:
        header = Header(_ENCODINGS["binary"], elements=[Element("vertex", len(cloud))])
        axes = ["x", "y", "z"]
        lost_parts = cloud.native_parts

    old_vertex = header.vertex()
    vertex, lost_fields = _vertex_element(cloud, old_vertex, axes)
    header = replace(
        header,
        encoding=_ENCODINGS[encoding] if encoding else header.encoding,
        elements=[vertex if element is old_vertex else element for element in header.elements],
    )
    file.write(_format_header(header))
    for element in header.elements:
        for block in _row_blocks(element):
            if header.encoding == "ascii":
                file.write(_text_rows(block))
            else:
                file.write(_binary_rows(block, header.byte_order))
    return [*lost_parts, *lost_fields]


def _vertex_element(cloud: Cloud, old: Element, axes: list[str]) -> tuple[Element, list[str]]:
    """The cloud with its properties in the order of `old`, and the fields that do not fit."""
    scalars = dict(zip(axes, cloud.points.T, strict=True))
    lost = []
    for name, values in cloud.fields.items():
        columns = {name: values} if name in old.scalars else _field_columns(name, values)
        if not columns or columns.keys() & (scalars.keys() | old.lists.keys()):
            lost.append(name)
        else:
            scalars |= columns

    axis_type = cloud.storage_type()
    by_name = {
        name: Property(name, axis_type if name in axes else values.dtype.newbyteorder("="))
        for name, values in scalars.items()
    }
    by_name |= {prop.name: prop for prop in old.list_properties}
    properties = [by_name.pop(prop.name) for prop in old.properties if prop.name in by_name]
    properties += by_name.values()
    return Element(old.name, len(cloud), properties, scalars, old.lists), lost


def _field_columns(name: str, values: Array) -> dict[str, Array]:
    """Another format's field under the names that viewers know. Empty if PLY cannot hold it."""
    if values.dtype.kind not in "fiub":
        return {}
    table = _as_standard_type(values.reshape(len(values), -1))
    if table is None:
        return {}
    word = re.sub(r"[^\x21-\x7e]", "_", name) or "_"
    return dict(zip(column_names(word, table.shape[1]), table.T, strict=True))


@np.errstate(all="ignore")
def _as_standard_type(values: Array) -> Array | None:
    """None if no standard type holds the values exactly."""
    if values.dtype.newbyteorder("=") in _TYPE_NAMES:
        return values
    for code in {"b": ["u1"], "f": ["f4", "f8"]}.get(values.dtype.kind, ["i4", "f8"]):
        converted = values.astype(code)
        if np.array_equal(converted.astype(values.dtype), values, equal_nan=True):
            return converted
    return None


def _row_blocks(element: Element) -> Iterator[Element]:
    """The element in pieces, to bound the memory that writing takes."""
    if not element.properties:
        return
    items_done = dict.fromkeys(element.lists, 0)
    for rows in blocks(element.count):
        scalars = {name: values[rows] for name, values in element.scalars.items()}
        lists = {}
        for name, whole in element.lists.items():
            lengths = whole.lengths[rows].astype(np.int64)
            start = items_done[name]
            items_done[name] += int(lengths.sum())
            lists[name] = Lists(lengths, whole.items[start : items_done[name]])
        yield Element(element.name, rows.stop - rows.start, element.properties, scalars, lists)


def _truncated(element: Element, rows_found: int) -> InputError:
    return InputError(
        f"the file is truncated: the header declares {element.count:,} rows of {element.name} "
        f"and there is data for {rows_found:,}; copy it again, or mend the count"
    )


def _too_much_data(extra: str) -> InputError:
    return InputError(
        f"there is more data than the header declares ({extra}); "
        "check its counts and its property types"
    )


# The header. Names are read and written as Latin-1, so their bytes are kept in any encoding.


def _parse_header(data: Buffer) -> tuple[Header, int]:
    """The header, and where the body starts."""
    head = data[:LONGEST_HEADER]
    newline = b"\r" if b"\rformat" in head[:32] else b"\n"
    header = Header(line_count=1)
    start = head.find(newline) + 1  # after "ply"
    while True:
        end = head.find(newline, start)
        if end < 0:
            if head[start:].strip() != b"end_header":
                break
            end = len(head)
        line = head[start:end].strip()
        start = end + 1
        header.line_count += 1
        if not line:
            continue
        keyword, *words = (word.decode("latin-1") for word in line.split())
        keyword = keyword.lower()
        if keyword == "end_header":
            if header.encoding not in _ENCODINGS.values():
                raise InputError(
                    f"the header's format is {header.encoding or 'missing'}; "
                    "expected ascii or binary_*_endian"
                )
            return header, min(start, len(data))
        if keyword.startswith(("comment", "obj_info")):
            header.comments.append(line)
        elif not _add_declaration(header, keyword, words):
            raise InputError(
                f"line {header.line_count} of the header makes no sense before end_header: "
                f"{line[:60]!r}"
            )
    cause = "the file is truncated" if len(data) <= LONGEST_HEADER else "none in the first MiB"
    raise InputError(f"the header has no end_header line ({cause}); copy the file again")


def _add_declaration(header: Header, keyword: str, words: list[str]) -> bool:
    """False if the line is not a valid declaration."""
    match keyword, words:
        case "format", [encoding, *_]:
            header.encoding = encoding.lower()
        case "element", [name, count] if re.fullmatch(r"[0-9]{1,39}", count):
            header.elements.append(Element(name, int(count)))
        case "property", [*type_names, name] if header.elements:
            properties = header.elements[-1].properties
            if any(name == other.name for other in properties):
                raise InputError(f"the header declares the property {name!r} twice")
            prop = _parse_property(name, [word.lower() for word in type_names])
            if prop is None:
                return False
            properties.append(prop)
        case _:
            return False
    return True


def _parse_property(name: str, type_names: list[str]) -> Property | None:
    match type_names:
        case [item] if item in _TYPES:
            return Property(name, _TYPES[item])
        case ["list", length, item] if length in _TYPES and item in _TYPES:
            if _TYPES[length].kind in "iu":
                return Property(name, _TYPES[item], _TYPES[length])
    return None


def _format_header(header: Header) -> bytes:
    def type_name(dtype: np.dtype[Any]) -> str:
        return _TYPE_NAMES.get(dtype, dtype.name)

    declarations = []
    for element in header.elements:
        declarations.append(f"element {element.name} {element.count}")
        for prop in element.properties:
            kind = type_name(prop.type)
            if prop.length_type is not None:
                kind = f"list {type_name(prop.length_type)} {kind}"
            declarations.append(f"property {kind} {prop.name}")
    lines = [b"ply", f"format {header.encoding} 1.0".encode(), *header.comments]
    lines += [line.encode("latin-1") for line in declarations]
    return b"\n".join([*lines, b"end_header\n"])


# Binary bodies. Rows of one size are viewed in place; "ragged" rows, whose lists differ in length,
# are gathered.


def _read_binary_body(data: Buffer, start: int, header: Header) -> None:
    for element in header.elements:
        if not element.properties:
            continue
        min_row_size = sum((prop.length_type or prop.type).itemsize for prop in element.properties)
        if min_row_size * element.count > len(data) - start:
            raise _truncated(element, (len(data) - start) // min_row_size)
        size = _view_uniform_rows(data, start, element, header.byte_order)
        if size is None:
            size = _read_ragged_rows(data, start, element, header.byte_order)
        start += size
    if len(data) - start > 2 or data[start:].strip():  # a final newline is harmless
        raise _too_much_data(f"{len(data) - start:,} bytes more")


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
                raise _truncated(element, row)
            (length,) = unpack(data, offset)
            if length < 0:
                raise InputError(
                    f"row {row} of {element.name} has a list of length {length}; "
                    "the file is damaged"
                )
            offset += length_size + length * item_size
            if offset > end:
                raise _truncated(element, row)
            lengths.append(length)
        offset += scalar_bytes
    if offset > end:
        raise _truncated(element, rows - 1)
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


def _binary_rows(element: Element, order: ByteOrder) -> bytes:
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


# Text bodies, with one row to a line.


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


def _read_text_body(data: Buffer, start: int, header: Header, axes: list[str]) -> None:
    lines = _LineReader(data, start, header.line_count)
    vertex = header.vertex()
    for element in header.elements:
        if element.properties:
            # Coordinates stay float64, as text often has more digits than its declared type.
            _read_text_element(lines, element, keep_float64=axes if element is vertex else ())
    extra = sum(len(line_numbers) for _, line_numbers in lines.take(len(data)))
    if extra:
        raise _too_much_data("1 more line" if extra == 1 else f"{extra:,} more lines")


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
        raise _truncated(element, rows_found)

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


def _text_rows(element: Element) -> bytes:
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
