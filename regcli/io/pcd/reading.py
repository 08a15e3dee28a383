"""From a PCD's fields to a cloud."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.io.arrays import no_points
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.pcd.binary import read_compressed, view_binary_rows
from regcli.io.pcd.header import NORMALS, PADDING, Header, parse_header
from regcli.io.pcd.text import read_text_rows, widened_for_text

_OPAQUE = 0xFF000000


def read(data: Buffer, hints: Hints) -> Cloud:
    header, start = parse_header(data)
    axes = header.coordinate_names()
    if header.points == 0:
        raise no_points()
    points, columns = _read_body(data, start, header, axes)

    has_normals = columns.keys() >= NORMALS.keys() and columns.keys().isdisjoint(NORMALS.values())
    renamed = NORMALS if has_normals else {}
    packed = header.packed_colour()
    fields: dict[str, Array] = {}
    for field in header.fields:
        if field is packed:
            fields |= _unpack_colour(columns[field.name])
            alpha = fields["alpha"]
            if field.name.lower() == "rgb" and (alpha == alpha[0]).all():
                header = replace(header, constant_alpha=int(alpha[0]))
                del fields["alpha"]
        elif field.name not in (*axes, PADDING):
            values = columns[field.name]
            name = renamed.get(field.name, field.name)
            fields[name] = values[:, 0] if field.length == 1 else values

    native_parts = []
    if header.has_viewpoint:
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
        columns = read_compressed(data, start, header)
        return np.hstack([columns[name] for name in axes]), columns
    if header.encoding == "binary":
        records = view_binary_rows(data, start, header)
    else:
        records = read_text_rows(data, start, widened_for_text(header, axes))
    members = {field.name: f"f{index}" for index, field in enumerate(header.fields)}
    # This is a view, if x, y and z are evenly spaced.
    points = structured_to_unstructured(records[[members[name] for name in axes]])
    return points, {name: records[member] for name, member in members.items()}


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
