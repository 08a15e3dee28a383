"""A cloud or a mesh of either of Open3D's APIs, as a `Cloud`. Open3D is never imported here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from regcli.backends.tensors import to_host
from regcli.core.arrays import Array
from regcli.core.cloud import Cloud
from regcli.core.fields import Fields
from regcli.io.arrays import cloud_from_array, column_names
from regcli.io.faces import with_triangles
from regcli.io.files import about


def is_open3d(value: Any) -> bool:
    return type(value).__module__.startswith("open3d")


def from_open3d(geometry: Any, role: str, whole: bool) -> Cloud:
    """With `whole`, its colours, normals and other attributes become fields."""
    vertices, triangles = _mesh(geometry) or (geometry, None)
    array = to_host(vertices, role)
    with about(role):
        cloud = cloud_from_array(array)
    if whole:
        cloud = replace(cloud, fields=cloud.fields | _fields(geometry, len(cloud)))
    return cloud if triangles is None else with_triangles(cloud, to_host(triangles, role))


def _mesh(geometry: Any) -> tuple[Any, Any] | None:
    """The vertices and the triangles, if it is a mesh."""
    if hasattr(geometry, "triangles"):
        return geometry.vertices, geometry.triangles
    if hasattr(geometry, "triangle") and "positions" in geometry.vertex:
        indexed = "indices" in geometry.triangle
        return geometry.vertex.positions, geometry.triangle.indices if indexed else None
    return None


def _attributes(geometry: Any) -> dict[str, Array]:
    for name in ("point", "vertex"):  # the tensor API's maps
        if hasattr(geometry, name):
            items = getattr(geometry, name).items()
            return {
                key: values.cpu().numpy() for key, values in sorted(items) if key != "positions"
            }
    prefix = "vertex_" if hasattr(geometry, "triangles") else ""
    return {
        name: np.asarray(getattr(geometry, prefix + name, ())) for name in ("colors", "normals")
    }


def _fields(geometry: Any, rows: int) -> Fields:
    fields: Fields = {}
    for name, values in _attributes(geometry).items():
        if values.shape[:1] != (rows,):
            continue
        if name == "colors" and values.dtype.kind == "f":  # from 0 to 1, and bytes in files
            values = np.rint(np.nan_to_num(values).clip(0, 1) * 255).astype(np.uint8)
        table = values.reshape(rows, -1)
        fields |= dict(zip(column_names(name, table.shape[1]), table.T, strict=True))
    return fields
