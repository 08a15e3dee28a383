"""One sweep onto the local map: ICP from a predicted pose, and the evidence on where it ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import IcpSettings, ScanBackend, Surface
from regcli.core.arrays import Array, lengths
from regcli.core.losses import LOSSES
from regcli.core.options import ICP_METHODS, Options
from regcli.core.procrustes import RIGID
from regcli.core.sim3 import Sim3, rotation_about, skew
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.icp import FEWEST_WIDE_POINTS, icp
from regcli_kernels import layout

_VOXEL = 0.05  # in a patch's own unit, which is then about a sweep's radius
_WIDE_VOXELS = 3.0  # the voxel of the map that ICP starts on, so that it reaches further
_ROUGH_POINTS = 1000
_CONTACT_POINTS = 2000
_ROUGH_STEPS, _FINE_STEPS, _HELD_STEPS = 15, 20, 4
# A motion is degenerate if under this share of its squared displacement leaves the surfaces.
_CONSTRAINED_SHARE = 0.0035
# From where a keyframe was taken, a sweep repeats its samples and so the errors of its normals.
# So there it takes this many times that share, and doubtful normals are left out unless it is firm.
_AT_REST, _FIRM = 1.5, 10
_EDGE_ON = 0.03  # the cosine between a normal and its ray
_FURTHEST_SENSOR = 5  # in a patch's unit; an origin further off is not a sensor


class Part(NamedTuple):
    """Points in the backend's memory, and where they belong."""

    points: Any
    to_world: Sim3


def joined(backend: ScanBackend, parts: Sequence[Part], frame: Sim3) -> Any:
    """In the frame whose pose in the world is `frame`."""
    back = frame.inverse()
    poses = pose_rows.of(back @ part.to_world for part in parts)
    return backend.joined([part.points for part in parts], poses)


class Patch:
    """A cloud's surface in the backend's memory."""

    def __init__(
        self, backend: ScanBackend, points: Array | Sequence[Part], centre: Array, voxel: float
    ) -> None:
        self.backend = backend
        self.to_world = Sim3(voxel / _VOXEL, translation=centre)
        if isinstance(points, np.ndarray):
            loaded, _ = backend.load(points, centre, self.to_world.scale)
        else:
            loaded = joined(backend, points, self.to_world)
        self.surface = self._surface(loaded, _VOXEL)
        self.viewpoints = np.empty((0, 3))  # of a map's keyframes

    @cached_property
    def wide(self) -> Surface:
        return self._surface(self.surface.grid.points, _WIDE_VOXELS * _VOXEL)

    @cached_property
    def facing(self) -> tuple[Array, float]:
        """The sum of n n^T, which is how much of the surface faces each way; and the share of the
        points that are not foliage or clutter."""
        on_surface = self.backend.later(self.surface.on_surface)
        normals = self.backend.host(self.surface.normals)
        return (normals.T @ normals).astype(np.float64), float(on_surface().mean())

    def without_edge_on(self) -> Surface:
        """The points of one scan line lie in a plane through the sensor, which is no surface."""
        sensor = self.to_world.inverse().translation
        if np.linalg.norm(sensor) > _FURTHEST_SENSOR:
            return self.surface
        rays = self.backend.host(self.surface.grid.points) - sensor
        normals = self.backend.host(self.surface.normals)
        facing = np.abs((normals * rays).sum(axis=1)) > _EDGE_ON * lengths(rays)
        return replace(self.surface, normals=self.backend.put(normals * facing[:, None]))

    def placed(self, pose: Sim3) -> Part:
        """The voxels' centroids, where `pose` puts the cloud."""
        return Part(self.surface.grid.points, pose @ self.to_world)

    def _surface(self, points: Any, voxel: float) -> Surface:
        return self.backend.surface(self.backend.voxel_downsample(points, voxel), voxel)


class Match(NamedTuple):
    """Where ICP left a sweep."""

    pose: Sim3  # T_map_sweep
    contact: verdict.Contact
    confidence: float  # the verdict's, given that a start leads here
    # Of the sweep's surfaces that face one way, the share that lies on the map, for the worst way.
    # Ground and walls can agree while all that stands across the path does not.
    support: float
    motions: Array  # 6x6: steps, orthonormal under `inertia`, from the least resisted
    degenerate: int  # how many of those no surface resists
    stiffness: float  # of the first; under 1, it is degenerate
    inertia: Array  # 6x6: the matched points' summed squared displacement, as a form of a step
    pivot: Sim3  # from the frame of the steps to the map's
    fitness: float
    inlier_rmse: float
    converged: bool  # or else ICP was still on its way

    @property
    def slides(self) -> bool:
        return self.degenerate > 0

    def information(self, frame: Sim3) -> Array:
        """Open3D's matrix in the frame whose pose on the map is `frame`."""
        to_steps = self.pivot.inverse() @ frame
        adjoint = np.zeros((6, 6))
        adjoint[:3, :3] = to_steps.rotation
        adjoint[3:, :3] = skew(to_steps.translation) @ to_steps.rotation
        adjoint[3:, 3:] = to_steps.linear
        return self.pivot.scale**2 * adjoint.T @ self.inertia @ adjoint


def match(
    source: Patch,
    target: Patch,
    start: Sim3,
    options: Options,
    near: bool,
    guide: Sim3 | None = None,
) -> Match:
    """ICP from `start`, which need not be `near`. Along degenerate motions, it keeps to `guide`."""
    backend, fine = source.backend, _fine_settings(source, target, options)

    def local(pose: Sim3) -> Sim3:
        return _rigid(target.to_world.inverse() @ pose @ source.to_world)

    rows = pose_rows.of([local(start)])
    near = near or len(target.wide) < FEWEST_WIDE_POINTS
    if not near:
        voxel = target.wide.voxel
        rough = replace(
            fine,
            target=target.wide,
            method=layout.PLANE,
            max_distance=layout.CELL_VOXELS * voxel,
            widths=(voxel / 2, voxel),
            tolerance=voxel / 30,
            stride=max(len(source.surface) // _ROUGH_POINTS, 1),
        )
        rows = icp(backend, rough, rows, 2 * voxel, _ROUGH_STEPS)
    rows = icp(backend, fine, rows, _VOXEL, _FINE_STEPS)
    found = _measure(source, target, fine, rows)
    if guide is None or not found.slides:
        return found
    rows = _held(backend, fine, found, pose_rows.sim3(rows[0]), local(guide))
    held = _measure(source, target, fine, rows)
    if not near and not held.slides:
        # The rough run can stray on a sparse map, and what slides there may be held here.
        again = match(source, target, held.pose, options, near=True)
        if not again.slides:
            return again
    return held._replace(degenerate=found.degenerate)


def _fine_settings(source: Patch, target: Patch, options: Options) -> IcpSettings:
    reach = layout.CELL_VOXELS * _VOXEL
    if not isinstance(options.max_distance, str):
        reach = min(reach, options.max_distance / source.to_world.scale)
    return IcpSettings(
        source.surface,
        target.surface,
        RIGID,
        ICP_METHODS[options.method],
        LOSSES["tukey"],
        max_distance=reach,
        widths=(_VOXEL / 5, _VOXEL),
        tolerance=_VOXEL / 200,
    )


def _held(backend: ScanBackend, fine: IcpSettings, found: Match, pose: Sim3, guide: Sim3) -> Array:
    """`pose` slides back to `guide` along the degenerate motions, and ICP refines the others.

    Along the former, ICP follows only the sensor's sampling pattern.
    """
    sliding, resisted = np.hsplit(found.motions, [found.degenerate])
    for _ in range(2):
        turn = 2 * (guide @ pose.inverse()).quaternion_xyzw[:3]
        gap = np.concatenate([turn, guide.translation - pose.translation])
        pose = _stepped(pose, sliding @ sliding.T @ found.inertia @ gap)
    for width in np.geomspace(_VOXEL, _VOXEL / 3, _HELD_STEPS):
        row = pose_rows.restarted(pose_rows.of([pose])[0], width)
        (system,) = pose_rows.normal_equations(backend.sums(fine, row, [fine.method])())
        hessian, gradient = resisted.T @ system[:6, :6] @ resisted, resisted.T @ system[:6, 7]
        pose = _stepped(pose, resisted @ np.linalg.lstsq(hessian, gradient, rcond=None)[0])
    return pose_rows.of([pose])


def _stepped(pose: Sim3, step: Array) -> Sim3:
    """ICP's steps turn about the source's origin."""
    return Sim3(1.0, rotation_about(step[:3]) @ pose.rotation, pose.translation + step[3:])


def _measure(moving: Patch, target: Patch, fine: IcpSettings, rows: Array) -> Match:
    backend, source, local = moving.backend, moving.surface, pose_rows.sim3(rows[0])
    stride = max(len(source) // _CONTACT_POINTS, 1)
    near = replace(fine, loss=LOSSES["l2"], max_distance=min(_VOXEL, fine.max_distance))
    touching = backend.contact(source, fine.target, rows, stride)
    summed = backend.sums(near, pose_rows.restarted(rows[0], 1), [layout.CROSSED, layout.POINT])
    normal_scatter, surface_share = moving.facing
    ((covered, hits, conflicts),) = touching().tolist()
    share = stride / len(source)
    contact = verdict.Contact(
        hits * share, hits / max(hits + conflicts, 1), min(covered * share, 1)
    )
    # Foliage overlaps the map but gives no hits, so it would count against every pose in a wood.
    on_surfaces = contact._replace(overlap=contact.overlap * surface_share)
    evidence = verdict.Evidence(0.0, *on_surfaces, free_space=0.0, has_view=0.0, prior=1.0)

    across, total = pose_rows.normal_equations(summed())
    matched = total[3, 3]
    inertia = total[:6, :6] + 1e-9 * np.eye(6) * (1 + matched)
    shares, steps = _eigen(across[:6, :6], inertia)

    offered = local.rotation @ normal_scatter @ local.rotation.T
    noise = _CONSTRAINED_SHARE * len(source) * np.eye(3)
    support, _ = _eigen(across[3:6, 3:6] + noise, offered + noise)
    pose = _rigid(target.to_world @ local @ moving.to_world.inverse())
    at_rest = (lengths(target.viewpoints - pose.translation) < _VOXEL * target.to_world.scale).any()
    if at_rest and shares[0] < _FIRM * _CONSTRAINED_SHARE:
        near = replace(near, source=moving.without_edge_on())
        (sums,) = backend.sums(near, pose_rows.restarted(rows[0], 1), [layout.CROSSED])()
        shares, steps = _eigen(pose_rows.normal_equations(sums)[:6, :6], inertia)
    stiffness = shares / (_CONSTRAINED_SHARE * (_AT_REST if at_rest else 1))
    return Match(
        pose=pose,
        contact=contact,
        confidence=float(verdict.chances(verdict.table_of([evidence]))[0]),
        support=float(support[0]),
        motions=steps,
        degenerate=int(np.count_nonzero(stiffness < 1)),
        stiffness=float(stiffness[0]),
        inertia=inertia,
        pivot=target.to_world @ Sim3(translation=local.translation),
        fitness=float(matched / len(source)),
        inlier_rmse=target.to_world.scale * float(np.sqrt(total[7, 7] / max(matched, 1))),
        converged=not pose_rows.any_running(rows),
    )


def _eigen(form: Array, metric: Array) -> tuple[Array, Array]:
    """The generalised eigenvalues, ascending, and vectors that are orthonormal under `metric`."""
    sizes, axes = np.linalg.eigh(metric)
    basis = axes / np.sqrt(np.maximum(sizes, 1e-9 * sizes[-1]))
    values, vectors = np.linalg.eigh(basis.T @ form @ basis)
    return values, basis @ vectors


def _rigid(pose: Sim3) -> Sim3:
    """Without the rounding in its scale and rotation, which extrapolation would amplify."""
    rotation = pose.rotation
    return Sim3(1.0, 1.5 * rotation - 0.5 * rotation @ rotation.T @ rotation, pose.translation)
