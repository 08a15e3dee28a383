"""PCD, the Point Cloud Library's format. Fields, comments, the grid and the viewpoint are kept.

In order: the header's types, reading and writing a cloud, packed colour, the header, binary and
compressed bodies, text bodies.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import math
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import lzf
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.splats import turned_quaternions
from regcli.io import decimals
from regcli.io.arrays import COLOUR_TABLES, coordinate_names, no_points
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.limits import LONGEST_HEADER, LONGEST_LINE, MOST_FIELDS, check_unpacked
from regcli.io.text import number, printf_number

# The header's word for each value of --encoding.
_ENCODINGS = {"ascii": "ascii", "binary": "binary", "compressed": "binary_compressed"}
_KEYWORDS = (
    "VERSION",
    "FIELDS",
    "SIZE",
    "TYPE",
    "COUNT",
    "WIDTH",
    "HEIGHT",
    "VIEWPOINT",
    "POINTS",
    "DATA",
)
_TYPES = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")  # TYPE, then SIZE
_TITLE = b"# .PCD v0.7 - Point Cloud Data file format"
_ANY_TITLE = re.compile(rb"(?i)#\s*\.PCD v\.?[\d.]+( - Point Cloud Data file format)?")
_MAX_VALUES_PER_POINT = 1 << 15  # PCL's longest descriptor has 1,980
_PADDING = "_"  # the name of any field that only fills space
_IDENTITY_VIEWPOINT = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
_NORMALS = {"normal_x": "nx", "normal_y": "ny", "normal_z": "nz"}  # PCL's names, and a Cloud's
_RGB = ("red", "green", "blue")
_OPAQUE = 0xFF000000
_CHUNK_BYTES = 1 << 22
_COMPRESSED_SIZES = struct.Struct("<II")  # compressed, then uncompressed
_LZF_MAX_RATIO = 88  # three bytes can stand for 264


class Field(NamedTuple):
    name: str
    type: np.dtype[Any]
    length: int = 1  # COUNT

    @property
    def size(self) -> int:
        return self.type.itemsize * self.length


@dataclass(frozen=True)
class Header:
    fields: tuple[Field, ...] = ()
    points: int = 0
    width: int = 0
    height: int = 1
    encoding: str = "binary"
    viewpoint: tuple[float, ...] = _IDENTITY_VIEWPOINT  # the sensor's pose: tx ty tz qw qx qy qz
    comments: tuple[bytes, ...] = ()
    line_count: int = 0
    constant_alpha: int = 0  # the fourth byte of a packed rgb, where every point has the same

    @property
    def row_size(self) -> int:
        return sum(field.size for field in self.fields)

    def record_type(self) -> np.dtype[Any]:
        """A row. Its members are named f0, f1, ..., as padding repeats one name."""
        return np.dtype([("", field.type, (field.length,)) for field in self.fields])

    def coordinate_names(self) -> list[str]:
        axes = coordinate_names([field.name for field in self.fields])
        if any(field.length != 1 for field in self.fields if field.name in axes):
            raise InputError("x, y and z must each have a COUNT of 1; mend the header")
        return axes

    def packed_colour(self) -> Field | None:
        """The field to split into channels. None if other fields have the channels' names."""
        if any(field.name in (*_RGB, "alpha") for field in self.fields):
            return None
        for field in self.fields:
            if field.name.lower() in ("rgb", "rgba") and field.size == field.type.itemsize == 4:
                return field
        return None

    def moved(self, transform: Sim3) -> Header:
        position = transform.apply(self.viewpoint[:3])
        orientation = turned_quaternions(np.array(self.viewpoint[3:]), transform)
        return replace(self, viewpoint=(*position.tolist(), *orientation.tolist()))


def read(data: Buffer, hints: Hints) -> Cloud:
    header, start = _parse_header(data)
    axes = header.coordinate_names()
    if header.points == 0:
        raise no_points()
    points, columns = _read_body(data, start, header, axes)

    has_normals = columns.keys() >= _NORMALS.keys() and columns.keys().isdisjoint(_NORMALS.values())
    renamed = _NORMALS if has_normals else {}
    packed = header.packed_colour()
    fields: dict[str, Array] = {}
    for field in header.fields:
        if field is packed:
            fields |= _unpack_colour(columns[field.name])
            alpha = fields["alpha"]
            if field.name.lower() == "rgb" and (alpha == alpha[0]).all():
                header = replace(header, constant_alpha=int(alpha[0]))
                del fields["alpha"]
        elif field.name not in (*axes, _PADDING):
            values = columns[field.name]
            name = renamed.get(field.name, field.name)
            fields[name] = values[:, 0] if field.length == 1 else values

    native_parts = []
    if header.viewpoint != _IDENTITY_VIEWPOINT:
        native_parts.append("viewpoint")
    if header.comments:
        native_parts.append("comments")
    fills_grid = header.width * header.height == header.points
    notes = []
    if header.width and not fills_grid:
        notes.append(
            f"WIDTH {header.width} by HEIGHT {header.height} is not POINTS {header.points}; "
            "read as a plain list"
        )
    axis_types = [field.type for field in header.fields if field.name in axes]
    return Cloud(
        points,
        fields,
        "pcd",
        grid=(header.height, header.width) if fills_grid and header.height > 1 else (),
        single=all(np.can_cast(dtype, np.float32) for dtype in axis_types),
        native=header,
        native_parts=tuple(native_parts),
        notes=tuple(notes),
    )


def _read_body(
    data: Buffer, start: int, header: Header, axes: list[str]
) -> tuple[Array, dict[str, Array]]:
    """The points, and every field as (N, COUNT)."""
    if header.encoding == "binary_compressed":
        columns = _read_compressed(data, start, header)
        return np.hstack([columns[name] for name in axes]), columns
    if header.encoding == "binary":
        records = _view_binary_rows(data, start, header)
    else:
        records = _read_text_rows(data, start, _widened_for_text(header, axes))
    members = {field.name: f"f{index}" for index, field in enumerate(header.fields)}
    # This is a view, if x, y and z are evenly spaced.
    points = structured_to_unstructured(records[[members[name] for name in axes]])
    return points, {name: records[member] for name, member in members.items()}


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    """Returns the names of what PCD cannot hold."""
    if isinstance(cloud.native, Header):
        header = cloud.native
        axes = header.coordinate_names()
        lost_parts: tuple[str, ...] = ()
    else:
        header = Header()
        axes = ["x", "y", "z"]
        lost_parts = cloud.native_parts
    if encoding:
        header = replace(header, encoding=_ENCODINGS[encoding])

    field_columns, lost_fields = _field_columns(cloud, header, axes)
    by_name = {name: cloud.points[:, axis, None] for axis, name in enumerate(axes)} | field_columns
    old_order = [field.name for field in header.fields if field.name in by_name]
    axis_type = cloud.storage_type()
    fields = []
    for name in dict.fromkeys([*old_order, *by_name]):
        dtype = axis_type if name in axes else by_name[name].dtype
        fields.append(Field(name, dtype.newbyteorder("<"), by_name[name].shape[1]))
    columns = [by_name[field.name] for field in fields]

    fills_grid = bool(cloud.grid) and math.prod(cloud.grid) == len(cloud)
    width = cloud.grid[-1] if fills_grid else len(cloud)
    height = len(cloud) // width if width else 1
    header = replace(header, fields=tuple(fields), points=len(cloud), width=width, height=height)
    if header.encoding == "binary_compressed":
        body = _compressed_body(header, columns)  # first, as it may refuse
        for part in (_format_header(header), *body):
            file.write(part)
    else:
        file.write(_format_header(header))
        write_rows = _write_text_rows if header.encoding == "ascii" else _write_binary_rows
        write_rows(file, header, columns)
    return [*lost_parts, *lost_fields]


def _field_columns(
    cloud: Cloud, header: Header, axes: list[str]
) -> tuple[dict[str, Array], list[str]]:
    """The cloud's fields as (N, COUNT) under the names that PCL knows, and what PCD cannot hold."""
    declared = {field.name for field in header.fields}  # empty for a cloud of another format
    fields = dict(cloud.fields)
    lost = []
    if not declared or header.packed_colour():
        lost += _replace_channels_by_packed_colour(fields, header)
    if not declared or "normal_x" in declared:
        normals = _pop_columns(fields, list(_NORMALS.values()), ["normals"], list(_NORMALS))
        if normals:
            fields |= dict(zip(_NORMALS, normals, strict=True))

    columns: dict[str, Array] = {}
    values_left = _MAX_VALUES_PER_POINT - len(axes)
    for name, values in fields.items():
        word = name if name in declared else _header_word(name)
        length = math.prod(values.shape[1:])
        has_pcd_type = values.dtype.kind in "fiub" and values.dtype.itemsize <= 8
        fits = 0 < length <= values_left and len(axes) + len(columns) < MOST_FIELDS
        if not has_pcd_type or not fits or word in columns or word in axes:
            lost.append(name)
            continue
        dtype = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype)
        columns[word] = values.reshape(len(values), length).astype(dtype, copy=False)
        values_left -= length
    return columns, lost


def _header_word(name: str) -> str:
    """A name that a header can hold, and that is neither padding nor a comment."""
    word = re.sub(r"[^\x21-\x7e]", "_", name) or _PADDING
    return f"_{word}" if word == _PADDING or word.startswith("#") else word


def _pop_columns(
    fields: dict[str, Array],
    names: Sequence[str],
    table_names: Sequence[str] = (),
    new_names: Sequence[str] = (),
) -> list[Array]:
    """Remove and return the columns with these `names`, or else those of one (N, 3) table.

    Removes nothing if another field has one of the `new_names` that the columns are to get.
    """
    spelling = {name.lower(): name for name, values in fields.items() if values.dtype.kind in "fiu"}

    def present(wanted: Sequence[str], row_shape: tuple[int, ...]) -> list[str]:
        spelled = [spelling[name] for name in wanted if name in spelling]
        return [name for name in spelled if fields[name].shape[1:] == row_shape]

    found = present(names, ())
    if len(found) < len(names):
        found = present(table_names, (3,))[:1]
    if any(name in fields and name not in found for name in new_names):
        return []
    return [column for name in found for column in np.atleast_2d(fields.pop(name).T)]


def _truncated(header: Header, rows_found: int) -> InputError:
    return InputError(
        f"the file is truncated: the header declares {header.points:,} points "
        f"and there is data for {rows_found:,}; copy it again, or mend POINTS"
    )


def _too_much_data(extra: str) -> InputError:
    return InputError(
        f"there is more data than the header declares ({extra}); check its POINTS, SIZE and COUNT"
    )


# PCL's packed colour: four bytes, 0xAARRGGBB, declared as one float or one integer.


def _unpack_colour(column: Array) -> dict[str, Array]:
    """The channels of an (N, 1) column, which is float64 where a float was read from text."""
    if column.dtype.itemsize == 8:
        # An opaque colour can be NaN as a float, so some writers declare a float but print the
        # integer.
        are_integers = ((column >= _OPAQUE) & (column < 1 << 32)).all()
        with np.errstate(all="ignore"):
            column = column.astype("<u4" if are_integers else "<f4")
    blue, green, red, alpha = column.view(np.uint8).T
    return {"red": red, "green": green, "blue": blue, "alpha": alpha}


def _replace_channels_by_packed_colour(fields: dict[str, Array], header: Header) -> list[str]:
    """Returns what packing loses."""
    rgb = _pop_columns(fields, _RGB, COLOUR_TABLES, ["rgb", "rgba"])
    if not rgb:
        return []
    alpha = _pop_columns(fields, ["alpha"])

    bgra = np.full((len(rgb[0]), 4), header.constant_alpha, np.uint8)
    exact = True
    for channels, places in ((rgb, (2, 1, 0)), (alpha, (3,))):
        highest = max((float(np.fmax.reduce(values, initial=0)) for values in channels), default=0)
        for values, place in zip(channels, places, strict=False):
            bgra[:, place], channel_exact = _to_eight_bits(values, highest)
            exact &= channel_exact

    old = header.packed_colour()
    if old:
        name = old.name
        as_float = old.type.kind == "f"
    else:
        name = "rgba" if alpha else "rgb"
        as_float = not alpha
    # Like PCL, write an integer in text, where an opaque colour could print as nan.
    fields[name] = bgra.view("<f4" if as_float and header.encoding != "ascii" else "<u4")
    return [] if exact else ["colour finer than 8 bits"]


def _to_eight_bits(values: Array, highest: float) -> tuple[Array, bool]:
    """A channel from 0 to 255, and whether that loses nothing. `highest` tells its range."""
    if values.dtype == np.uint8:
        return values, True
    wide = np.clip(np.nan_to_num(values.astype(np.float64)), -1, 65536)
    if highest > 255:  # 16 bits, which are often 8 bits multiplied by 256 or 257
        narrow = np.clip(wide // 256, 0, 255)
        return narrow, bool(((wide == narrow * 256) | (wide == narrow * 257)).all())
    if values.dtype.kind == "f" and highest <= 1:
        wide *= 255
    narrow = np.clip(wide.round(), 0, 255)
    return narrow, bool((np.abs(wide - narrow) < 1e-3).all() and np.isfinite(values).all())


# The header.


def _parse_header(data: Buffer) -> tuple[Header, int]:
    """The header, and where the body starts."""
    head = data[:LONGEST_HEADER]
    is_whole_file = len(head) == len(data)
    newline = b"\r" if re.match(rb"[^\r\n]*\r+[^\r\n]", head) else b"\n"
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    line_count = 0
    entries: dict[str, list[str]] = {}
    comments = []
    while "DATA" not in entries:
        end = head.find(newline, start)
        if end < 0:
            if not is_whole_file or head[start:].upper().split()[:1] != [b"DATA"]:
                cause = "the file is truncated" if is_whole_file else "none in the first MiB"
                raise InputError(f"the header has no DATA line ({cause}); copy the file again")
            end = len(head)
        line = head[start:end].strip()
        start = end + 1
        line_count += 1
        if line.startswith(b"#"):
            if not _ANY_TITLE.fullmatch(line):
                comments.append(line)
        elif line:
            before_comment = re.split(rb"\s#", line)[0]
            keyword, *words = (word.decode("utf-8", "replace") for word in before_comment.split())
            keyword = keyword.upper().replace("COLUMNS", "FIELDS")  # the name in old versions
            if keyword not in _KEYWORDS or keyword in entries:
                raise InputError(
                    f"line {line_count} of the header makes no sense before DATA: "
                    f"{line[:60]!r}; mend it"
                )
            entries[keyword] = words

    encoding = " ".join(entries["DATA"]).lower()
    if encoding not in _ENCODINGS.values():
        raise InputError(
            f"the header's DATA is {encoding[:40]!r}, so the file is damaged or truncated; "
            "expected ascii, binary or binary_compressed"
        )
    if "POINTS" not in entries and "WIDTH" not in entries:
        raise InputError("the header has neither POINTS nor WIDTH; add the number of points")
    (height,) = _parse_integers(entries, "HEIGHT", default=[1])
    (width,) = _parse_integers(entries, "WIDTH", default=[0])
    (points,) = _parse_integers(entries, "POINTS", default=[width * height])
    header = Header(
        fields=_parse_fields(entries),
        points=points,
        width=width,
        height=height,
        encoding=encoding,
        viewpoint=_parse_viewpoint(entries),
        comments=tuple(comments),
        line_count=line_count,
    )
    return header, min(start, len(data))


def _parse_integers(entries: dict[str, list[str]], keyword: str, default: list[int]) -> list[int]:
    """The entry must have as many numbers as `default`."""
    words = entries.get(keyword)
    if words is None:
        return default
    if len(words) == len(default) and all(re.fullmatch(r"[0-9]{1,19}", word) for word in words):
        return [int(word) for word in words]
    wanted = "one whole number"
    if len(default) > 1:
        wanted = f"{len(default)} whole numbers, one for each field"
    raise InputError(
        f"the header's {keyword} is {' '.join(words)[:60]!r}, and must be {wanted}; mend it"
    )


def _parse_fields(entries: dict[str, list[str]]) -> tuple[Field, ...]:
    names = entries.get("FIELDS")
    if not names:
        raise InputError("the header has no FIELDS, so there is no x, y, z; mend it")
    if len(names) > MOST_FIELDS:
        raise InputError(
            f"the header declares {len(names):,} fields, and the limit is {MOST_FIELDS:,}"
        )
    sizes = _parse_integers(entries, "SIZE", default=[4] * len(names))
    lengths = _parse_integers(entries, "COUNT", default=[1] * len(names))
    kinds = entries.get("TYPE", ["F"] * len(names))
    if len(kinds) != len(names):
        raise InputError(
            f"the header has {len(names)} FIELDS and {len(kinds)} letters in TYPE; mend it"
        )
    if sum(lengths) > _MAX_VALUES_PER_POINT:
        raise InputError(
            f"the header declares {sum(lengths):,} values to a point, "
            f"and the limit is {_MAX_VALUES_PER_POINT:,}"
        )

    fields = []
    seen = set()
    for name, kind, size, length in zip(names, kinds, sizes, lengths, strict=True):
        code = f"{kind.lower()}{size}"
        if code not in _TYPES:
            raise InputError(
                f"the field {name[:40]!r} has TYPE {kind[:8]!r} and SIZE {size}, "
                "which is no PCD type"
            )
        if name in seen and name != _PADDING:
            raise InputError(f"the header declares the field {name[:40]!r} twice; rename one")
        seen.add(name)
        if length:
            fields.append(Field(name, np.dtype(f"<{code}"), length))
    return tuple(fields)


def _parse_viewpoint(entries: dict[str, list[str]]) -> tuple[float, ...]:
    words = entries.get("VIEWPOINT")
    if words is None:
        return _IDENTITY_VIEWPOINT
    values = [value for value in map(number, words) if value is not None and not math.isinf(value)]
    if not len(values) == len(words) == 7:
        raise InputError(
            f"the header's VIEWPOINT is {' '.join(words)[:60]!r}; expected tx ty tz qw qx qy qz"
        )
    return tuple(values)


def _format_header(header: Header) -> bytes:
    entries: dict[str, list[Any]] = {
        "VERSION": ["0.7"],
        "FIELDS": [field.name for field in header.fields],
        "SIZE": [field.type.itemsize for field in header.fields],
        "TYPE": [field.type.kind.upper() for field in header.fields],
        "COUNT": [field.length for field in header.fields],
        "WIDTH": [header.width],
        "HEIGHT": [header.height],
        # Adding zero turns -0.0 into 0.0.
        "VIEWPOINT": [repr(value + 0.0).removesuffix(".0") for value in header.viewpoint],
        "POINTS": [header.points],
        "DATA": [header.encoding],
    }
    lines = [" ".join([keyword, *map(str, words)]).encode() for keyword, words in entries.items()]
    return b"\n".join([_TITLE, *header.comments, *lines, b""])


# Binary bodies hold row after row. Compressed ones hold field after field, packed with LZF.


def _view_binary_rows(data: Buffer, start: int, header: Header) -> Array:
    rows_found = (len(data) - start) // header.row_size
    if rows_found < header.points:
        raise _truncated(header, rows_found)
    _check_nothing_follows(data, start + header.points * header.row_size)
    return np.frombuffer(data, header.record_type(), header.points, start)


def _read_compressed(data: Buffer, start: int, header: Header) -> dict[str, Array]:
    packed_start = start + _COMPRESSED_SIZES.size
    packed_size = size = 0
    if packed_start <= len(data):
        packed_size, size = _COMPRESSED_SIZES.unpack_from(data, start)
    end = packed_start + packed_size
    if end > len(data):
        raise InputError(
            f"the file is truncated: {end - len(data):,} bytes are missing; copy it again"
        )
    _check_nothing_follows(data, end)

    # PCL leaves padding out, and other writers keep it.
    has_padding = size == header.points * header.row_size
    fields = [field for field in header.fields if has_padding or field.name != _PADDING]
    field_sizes = [header.points * field.size for field in fields]
    if size != sum(field_sizes):
        raise InputError(
            f"the compressed data holds {size:,} bytes and the header's {header.points:,} points "
            f"need {sum(field_sizes):,}; the file is damaged or truncated, or its header is wrong"
        )
    check_unpacked(size)
    raw = _decompress(np.frombuffer(data, np.uint8, packed_size, packed_start), size)
    parts = np.split(raw, np.cumsum(field_sizes[:-1]))
    return {
        field.name: part.view(field.type).reshape(-1, field.length)
        for field, part in zip(fields, parts, strict=True)
    }


def _decompress(packed: Array, size: int) -> Array:
    raw = None
    if size <= _LZF_MAX_RATIO * len(packed):  # checked first, as the library allocates `size` bytes
        with contextlib.suppress(ValueError):
            raw = lzf.decompress(packed, size)  # None if the data unpacks to more
    if raw is None or len(raw) != size:
        raise InputError(
            f"the compressed data is damaged: it does not unpack to its {size:,} bytes; "
            "copy the file again"
        )
    return np.frombuffer(raw, np.uint8)


def _check_nothing_follows(data: Buffer, end: int) -> None:
    """Allows the zeros that PCL leaves after the data, and an editor's newline."""
    for start in range(end, len(data), _CHUNK_BYTES):
        if data[start : start + _CHUNK_BYTES].strip(b"\0\r\n"):
            raise _too_much_data(f"{len(data) - end:,} more bytes")


def _write_binary_rows(file: BinaryIO, header: Header, columns: list[Array]) -> None:
    dtype = header.record_type()
    for rows in blocks(header.points, max(_CHUNK_BYTES // header.row_size, 1)):
        records = np.empty(rows.stop - rows.start, dtype)
        for index, column in enumerate(columns):
            records[f"f{index}"] = column[rows]
        file.write(records.view(np.uint8).data)


def _compressed_body(header: Header, columns: list[Array]) -> list[bytes]:
    """The two sizes, then LZF streams, which end to end are one stream."""
    size = header.points * header.row_size
    if size + size // 31 >= 1 << 32:
        raise InputError(
            f"a compressed PCD holds about 4 GB, and this is {size / 1e9:.1f} GB; "
            "use --encoding binary"
        )
    streams = []
    for field, column in zip(header.fields, columns, strict=True):
        for rows in blocks(header.points, max(_CHUNK_BYTES // field.size, 1)):
            raw = column[rows].astype(field.type, copy=False).tobytes()
            # Data that does not compress grows by one byte in 32.
            streams.append(lzf.compress(raw, len(raw) + len(raw) // 32 + 16))
    return [_COMPRESSED_SIZES.pack(sum(map(len, streams)), size), *streams]


# Text bodies, with one point to a line.


def _widened_for_text(header: Header, axes: list[str]) -> Header:
    """Coordinates, padding and a float colour as float64: text may exceed the declared type."""
    packed = header.packed_colour()
    fields = []
    for field in header.fields:
        is_float_colour = field is packed and field.type.kind == "f"
        if field.name in (*axes, _PADDING) or is_float_colour:
            field = field._replace(type=np.dtype("<f8"))
        fields.append(field)
    return replace(header, fields=tuple(fields))


def _read_text_rows(data: Buffer, start: int, header: Header) -> Array:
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
                    raise _truncated(header, rows_found + len(rows)) from None
                raise
            with np.errstate(over="ignore"):
                records = np.array(rows, dtype)
        parts.append(records)
        rows_found += len(records)
    if rows_found < header.points:
        raise _truncated(header, rows_found)
    if rows_found > header.points:
        raise _too_much_data(f"{rows_found:,} rows for {header.points:,} points")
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


def _write_text_rows(file: BinaryIO, header: Header, columns: list[Array]) -> None:
    """Each value is the shortest text that reads back the same in its field's type."""
    for rows in blocks(header.points, max((1 << 20) // header.row_size, 1)):
        words: list[list[str]] = []
        for field, column in zip(header.fields, columns, strict=True):
            words += column[rows].T.astype(field.type).astype(str).tolist()
        file.write("".join([" ".join(row) + "\n" for row in zip(*words, strict=True)]).encode())
