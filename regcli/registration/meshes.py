"""Aligning a mesh by its surface, where its vertices are too far apart to show that."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.backends import device as devices
from regcli.backends.device import Device
from regcli.backends.paired.base import Data
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array, blocks, lengths
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.registration.pairing import Job
from regcli.registration.unpaired.pyramid import Scan
from regcli_kernels import layout

# A mesh is coarse if this share of its area is in faces that are this many point spacings long.
_COARSE_SHARE, _LONG_EDGE = 0.1, 3
# The spacing that counts is at most that of so many points on the mesh.
_FEWEST_POINTS, _FEWEST_BETWEEN_MESHES = 2000, 20_000
_OVERSAMPLING = 4  # so that the gaps in the sample add little to the residuals
_SAMPLES = 50_000, 2_000_000  # the fewest and the most
_SPACING_QUERIES, _SPACING_ROWS = 64, 1 << 15
_GOLDEN_RATIO = 0.6180339887498949


class Mesh(NamedTuple):
    """The faces that have an area."""

    vertices: Array
    faces: Array  # each begins at the corner opposite its shortest edge
    areas: Array
    longest_edges: Array

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, vertices: Array, faces: Array) -> Mesh:
        turned = np.empty_like(faces)
        areas, longest = np.empty((2, len(faces)))
        for rows in blocks(len(faces)):
            corners = vertices[faces[rows]].astype(np.float64)
            opposite = corners[:, [1, 2, 0]] - corners[:, [2, 0, 1]]
            edges = lengths(opposite)
            order = (edges.argmin(axis=1)[:, None] + np.arange(3)) % 3
            turned[rows] = np.take_along_axis(faces[rows], order, axis=1)
            areas[rows] = lengths(np.cross(opposite[:, 0], opposite[:, 1])) / 2
            longest[rows] = edges.max(axis=1)
        usable = (areas > 0) & (longest < layout.HUGE)
        return cls(vertices, turned[usable], areas[usable], longest[usable])

    @property
    def area(self) -> float:
        return float(self.areas.sum())

    def is_coarse(self, spacing: float) -> bool:
        large = self.longest_edges > _LONG_EDGE * spacing
        return bool(self.areas[large].sum() > _COARSE_SHARE * self.area)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Points at equal steps of area, on a Fibonacci lattice, which stays even on thin faces."""
        ends = np.cumsum(self.areas)
        steps = np.arange(count)
        swept = (steps + rng.random()) * (ends[-1] / count)
        face = np.minimum(np.searchsorted(ends, swept), len(ends) - 1)
        from_apex = np.sqrt(np.clip(1 - (ends[face] - swept) / self.areas[face], 0, 1))
        across = (steps * _GOLDEN_RATIO + rng.random()) % 1
        weights = np.column_stack([1 - from_apex, from_apex * across, from_apex * (1 - across)])
        points = np.empty((count, 3))
        for rows in blocks(count):
            corners = self.vertices[self.faces[face[rows]]]
            points[rows] = np.einsum("nc,nci->ni", weights[rows], corners)
        return points


def surface_samples(job: Job, faces: dict[str, Array]) -> dict[str, Array]:
    """Points on each coarse mesh, by role, and dense enough for the other cloud."""
    model = job.resolved("none", job.start).transforms
    scale = model.scale_low if model.holds_scale else job.start.scale if job.start else None
    rng = np.random.default_rng(job.options.seed)
    samples = {}
    for role, other_role, power in (("source", "target", -1), ("target", "source", 1)):
        if role not in faces:
            continue
        mesh, other = Mesh.of(getattr(job, role), faces[role]), getattr(job, other_role)
        if mesh.area == 0:
            continue
        other_spacing = _spacing(other) if scale else None
        if scale and other_spacing:
            spacing = other_spacing * scale**power
        else:  # as if the other cloud covered the mesh
            spacing = np.sqrt(mesh.area / len(other))
        fewest = _FEWEST_BETWEEN_MESHES if other_role in faces else _FEWEST_POINTS
        spacing = min(spacing, np.sqrt(mesh.area / fewest))
        if mesh.is_coarse(spacing):
            count = np.clip(_OVERSAMPLING * mesh.area / spacing**2, *_SAMPLES)
            samples[role] = mesh.sample(int(count), rng)
    return samples


def for_vertices(result: Result, vertices: Array, job: Job) -> Result:
    """With a residual for each vertex, where `job` had a sample of the source in their place."""
    transform = result.transform
    if transform is None or result.point_residuals is None:
        return result

    def distances(device: Device) -> Array:
        target = Scan(device.scans(), job.target)
        queries = target.backend.put((target.to_world.inverse() @ transform).apply(vertices))
        radii = [result.settings["max_distance"] / target.unit]
        identity = Pose.of(Sim3()).row
        found, _ = target.backend.distances(
            queries, target.search_grid, identity, radii, target.unit
        )
        return found.host

    with job.stages("residuals", "measuring the residuals"):
        measured = devices.run(distances, job.request, True, job.stages.tell, job.notes.append)
    return replace(result, point_residuals=measured)


def _spacing(points: Data) -> float | None:
    """The side of the square of surface that a point stands for. None if that cannot be told."""
    if not isinstance(points, np.ndarray):
        return None
    rows = np.random.default_rng(0).choice(len(points), min(len(points), _SPACING_ROWS), False)
    some = points[rows].astype(np.float64)
    sizes = np.abs(some).sum(axis=1)
    some = some[(sizes > 0) & (sizes < layout.HUGE)]
    nearest = []
    for query in some[:_SPACING_QUERIES]:
        distances = lengths(some - query)
        nearest.append(distances.min(where=distances > 0, initial=np.inf))
    if not nearest:
        return None
    # Among random points on a surface, the nearest is typically half that side away.
    return 2 * float(np.median(nearest) * np.sqrt(len(rows) / len(points)))
