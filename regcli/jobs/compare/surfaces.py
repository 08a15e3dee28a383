"""One input of a comparison: the points to measure from, and the surface to measure to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from regcli.backends.device import Device
from regcli.backends.distances import HostDistances
from regcli.backends.nearest.base import Nearest, PointTree, points_of
from regcli.core.arrays import Array
from regcli.core.cloud import NORMAL_NAMES, Cloud
from regcli.core.errors import InputError
from regcli.core.fields import vectors
from regcli.jobs.compare.inputs import Input

if TYPE_CHECKING:
    from regcli.jobs.compare.triangles import Triangles

_MESH_SAMPLES = 200_000, 5_000_000  # the fewest and the most


@dataclass(frozen=True, eq=False)
class Surface:
    """In the reference's frame. A mesh is measured from an even sample of its triangles."""

    cloud: Cloud
    usable: Array  # a mask of its rows
    tree: PointTree  # of the usable points, or of that sample
    triangles: Triangles | None

    @classmethod
    def of(cls, given: Input, samples: int, device: Device) -> Surface:
        """`samples` is the number of points that a mesh should get."""
        cloud, triangles = given.cloud, None
        if cloud.faces is not None:
            from regcli.jobs.compare.triangles import Triangles
            from regcli.registration.meshes import Mesh

            mesh = Mesh.of(cloud.points, cloud.faces)
            triangles = Triangles(mesh) if mesh.area > 0 else None
        if triangles:
            points = _sample(triangles, given, int(np.clip(samples, *_MESH_SAMPLES)))
        else:
            points = _taken(cloud.points, given.usable)
        if len(points) == 0:
            raise InputError(f"{given.name}: nothing of the mesh is left after {given.region}")
        return cls(cloud, given.usable, device.tree(points), triangles)

    @property
    def points(self) -> Array:
        return self.tree.points

    def nearest(self, queries: Array | PointTree) -> Nearest:
        """Of a mesh, the places are the numbers of the nearest triangles."""
        if self.triangles:
            distances, triangles = self.triangles.nearest(points_of(queries))
            return Nearest(HostDistances(distances), lambda: triangles)
        return self.tree.nearest(queries)

    def by_row(self, other: Surface, found: Nearest) -> tuple[Array, Array | None]:
        """Each row's distance to `other`, and that with a sign if there is a way to tell sides.

        `found` is `other.nearest(self.tree)`. The rows of a mesh are its vertices.
        """
        if self.triangles:
            rows = np.flatnonzero(self.usable)
            points = points_of(_taken(self.cloud.points, self.usable))
            found = other.nearest(points)
        else:
            rows, points = self._rows, self.points
        distances = np.full(len(self.cloud), np.nan)
        distances[rows], nearest = found.distances.host, found.places()

        if other.triangles:
            heights = other.triangles.heights(points, nearest)
        else:
            normals = _normals(other.cloud, other._rows[nearest])
            normals = _normals(self.cloud, rows) if normals is None else normals
            if normals is None:
                return distances, None
            heights = np.einsum("ni,ni->n", points - other.points[nearest], normals)
        signed = distances.copy()
        signed[rows] *= np.select([heights < 0, heights >= 0], [-1, 1], np.nan)
        return distances, signed

    @property
    def _rows(self) -> Array:
        """The cloud's row of each of `points`."""
        return np.flatnonzero(self.usable)[self.tree.rows]


def _sample(triangles: Triangles, given: Input, count: int) -> Array:
    """About `count` points on the part of the mesh that lies in the region."""
    rng = np.random.default_rng(0)
    points = given.in_region(triangles.mesh.sample(count, rng))
    if 2 * len(points) > count:
        return points
    more = min(count * count // max(len(points), 1), _MESH_SAMPLES[1])
    return given.in_region(triangles.mesh.sample(more, rng))


def _taken(points: Array, mask: Array) -> Array:
    return points if mask.all() else points[mask]


def _normals(cloud: Cloud, rows: Array) -> Array | None:
    """NaN for a row that has none. None if all are missing: some programs write only zeros."""
    for stem, endings in NORMAL_NAMES:
        for names in vectors(cloud.fields, stem, endings):
            columns = [cloud.fields[name][rows] for name in names]
            normals = np.column_stack(columns).astype(np.float64)
            known = np.isfinite(normals).all(axis=1) & normals.any(axis=1)
            if known.any():
                return np.where(known, normals.T, np.nan).T
    return None
