"""Which motions the geometry constrains at a pose, from ICP's normal equations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, repeat

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Later
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array, lengths
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3, skew
from regcli.registration.unpaired import icp
from regcli.registration.unpaired.pyramid import Level
from regcli.registration.unpaired.verdict import MOTION_UNKNOWNS, Motion
from regcli_kernels import layout

# A motion is constrained if this share of its squared displacement leaves the surfaces.
_CONSTRAINED_SHARE = 0.003
_NOISE_SHARE = 0.012  # what noise alone may give, when measured with one cloud's normals
# A Gauss-Newton step that is worth following: in radians or log scale, and as a share of the cost.
_LEAST_STEP = 1e-3
_LEAST_COST_DROP = 0.02
# Outlines bound a motion if sliding by this many voxels uncovers this share of the smaller cloud.
_SLIDE_VOXELS, _LEAST_OVERLAP_DROP = 8, 0.015
_EXPONENTIAL_STEPS = 2**24  # exp(A) is taken as (I + A / n)^n


def motions(placed: Sequence[tuple[Level, Pose]], model: Model) -> list[list[Motion]]:
    """For each pose: the principal shifts, the principal turns that `model` allows, and the scale,
    free or not. A pose without correspondences has none."""
    methods = [layout.CROSSED, layout.PLANE, layout.POINT]
    queued = [_normal_equations(level, pose, model, 1, methods) for level, pose in placed]
    forms = [one()[:, :7, :7] for one in queued]
    touching = [total[3, 3] >= 3 for _, _, total in forms]
    found = iter(
        _principal_motions(np.array(list(compress(forms, touching))), model)
        if any(touching)
        else ()
    )
    return [next(found) if touches else [] for touches in touching]


def _principal_motions(forms: Array, model: Model) -> list[list[Motion]]:
    """From quadratic forms of a motion: its displacement across both surfaces, one, and in all."""
    across_both, across_one, total = forms.swapaxes(0, 1)
    free = pose_rows.free_unknowns(model)
    damped = across_both + total * (_CONSTRAINED_SHARE / 10)
    found: list[list[Motion]] = [[] for _ in forms]
    earlier: list[int] = []
    for kind, unknowns in MOTION_UNKNOWNS.items():
        # Each motion is combined with the earlier ones that hide it best, so that a cylinder turns
        # about its own axis.
        own = [k for k in unknowns if free[k] or kind == "scale"]
        basis = np.zeros((len(forms), 7, len(own)))
        basis[:, own, range(len(own))] = 1
        if earlier:
            rows = damped[:, earlier]
            basis[:, earlier] = -np.linalg.solve(rows[..., earlier], rows[..., own])
        sizes, axes = np.linalg.eigh(_in_basis(total, basis))
        sizes = np.maximum(sizes, 1e-6 * abs(sizes[:, -1:]) + 1e-30)
        basis = basis @ axes / np.sqrt(sizes[:, None])
        shares, axes = np.linalg.eigh(_in_basis(across_both, basis))
        steps = basis @ axes
        by_one = _in_basis(across_one, steps).diagonal(axis1=1, axis2=2) - _NOISE_SHARE
        stiffnesses = (np.maximum(shares, by_one) / _CONSTRAINED_SHARE).tolist()
        for own_motions, columns, stiffness in zip(found, steps, stiffnesses, strict=True):
            own_motions += map(Motion, repeat(kind), columns.T, stiffness)
        earlier += own
    return found


def _in_basis(forms: Array, basis: Array) -> Array:
    return basis.swapaxes(1, 2) @ forms @ basis


def slide_back(level: Level, pose: Pose, start: Pose, degenerate: Sequence[Motion]) -> Pose:
    """`pose`, moved along the degenerate directions to as near `start` as they allow.

    Along those directions ICP follows only outlines and noise.
    """
    points = level.source.sample[lengths(level.source.sample) < 3][::4]
    found = pose.transform
    generators = _generators(pose, degenerate)
    wanted = start.transform.apply(points)
    for _ in range(2):
        moved = found.apply(points)
        homogeneous = np.column_stack([moved, np.ones(len(moved))])
        velocities = homogeneous @ generators[:, :3].swapaxes(1, 2)
        jacobian = velocities.reshape(len(degenerate), -1).T
        amounts = np.linalg.lstsq(jacobian, (wanted - moved).ravel(), rcond=None)[0]
        found = _exponential(np.tensordot(amounts, generators, 1)) @ found
    return pose.moved_to(found)


def bounded_by_outlines(level: Level, pose: Pose, degenerate: Sequence[Motion]) -> bool:
    """Whether sliding loses overlap, either way along each of these directions."""
    steps, _ = _steps(level, pose, degenerate, _SLIDE_VOXELS)
    slid = [one for step in steps for one in _either_way(pose, step)]
    here, *along = level.contacts([pose, *slid])
    return all(one.overlap < here.overlap - _LEAST_OVERLAP_DROP for one in along)


def loosest(
    level: Level, pose: Pose, free: Sequence[Motion], voxels: float
) -> tuple[Motion, list[Pose]]:
    """The motion that moves the smaller cloud by `voxels` against the least resistance, and the two
    poses that it leads to. A small overlap holds the far side of a cloud by a long lever."""
    steps, sizes = _steps(level, pose, free, voxels)
    least = int(np.argmin(sizes**2 * [motion.stiffness for motion in free]))
    return free[least], _either_way(pose, steps[least])


def _steps(
    level: Level, pose: Pose, motions: Sequence[Motion], voxels: float
) -> tuple[Array, Array]:
    """Each motion's generator, times the size that moves the smaller cloud by about `voxels`; and
    those sizes."""
    generators = _generators(pose, motions)
    source_count, target_count = level.counts
    if source_count <= target_count:
        axes = pose.transform.matrix @ level.source.principal_axes
    else:
        axes = level.target.principal_axes
    speeds = np.linalg.norm(generators @ axes, axis=(1, 2))
    sizes = voxels * level.voxel / np.maximum(speeds, 1e-9)
    return generators * sizes[:, None, None], sizes


def _either_way(pose: Pose, step: Array) -> list[Pose]:
    forward = _exponential(step)
    return [Pose.of(move @ pose.transform) for move in (forward, forward.inverse())]


def _generators(pose: Pose, degenerate: Sequence[Motion]) -> Array:
    """The motions as 4x4 velocities in the target's frame."""
    generators = np.zeros((len(degenerate), 4, 4))
    for generator, motion in zip(generators, degenerate, strict=True):
        generator[:3, :3] = skew(motion.step[:3]) + motion.step[6] * np.eye(3)
        generator[:3, 3] = motion.step[3:6]
    pivot = Sim3(translation=pose.transform.translation)
    return pivot.matrix @ generators @ pivot.inverse().matrix


def _exponential(velocity: Array) -> Sim3:
    small_step = np.eye(4) + velocity / _EXPONENTIAL_STEPS
    return Sim3.from_matrix(np.linalg.matrix_power(small_step, _EXPONENTIAL_STEPS))


def held_unknowns_pull(level: Level, pose: Pose, model: Model) -> bool:
    """Whether a Gauss-Newton step would change a scale or a tilt that `model` holds, if it could,
    and would lower the cost by much."""
    free = pose_rows.free_unknowns(model)
    (system,) = _normal_equations(level, pose, model, 2, [layout.GICP])()
    hessian = system[:7, :7] + np.diag(layout.DAMPING * system.diagonal()[:7] + 1e-30)
    gradient, cost = system[:7, 7], system[7, 7]
    full_step = np.linalg.solve(hessian, gradient)
    allowed_step = np.linalg.solve(hessian[free][:, free], gradient[free])
    drop = full_step @ gradient - allowed_step @ gradient[free]
    return bool(np.abs(full_step[~free]).max() > _LEAST_STEP and drop > _LEAST_COST_DROP * cost)


def _normal_equations(
    level: Level, pose: Pose, model: Model, voxels: float, methods: list[int]
) -> Later:
    """For each method, unweighted, over the correspondences within this many voxels."""
    settings = icp.default_settings(level, model)
    settings = replace(settings, loss=LOSSES["l2"], max_distance=voxels * level.voxel)
    sums = level.backend.sums(settings, pose_rows.restarted(pose.row, 1), methods)
    return lambda: pose_rows.normal_equations(sums())
