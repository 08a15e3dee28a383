"""PCD, the Point Cloud Library's format, as a `Cloud`. Fields, comments, the grid and the viewpoint are kept."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.arrays import COLOUR_TABLES, coordinate_names, no_points
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.limits import MOST_FIELDS
from regcli.io.pcd import binary, colour, text
from regcli.io.pcd.header import (
    AT_ORIGIN,
    ENCODINGS,
    MOST_VALUES,
    PADDING,
    Field,
    Header,
    format_header,
    parse_header,
)

_NORMALS = {"normal_x": "nx", "normal_y": "ny", "normal_z": "nz"}
_DOUBLE = np.dtype("<f8")


def read(data: Buffer, hints: Hints) -> Cloud:
    header, start = parse_header(data)
    names = _coordinates(header)
    if header.points == 0:
        raise no_points()
    points, columns = _read_body(data, start, header, names)
    fields: dict[str, Array] = {}
    renamed = (
        _NORMALS
        if columns.keys() >= _NORMALS.keys() and columns.keys().isdisjoint(_NORMALS.values())
        else {}
    )
    packed = _packed_colour(header)
    for field in header.fields:
        if field is packed:
            channels = colour.unpack(columns[field.name])
            if field.name.lower() == "rgb" and (channels["alpha"] == channels["alpha"][0]).all():
                header = replace(header, colour_top=int(channels.pop("alpha")[0]))
            fields |= channels
        elif field.name not in (*names, PADDING):
            values = columns[field.name]
            fields[renamed.get(field.name, field.name)] = (
                values[:, 0] if field.length == 1 else values
            )
    whole_grid = header.width * header.height == header.points
    mismatch = f"WIDTH {header.width} by HEIGHT {header.height} is not POINTS {header.points}; read as a plain list"
    return Cloud(
        points,
        fields,
        "pcd",
        grid=(header.height, header.width) if whole_grid and header.height > 1 else (),
        single=all(
            np.can_cast(field.type, np.float32) for field in header.fields if field.name in names
        ),
        native=header,
        native_parts=("viewpoint",) * (header.viewpoint != AT_ORIGIN)
        + ("comments",) * bool(header.comments),
        notes=(mismatch,) if header.width and not whole_grid else (),
    )


def _coordinates(header: Header) -> list[str]:
    names = coordinate_names([field.name for field in header.fields])
    if any(field.length != 1 for field in header.fields if field.name in names):
        raise InputError("x, y and z must each have a COUNT of 1; mend the header")
    return names


def _packed_colour(header: Header) -> Field | None:
    """The field to take apart, unless its channels' names are in use."""
    if any(field.name in (*colour.CHANNELS, "alpha") for field in header.fields):
        return None
    return next(filter(colour.is_packed, header.fields), None)


def _read_body(
    data: Buffer, start: int, header: Header, names: list[str]
) -> tuple[Array, dict[str, Array]]:
    """The points, and every field as (N, COUNT)."""
    if header.encoding == "binary_compressed":
        columns = binary.read_compressed(data, start, header)
        return np.hstack([columns[name] for name in names]), columns
    if header.encoding == "binary":
        records = binary.read_rows(data, start, header)
    else:  # text often has more digits than its declared type
        packed = _packed_colour(header)
        wide = [
            f.name in (*names, PADDING) or (f is packed and f.type.kind == "f")
            for f in header.fields
        ]
        fields = tuple(
            f._replace(type=_DOUBLE) if widen else f
            for f, widen in zip(header.fields, wide, strict=True)
        )
        records = text.read_rows(data, start, replace(header, fields=fields))
    members = {field.name: f"f{index}" for index, field in enumerate(header.fields)}
    points = structured_to_unstructured(
        records[[members[name] for name in names]]
    )  # a view, if evenly spaced
    return points, {name: records[member] for name, member in members.items()}


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    own = isinstance(cloud.native, Header)
    header = cloud.native if own else Header()
    header = replace(header, encoding=ENCODINGS[encoding] if encoding else header.encoding)
    names = _coordinates(header) if own else ["x", "y", "z"]
    others, lost = _other_columns(cloud, header, names)
    columns = {name: cloud.points[:, axis, None] for axis, name in enumerate(names)} | others
    order = [
        name
        for name in dict.fromkeys([*(field.name for field in header.fields), *columns])
        if name in columns
    ]
    types = {name: values.dtype for name, values in others.items()} | dict.fromkeys(
        names, cloud.storage_type()
    )
    width = cloud.grid[-1] if cloud.grid and math.prod(cloud.grid) == len(cloud) else len(cloud)
    header = replace(
        header,
        fields=tuple(
            Field(name, types[name].newbyteorder("<"), columns[name].shape[1]) for name in order
        ),
        points=len(cloud),
        width=width,
        height=len(cloud) // width if width else 1,
    )
    ordered = [columns[name] for name in order]
    if header.encoding == "binary_compressed":
        for part in (format_header(header), *binary.compressed(header, ordered)):
            file.write(part)
    else:
        file.write(format_header(header))
        (text if header.encoding == "ascii" else binary).write_rows(file, header, ordered)
    return lost if own else [*cloud.native_parts, *lost]


def _other_columns(
    cloud: Cloud, header: Header, taken: list[str]
) -> tuple[dict[str, Array], list[str]]:
    """The cloud's fields as (N, COUNT) under the names that PCL knows, and those that PCD cannot hold."""
    declared = {field.name for field in header.fields}
    fields, lost = dict(cloud.fields), []
    columns: dict[str, Array] = {}
    if not declared or _packed_colour(header):
        lost += _pack_colour(fields, header)
    rename = not declared or "normal_x" in declared
    if rename and (normals := _take(fields, ("nx", "ny", "nz"), ("normals",), tuple(_NORMALS))):
        fields |= dict(zip(_NORMALS, normals, strict=True))
    room = MOST_VALUES - 3
    for name, values in fields.items():
        word = name if name in declared else _word(name)
        length = math.prod(values.shape[1:])
        holds = values.dtype.kind in "fiub" and values.dtype.itemsize <= 8 and 0 < length <= room
        if not holds or word in columns or word in taken or len(columns) + 3 >= MOST_FIELDS:
            lost.append(name)
            continue
        wider = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype)
        columns[word], room = (
            values.reshape(len(values), length).astype(wider, copy=False),
            room - length,
        )
    return columns, lost


def _word(name: str) -> str:
    """A name that a header can hold, and that is neither padding nor a comment."""
    word = re.sub(r"[^\x21-\x7e]", "_", name) or PADDING
    return f"_{word}" if word == PADDING or word.startswith("#") else word


def _pack_colour(fields: dict[str, Array], header: Header) -> list[str]:
    """Replace the channels in `fields` by one packed field. Returns what that loses."""
    old = _packed_colour(header)
    channels = _take(fields, colour.CHANNELS, COLOUR_TABLES, ("rgb", "rgba"))
    if not channels:
        return []
    channels += _take(fields, ("alpha",), (), ())
    name = old.name if old else "rgba" if len(channels) == 4 else "rgb"
    packed, exact = colour.pack(channels, header.colour_top)
    # As PCL does: an integer in text, where an opaque colour could print as nan.
    as_float = header.encoding != "ascii" and (old.type.kind == "f" if old else name == "rgb")
    fields[name] = packed.view("<f4") if as_float else packed
    return [] if exact else ["colour finer than 8 bits"]


def _take(
    fields: dict[str, Array],
    names: tuple[str, ...],
    tables: tuple[str, ...],
    results: tuple[str, ...],
) -> list[Array]:
    """Remove the columns with these names, or else one (N, 3) table; none if a name in `results` would clash."""
    spelled = {name.lower(): name for name, values in fields.items() if values.dtype.kind in "fiu"}
    found = [spelled[name] for name in names if name in spelled and fields[spelled[name]].ndim == 1]
    if len(found) < len(names):
        found = [
            spelled[name]
            for name in tables
            if name in spelled and fields[spelled[name]].shape[1:] == (3,)
        ][:1]
    if any(name in fields and name not in found for name in results):
        return []
    return [column for name in found for column in np.atleast_2d(fields.pop(name).T)]
