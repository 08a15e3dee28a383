"""A mesh's polygons and strips as triangles, and its faces for writing."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.cloud import Cloud

_MOST_CLIPPED_CORNERS = 2000  # ear clipping takes quadratic time or more
# The names in `Cloud.native_parts` that stand for the faces: that of meshes, and those of PLY.
_FACE_PARTS = ("faces", "element face", "element faces", "element tristrips")
FURTHER_VALUES = "further values of faces"  # such as their colours


class Polygons(NamedTuple):
    sizes: Array
    corners: Array  # rows of the points, for all faces end to end


def polygons(cloud: Cloud) -> Polygons:
    """The faces to write: as the file had them, if `cloud.native` has `polygons`."""
    triangles = np.empty((0, 3), np.intp) if cloud.faces is None else cloud.faces
    stored = getattr(cloud.native, "polygons", None) if len(triangles) else None
    return stored or Polygons(np.full(len(triangles), 3), triangles.reshape(-1))


def other_parts(cloud: Cloud) -> list[str]:
    """What is lost by a format that writes the faces, and nothing else of `cloud.native`."""
    written = () if cloud.faces is None else _FACE_PARTS
    return [part for part in cloud.native_parts if part.lower() not in written]


def parts_without_faces(cloud: Cloud) -> tuple[str, ...]:
    gone = (*_FACE_PARTS, FURTHER_VALUES)
    return tuple(part for part in cloud.native_parts if part.lower() not in gone)


def with_polygons(cloud: Cloud, sizes: Array, corners: Array) -> Cloud:
    """The cloud with faces of these sizes, whose vertex rows are listed end to end."""
    if len(corners) == 0:
        return cloud
    if not 0 <= corners.min() <= corners.max() < len(cloud):
        return without_faces(cloud)
    if (sizes == 3).all():
        return replace(cloud, faces=corners.reshape(-1, 3).astype(np.intp))
    sizes, corners = sizes.astype(np.intp), corners.astype(np.intp)
    starts = np.cumsum(sizes) - sizes
    triangles = [
        _triangulated(cloud.points, corners[starts[sizes == size, None] + np.arange(size)])
        for size in sorted(set(sizes[sizes >= 3].tolist()))
    ]
    return replace(cloud, faces=np.concatenate(triangles)) if triangles else cloud


def with_triangles(cloud: Cloud, triangles: Array) -> Cloud:
    return with_polygons(cloud, np.full(len(triangles), 3), triangles.reshape(-1))


def without_faces(cloud: Cloud) -> Cloud:
    """For a mesh whose faces are damaged. Its vertices are still a cloud."""
    note = "the faces are damaged, so only the vertices can be aligned; export the mesh again"
    return replace(cloud, notes=(*cloud.notes, note))


def strip(corners: Array) -> Array:
    """Triangles that all wind as the first does. A corner of -1 starts a new strip."""
    triangles = np.column_stack([corners[:-2], corners[1:-1], corners[2:]])
    places = np.arange(len(triangles))
    last_break = np.maximum.accumulate(np.where(triangles[:, 0] == -1, places, -1))
    is_second = (places - last_break) % 2 == 0
    triangles[is_second] = triangles[is_second][:, [1, 0, 2]]
    return triangles[(triangles != -1).all(axis=1)]


def fan(corners: Array) -> Array:
    """(..., n) corners as (..., n - 2, 3) triangles that share the first."""
    first = np.broadcast_to(corners[..., :1], corners[..., 2:].shape)
    return np.stack([first, corners[..., 1:-1], corners[..., 2:]], axis=-1)


@np.errstate(all="ignore")
def _triangulated(points: Array, corners: Array) -> Array:
    """Polygons of one size. A fan would cover the notches of a concave one."""
    size = corners.shape[1]
    fans = fan(corners)
    if size == 3 or size > _MOST_CLIPPED_CORNERS:
        return fans.reshape(-1, 3)
    spokes = points[corners].astype(np.float64) - points[corners[:, :1]]
    blades = np.cross(spokes[:, 1:-1], spokes[:, 2:])
    normals = blades.sum(axis=1)
    folded = (np.einsum("pbi,pi->pb", blades, normals) < 0).any(axis=1)
    if size == 4:  # the other diagonal lies inside
        fans[folded] = fan(np.roll(corners[folded], 1, axis=1))
    else:
        for row in np.flatnonzero(folded):
            fans[row] = corners[row][_clip_ears(spokes[row], normals[row])]
    return fans.reshape(-1, 3)


def _clip_ears(corners: Array, normal: Array) -> Array:
    """The triangles of a simple polygon. Of one that crosses itself, the rest becomes a fan."""
    axis = int(np.abs(normal).argmax())
    # In the complex plane, and anticlockwise.
    flat = corners[:, (axis + 1) % 3] + 1j * np.sign(normal[axis]) * corners[:, (axis + 2) % 3]
    ring = list(range(len(flat)))
    ears: list[list[int]] = []
    tried = 0
    while len(ring) > 3 and tried < len(ring):
        if _is_ear(flat[ring[:3]], flat[ring[3:]]):
            ears.append(ring[:3])
            del ring[1]
            tried = 0
        else:
            ring.append(ring.pop(0))
            tried += 1
    return np.array(ears + fan(np.array(ring)).tolist())


def _is_ear(triangle: Array, others: Array) -> bool:
    """Whether the triangle turns left and holds none of the other corners."""
    edges = triangle[[1, 2, 0]] - triangle
    if (edges[0].conjugate() * edges[1]).imag < 0:
        return False
    offsets = others[:, None] - triangle
    inside = ((edges.conjugate() * offsets).imag >= 0).all(axis=1)
    # The cut that joins a hole to the rim visits its corners twice.
    return not (inside & (offsets != 0).all(axis=1)).any()
