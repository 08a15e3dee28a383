"""From a PLY's elements to a cloud."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io import faces
from regcli.io.arrays import no_points
from regcli.io.files import Buffer
from regcli.io.hints import Hints
from regcli.io.ply.binary import read_binary_body
from regcli.io.ply.header import Header, parse_header
from regcli.io.ply.subsets import Content
from regcli.io.ply.text import read_text_body


def read(data: Buffer, hints: Hints) -> Cloud:
    header, start = parse_header(data)
    vertex = header.vertex()
    if any(prop.name == "packed_position" for prop in vertex.properties):
        raise InputError(
            "this is a compressed PLY of Gaussian splats; unpack it with "
            "`npx @playcanvas/splat-transform IN.ply OUT.ply`, or export an uncompressed PLY"
        )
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
        native=Content(**vars(header)),
        native_parts=tuple(native_parts),
    )
    return _with_faces(cloud, header)


def _with_faces(cloud: Cloud, header: Header) -> Cloud:
    surface = header.surface
    if not surface or not surface.corners:
        return cloud
    if len(surface.properties) > 1:
        cloud = replace(cloud, native_parts=(*cloud.native_parts, faces.FURTHER_VALUES))
    if header.polygons:
        return faces.with_polygons(cloud, *header.polygons)
    ends = np.cumsum(surface.corners.lengths, dtype=np.intp)  # a strip also ends with its row
    corners = np.insert(surface.corners.items.astype(np.intp), ends, -1)
    return faces.with_triangles(cloud, faces.strip(corners))
