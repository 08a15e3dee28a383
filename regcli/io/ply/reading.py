"""From a PLY's elements to a cloud."""

from __future__ import annotations

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.cloud import Cloud
from regcli.io import faces
from regcli.io.arrays import no_points
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.ply.binary import read_binary_body
from regcli.io.ply.header import Element, parse_header
from regcli.io.ply.text import read_text_body


def read(data: Buffer, hints: Hints) -> Cloud:
    header, start = parse_header(data)
    vertex = header.vertex()
    axes = vertex.coordinate_names()
    if vertex.count == 0:
        raise no_points()
    if header.encoding == "ascii":
        read_text_body(data, start, header, axes)
    else:
        read_binary_body(data, start, header)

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
