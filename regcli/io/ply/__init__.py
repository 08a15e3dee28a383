"""PLY as a `Cloud`. Every element, property and comment is kept for writing."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.arrays import column_names, coordinate_names, no_points
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.ply import binary, text
from regcli.io.ply.header import (
    ENCODINGS,
    TYPE_NAMES,
    Element,
    Header,
    Property,
    format_header,
    parse_header,
)


def read(data: Buffer, hints: Hints) -> Cloud:
    header, start = parse_header(data)
    vertex = _vertex(header)
    names = coordinate_names([p.name for p in vertex.properties if p.length_type is None])
    if vertex.count == 0:
        raise no_points()
    if header.encoding == "ascii":
        text.read_body(data, start, header, exact=[p for p in vertex.properties if p.name in names])
    else:
        binary.read_body(data, start, header)
    if vertex.records is not None:
        points = structured_to_unstructured(
            vertex.records[names]
        )  # a view, where the three are evenly spaced
    else:
        points = np.column_stack([vertex.scalars[name] for name in names])
    parts = [f"element {e.name}" for e in header.elements if e is not vertex and e.count]
    return Cloud(
        points,
        {name: values for name, values in vertex.scalars.items() if name not in names},
        "ply",
        single=all(np.can_cast(p.type, np.float32) for p in vertex.properties if p.name in names),
        native=header,
        native_parts=(*vertex.lists, *parts, *["comments"] * bool(header.notes)),
    )


def _vertex(header: Header) -> Element:
    for element in header.elements:
        if element.name.lower() in ("vertex", "vertices"):
            return element
    raise InputError("there are no points: the header declares no vertex element")


def write(file: BinaryIO, cloud: Cloud, encoding: str | None) -> list[str]:
    own = isinstance(cloud.native, Header)
    header = (
        cloud.native if own else Header("binary_little_endian", [], [Element("vertex", len(cloud))])
    )
    old = _vertex(header)
    names = (
        coordinate_names([p.name for p in old.properties if p.length_type is None])
        if own
        else ["x", "y", "z"]
    )
    scalars, lost = (
        dict(zip(names, cloud.points.T, strict=True)),
        [] if own else list(cloud.native_parts),
    )
    for name, values in cloud.fields.items():
        columns = {name: values} if name in old.scalars else _columns(name, values)
        if not columns or columns.keys() & (scalars.keys() | old.lists.keys()):
            lost.append(name)
        else:
            scalars |= columns
    coordinate = cloud.storage_type()
    described = {
        name: Property(name, coordinate if name in names else v.dtype.newbyteorder("="))
        for name, v in scalars.items()
    }
    described |= {p.name: p for p in old.properties if p.length_type}
    properties = [described.pop(p.name) for p in old.properties if p.name in described] + list(
        described.values()
    )
    vertex = Element(old.name, len(cloud), properties, scalars, old.lists)
    elements = [vertex if element is old else element for element in header.elements]
    header = replace(
        header, encoding=ENCODINGS[encoding] if encoding else header.encoding, elements=elements
    )
    file.write(format_header(header))
    (text if header.encoding == "ascii" else binary).write_body(file, header)
    return lost


def _columns(name: str, values: Array) -> dict[str, Array]:
    """A field of another format as PLY properties, under the names that viewers know; none if PLY cannot hold it."""
    if values.dtype.kind not in "fiub":
        return {}
    table = values.reshape(len(values), -1)
    if table.dtype.newbyteorder("=") not in TYPE_NAMES:
        kinds = {"b": ["u1"], "f": ["f4", "f8"]}.get(table.dtype.kind, ["i4", "f8"])
        with np.errstate(all="ignore"):
            exact = [
                k
                for k in kinds
                if np.array_equal(table.astype(k).astype(table.dtype), table, equal_nan=True)
            ]
        if not exact:
            return {}
        table = table.astype(exact[0])
    word = re.sub(r"[^\x21-\x7e]", "_", name) or "_"
    return dict(zip(column_names(word, table.shape[1]), table.T, strict=True))
