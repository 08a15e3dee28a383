"""From a cloud to a PLY's elements."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from regcli.core.arrays import Array, blocks
from regcli.core.cloud import Cloud
from regcli.io import faces
from regcli.io.arrays import column_names
from regcli.io.ply.binary import binary_rows
from regcli.io.ply.header import (
    ENCODINGS,
    TYPE_NAMES,
    Element,
    Header,
    Lists,
    Property,
    format_header,
)
from regcli.io.ply.text import text_rows


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    """Returns the names of what PLY cannot hold."""
    if isinstance(cloud.native, Header):
        header = cloud.native
        axes = header.vertex().coordinate_names()
        lost_parts = []
    else:
        header = Header(ENCODINGS["binary"], elements=[Element("vertex", len(cloud))])
        axes = ["x", "y", "z"]
        lost_parts = faces.other_parts(cloud)
        if cloud.faces is not None:
            header.elements.append(face_element(faces.polygons(cloud)))

    old_vertex = header.vertex()
    vertex, lost_fields = _vertex_element(cloud, old_vertex, axes)
    header = replace(
        header,
        encoding=ENCODINGS[encoding] if encoding else header.encoding,
        elements=[vertex if element is old_vertex else element for element in header.elements],
    )
    file.write(format_header(header))
    for element in header.elements:
        for block in _row_blocks(element):
            if header.encoding == "ascii":
                file.write(text_rows(block))
            else:
                file.write(binary_rows(block, header.byte_order))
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


def face_element(polygons: faces.Polygons) -> Element:
    length_type = np.dtype("u1" if polygons.sizes.max(initial=0) < 256 else "i4")
    corners = Property("vertex_indices", np.dtype("i4"), length_type)
    return Element("face", len(polygons.sizes), [corners], lists={corners.name: Lists(*polygons)})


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
    if values.dtype.newbyteorder("=") in TYPE_NAMES:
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
