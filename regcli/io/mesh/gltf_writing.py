"""Writing GLB, and glTF with its buffers embedded."""

from __future__ import annotations

import json
import struct
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from regcli.core.arrays import bounds, finite_rows
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.precision import float32_suffices
from regcli.core.sim3 import Sim3
from regcli.io import faces
from regcli.io.attributes import pop_colours, pop_normals
from regcli.io.mesh.gltf import GLB_MAGIC, Json, Source


def write(file: BinaryIO, cloud: Cloud, format: str) -> list[str]:
    """Returns the names of what was not written."""
    source = cloud.native
    if not isinstance(source, Source) or cloud.format != format or not _describes(source, cloud):
        return _write_one_mesh(file, cloud, format)
    text = json.dumps(_moved_document(source), separators=(",", ":")).encode()
    if format == "glb":
        _write_glb(file, text, source.binary_chunk)
    else:
        file.write(text)
    return [name for name in cloud.fields if name not in source.field_names]


def _describes(source: Source, cloud: Cloud) -> bool:
    """False if the points were changed other than by moving the cloud."""
    if len(source.points) != len(cloud):
        return False
    expected = source.transform.apply(source.points)
    size = np.abs(expected[finite_rows(expected)]).max(initial=0)
    return np.allclose(expected, cloud.points, rtol=0, atol=1e-9 * size, equal_nan=True)


def _moved_document(source: Source) -> Json:
    """The scene under one more node, which holds the transform."""
    document = source.document
    matrix = source.transform.matrix
    if np.array_equal(matrix, np.eye(4)):
        return document
    (scene,) = document["scenes"]
    root = {"matrix": matrix.T.ravel().tolist(), "children": scene["nodes"]}
    # Older versions of trimesh take a node named "world" for the root, whatever lies above it.
    nodes = [
        node | {"name": "original world"} if node.get("name") == "world" else node
        for node in document["nodes"]
    ]
    nodes.append(root)
    return document | {"nodes": nodes, "scenes": [scene | {"nodes": [len(nodes) - 1]}]}


def _write_glb(file: BinaryIO, text: bytes, binary: memoryview) -> None:
    text += b" " * (-len(text) % 4)
    chunks: list[Any] = [struct.pack("<I4s", len(text), b"JSON"), text]
    if len(binary):
        chunks += [struct.pack("<I4s", len(binary), b"BIN"), binary]
    file.write(struct.pack("<4s2I", GLB_MAGIC, 2, 12 + sum(map(len, chunks))))
    for chunk in chunks:
        file.write(chunk)


def _write_one_mesh(file: BinaryIO, cloud: Cloud, format: str) -> list[str]:
    import trimesh
    from trimesh.exchange.gltf import export_glb, export_gltf

    fields = dict(cloud.fields)
    colours, lost = pop_colours(fields)
    finite = finite_rows(cloud.points)
    if not finite.any():
        raise InputError("there are no finite points, and glTF holds no others")
    if not finite.all():
        lost.append("rows of NaN or Inf")

    # Vertices are float32, so far from the origin they are stored about their middle.
    middle = np.zeros(3)
    if not float32_suffices(replace(cloud, single=True)):
        low, high, _ = bounds(cloud.points)
        middle = (low + high) / 2
    vertices = cloud.points[finite] - middle
    rgb = np.column_stack(colours)[finite] if colours else None
    geometry: Any
    if cloud.faces is None:
        normals = []
        geometry = trimesh.PointCloud(vertices, rgb)
    else:
        normals = pop_normals(fields)
        new_rows = np.cumsum(finite) - 1
        geometry = trimesh.Trimesh(
            vertices,
            new_rows[cloud.faces[finite[cloud.faces].all(axis=1)]],
            vertex_normals=np.column_stack(normals)[finite] if normals else None,
            vertex_colors=rgb,
            process=False,
        )
    scene = trimesh.Scene()
    scene.add_geometry(geometry, transform=Sim3(translation=middle).matrix)
    if format == "glb":
        file.write(export_glb(scene, include_normals=bool(normals)))
    else:
        files = export_gltf(scene, include_normals=bool(normals), embed_buffers=True)
        file.write(files["model.gltf"])
    return [*faces.other_parts(cloud), *lost, *fields]
