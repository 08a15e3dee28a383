"""Distances to a mesh's triangles, and the side of them on which a point lies."""

from __future__ import annotations

import numpy as np

from regcli.backends.threads import thread_count
from regcli.core.arrays import Array, blocks, bounds, lengths
from regcli.core.errors import MachineError
from regcli.registration.meshes import Mesh

# A point further off than this many of the mesh's sizes is drawn in to here for the search. That
# costs under 1e-6 of its distance, and float32 still tells the near side from the far one.
_FARTHEST = 1e3
# The parts of a triangle: 0 to 2 are its corners, and edge 3 + i runs from corner i to the next.
_FIRST_EDGE, _INSIDE = 3, 6


class Triangles:
    """Open3D finds the nearest triangle, in float32 about the mesh's centre.

    The distance to that triangle is then measured in float64.
    """

    def __init__(self, mesh: Mesh) -> None:
        try:
            import open3d
        except (ImportError, OSError) as error:
            raise MachineError(
                f"a mesh is measured with Open3D, which cannot be loaded ({error}); "
                "on Debian or Ubuntu, install libgl1, libegl1 and libusb-1.0-0"
            ) from None

        self.mesh = mesh
        used, faces = np.unique(mesh.faces.ravel(), return_inverse=True)
        self._vertices, self._faces = mesh.vertices[used].astype(np.float64), faces.reshape(-1, 3)
        low, high, _ = bounds(self._vertices)
        self._centre, self._size = (low + high) / 2, float((high - low).max())
        self._scene = open3d.t.geometry.RaycastingScene(thread_count())
        self._scene.add_triangles(self._local(self._vertices), self._faces.astype(np.uint32))

    def nearest(self, points: Array) -> tuple[Array, Array]:
        """Each point's distance, and its nearest triangle."""
        distances, faces = np.empty(len(points)), np.empty(len(points), np.int64)
        for rows in blocks(len(points)):
            found = self._scene.compute_closest_points(self._local(points[rows]), thread_count())
            faces[rows] = found["primitive_ids"].numpy()
            offsets, _ = _offsets(points[rows], self._vertices[self._faces[faces[rows]]])
            distances[rows] = lengths(offsets)
        return distances, faces

    def heights(self, points: Array, faces: Array) -> Array:
        """Positive on the side from which the corners of the nearest face run anticlockwise."""
        normals, numbers = _pseudonormals(self._vertices, self._faces)
        heights = np.empty(len(points))
        for rows in blocks(len(points)):
            offsets, parts = _offsets(points[rows], self._vertices[self._faces[faces[rows]]])
            heights[rows] = _dot(offsets, normals[numbers[faces[rows], parts]])
        return heights

    def _local(self, points: Array) -> Array:
        local = (points - self._centre) / self._size
        too_far = np.maximum(np.abs(local).max(axis=1, keepdims=True) / _FARTHEST, 1)
        return (local / too_far).astype(np.float32)


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("...i,...i->...", a, b)


def _offsets(points: Array, corners: Array) -> tuple[Array, Array]:
    """To each point from the nearest point of its triangle; and the part on which that lies."""
    edges = np.roll(corners, -1, axis=1) - corners
    from_corners = points[:, None] - corners
    along = np.clip(_dot(from_corners, edges) / _dot(edges, edges), 0, 1)
    from_edges = from_corners - along[..., None] * edges
    edge = _dot(from_edges, from_edges).argmin(axis=1)
    rows = np.arange(len(points))
    share = along[rows, edge]
    parts = np.select([share == 0, share == 1], [edge, (edge + 1) % 3], _FIRST_EDGE + edge)

    normals = np.cross(edges[:, 0], edges[:, 1])
    normals /= lengths(normals)[:, None]
    inside = _dot(np.cross(edges, from_corners), normals[:, None]).min(axis=1) > 0
    from_plane = normals * _dot(from_corners[:, 0], normals)[:, None]
    offsets = np.where(inside[:, None], from_plane, from_edges[rows, edge])
    return offsets, np.where(inside, _INSIDE, parts)


def _pseudonormals(vertices: Array, faces: Array) -> tuple[Array, Array]:
    """The normals of all corners, edges and faces; and their numbers for each face's parts.

    Beyond a sharp edge, one face's normal gives the wrong side. The sum over the faces that meet
    there, weighted at a corner by their angles, gives the right one (Baerentzen and Aanaes, 2005).
    """
    edges = np.roll(vertices[faces], -1, axis=1) - vertices[faces]
    edges /= lengths(edges)[..., None]
    of_faces = np.cross(edges[:, 0], edges[:, 1])
    of_faces /= np.maximum(lengths(of_faces), np.finfo(float).tiny)[:, None]
    angles = np.arccos(np.clip(-_dot(edges, np.roll(edges, 1, axis=1)), -1, 1))

    # Equal vertices are one corner, since an STL repeats them for every face.
    corners = np.unique(vertices, axis=0, return_inverse=True)[1].ravel()[faces]
    ends = np.sort([corners, np.roll(corners, -1, axis=1)], axis=0)
    sides = np.unique((ends[0] * len(vertices) + ends[1]).ravel(), return_inverse=True)[1]
    sides = sides.reshape(-1, 3) + corners.max() + 1
    numbers = np.column_stack([corners, sides, sides.max() + 1 + np.arange(len(faces))])
    weights = np.column_stack([angles, np.ones((len(faces), 4))])
    sums = [np.bincount(numbers.ravel(), (weights * axis[:, None]).ravel()) for axis in of_faces.T]
    return np.column_stack(sums), numbers
