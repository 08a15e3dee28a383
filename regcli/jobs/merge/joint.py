"""Joint refinement: ICP on all overlapping pairs at once, with one sparse solve for all poses.

A pose graph knows a pair only by its own fit. Here the correspondences are found again under the
common poses, so pairs that are too slight to be registered alone count too.

`equations` is the work on points, for one pair. `adjust` is the loop, and needs no points.
Steps are the pose graph's 7-vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Surface
from regcli.backends.unpaired.poses import Pose
from regcli.core.arrays import Array
from regcli.core.options import ICP_METHODS, Options
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli.registration.pose_graph import adjoints_of, step_matrices
from regcli.registration.unpaired import degeneracy, icp, verdict
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Level, Scan
from regcli.registration.unpaired.verdict import Motion
from regcli_kernels import layout


class Pass(NamedTuple):
    """One run of Gauss-Newton steps."""

    fine: bool  # on the surfaces of fine registration, or else on those of the search
    points: int  # of each pair's source, or up to twice as many
    steps: int  # at most
    reach: float  # between corresponding points, in voxels


# A long reach pairs the points beyond a scan's edge with that edge, which biases the poses. Within
# a surface, the nearest point is at most 0.71 voxels away.
PASSES = (Pass(False, 1000, 3, 2.0), Pass(True, 1500, 3, 1.5), Pass(True, 6000, 4, 0.8))

_CONVERGED_VOXELS = 0.01  # a pass ends when no pair moves by more
_FEWEST_CORRESPONDENCES = 20  # by weight; fewer say nothing about their own noise
_LEAST_NOISE = 1e-3  # of a voxel
# A step is damped by this share of each pair's stiffness. That alone holds a degenerate motion,
# and hardly slows one that the surfaces constrain.
_DAMPING = 1e-3


class Query(NamedTuple):
    source: int
    target: int
    transform: Sim3  # T_target_source
    stage: Pass
    width: float = np.inf  # of the loss, in the target's own unit, if less than the widest
    degenerate: Sequence[Motion] | None = None  # as an earlier answer gave them


class Equations(NamedTuple):
    """A pair's normal equations over its residuals' variance, for a step in ICP's frame."""

    system: Array  # 8x8; zeros if the scans hardly meet
    source_frame: Sim3  # from the source's own frame to its input's
    target_frame: Sim3
    voxel: float  # in the target's own unit
    width: float  # for the next step
    degenerate: Sequence[Motion]


def refine(
    scans: Sequence[Scan],
    poses: Sequence[Sim3],
    pairs: Sequence[tuple[int, int]],
    options: Options,
    passes: Sequence[Pass] = PASSES,
) -> list[Sim3]:
    """`adjust`, for scans that are all in this process."""

    def measure(queries: Sequence[Query]) -> list[Equations]:
        return [equations(scans[one.source], scans[one.target], one, options) for one in queries]

    return adjust(poses, pairs, measure, not options.transforms.holds_scale, passes)


def adjust(
    poses: Sequence[Sim3],
    pairs: Sequence[tuple[int, int]],
    measure: Callable[[Sequence[Query]], list[Equations]],
    scaled: bool,
    passes: Sequence[Pass] = PASSES,
) -> list[Sim3]:
    """Refines each T_world_scan on the (source, target) pairs, which start within a voxel or two.

    The first scan of each set that the pairs connect keeps its pose. A pair whose surfaces do not
    meet keeps its relative pose, unless others move it.
    """
    poses = list(poses)
    if not pairs:
        return poses
    ends = np.array(pairs)
    free = _free_scans(len(poses), ends)
    queries = [Query(source, target, Sim3(), passes[0]) for source, target in pairs]
    for stage in passes:
        if stage.fine != queries[0].stage.fine:
            queries = [one._replace(width=np.inf) for one in queries]
        for _ in range(stage.steps):
            queries = [
                one._replace(transform=poses[one.target].inverse() @ poses[one.source], stage=stage)
                for one in queries
            ]
            answers = measure(queries)
            steps, largest = _solve(queries, answers, ends, free, 7 if scaled else 6)
            frames = {}
            for (source, target), answer in zip(pairs, answers, strict=True):
                frames[source], frames[target] = answer.source_frame, answer.target_frame
            for scan in np.flatnonzero(free).tolist():
                poses[scan] = _stepped(poses[scan], frames[scan], steps[scan])
            queries = [
                one._replace(width=answer.width, degenerate=answer.degenerate)
                for one, answer in zip(queries, answers, strict=True)
            ]
            if largest < _CONVERGED_VOXELS:
                break
    return poses


@dataclass(frozen=True)
class _OwnVoxels(Level):
    """Each scan at a voxel of its own, so that one surface serves all of its pairs."""

    source_voxel: float = 0.0

    @classmethod
    def between(cls, source: Level, target: Level, scale: float) -> _OwnVoxels:
        return cls(source.target, target.target, target.voxel, scale, source_voxel=source.voxel)

    @property
    def surfaces(self) -> tuple[Surface, Surface]:
        return self.source.surface(self.source_voxel), self.target.surface(self.voxel)


def equations(source: Scan, target: Scan, query: Query, options: Options) -> Equations:
    pose = Pose.of(target.to_world.inverse() @ query.transform @ source.to_world)
    levels = [Level.of(scan, scan, 1.0, COARSE_POINTS) for scan in (source, target)]
    degenerate = query.degenerate
    if degenerate is None:
        coarse = _OwnVoxels.between(levels[0], levels[1], pose.scale)
        (motions,) = degeneracy.motions([(coarse, pose)], Model())
        degenerate = verdict.degenerate_motions(motions, options.transforms)
    if query.stage.fine:
        levels = [icp.finest_level(level, options) for level in levels]
    level = _OwnVoxels.between(levels[0], levels[1], pose.scale)

    settings = icp.default_settings(level, Model())
    stride = max(len(settings.source) // query.stage.points, 1)
    reach = query.stage.reach * level.voxel
    if query.stage.fine and not isinstance(options.max_distance, str):
        reach = min(reach, options.max_distance / target.unit)
    settings = replace(settings, stride=stride, max_distance=reach)
    width = min(query.width, 2 * level.voxel)
    running = pose_rows.restarted(pose.row, width)
    (sums,) = level.backend.sums(settings, running, [ICP_METHODS[options.method]])()

    system, weight = pose_rows.normal_equations(sums), pose_rows.total_weight(sums)
    if weight < _FEWEST_CORRESPONDENCES:
        system = np.zeros((8, 8))
    else:
        noise = max(np.sqrt(system[7, 7] / weight), _LEAST_NOISE * level.voxel)
        wanted = np.clip(layout.WIDTH_PER_RMS * noise, *settings.widths)
        width = min(max(float(wanted), width / 2), width)
        system = without_motions(system, degenerate) * stride / noise**2
    return Equations(system, source.to_world, target.to_world, level.voxel, width, degenerate)


def without_motions(system: Array, motions: Sequence[Motion]) -> Array:
    """The Schur complement that leaves these motions free.

    Along them, ICP follows only noise and the sensor's sampling pattern.
    """
    if not motions:
        return system
    steps = np.transpose([motion.step for motion in motions])
    coupling = system[:, :7] @ steps
    return system - coupling @ np.linalg.pinv(steps.T @ coupling[:7]) @ coupling.T


def _free_scans(count: int, ends: Array) -> Array:
    graph = sparse.coo_matrix((np.ones(len(ends)), tuple(ends.T)), shape=(count, count))
    _, labels = connected_components(graph, directed=False)
    free = np.ones(count, bool)
    free[np.unique(labels, return_index=True)[1]] = False
    return free


def _solve(
    queries: Sequence[Query], answers: Sequence[Equations], ends: Array, free: Array, dof: int
) -> tuple[Array, float]:
    """Each scan's step in its own frame, and the most voxels by which they move a pair."""
    # ICP's frame has the target's axes and unit, and its origin where the source's lies.
    from_source = np.array(
        [
            (answer.target_frame.inverse() @ one.transform @ answer.source_frame).matrix
            for one, answer in zip(queries, answers, strict=True)
        ]
    )
    from_target = np.tile(np.eye(4), (len(ends), 1, 1))
    from_target[:, :3, 3] = -from_source[:, :3, 3]
    from_source[:, :3, 3] = 0
    blocks = np.array([adjoints_of(from_source), -adjoints_of(from_target)])[..., :dof, :dof]
    side, pair, row, column = np.indices(blocks.shape).reshape(4, -1)
    places = pair * dof + row, ends[pair, side] * dof + column
    shape = len(ends) * dof, len(free) * dof
    jacobian = sparse.csr_matrix((blocks.ravel(), places), shape=shape)[:, np.repeat(free, dof)]

    systems = np.array([answer.system for answer in answers])
    sizes = np.trace(systems[:, 3:6, 3:6], axis1=1, axis2=2)
    sizes[sizes <= 0] = np.median(sizes[sizes > 0]) if (sizes > 0).any() else 1
    hessians = systems[:, :dof, :dof] + _DAMPING * sizes[:, None, None] * np.eye(dof)
    pairs = np.arange(len(ends) + 1)
    by_pair = sparse.bsr_matrix((hessians, pairs[:-1], pairs)).tocsr()
    hessian = jacobian.T @ by_pair @ jacobian
    solution = splu(hessian.tocsc()).solve(jacobian.T @ systems[:, :dof, 7].ravel())

    steps = np.zeros((len(free), 7))
    steps[free, :dof] = solution.reshape(-1, dof)
    motions = np.linalg.norm((jacobian @ solution).reshape(-1, dof), axis=1)
    largest = float((motions / [answer.voxel for answer in answers]).max())
    # The correspondences say nothing about poses beyond their reach.
    return steps / max(largest / layout.CELL_VOXELS, 1), largest


def _stepped(pose: Sim3, frame: Sim3, step: Array) -> Sim3:
    """A rigid step leaves the scale exactly as it was."""
    (matrix,) = step_matrices(step[None])
    growth = float(np.exp(step[6]))
    rotation = pose.rotation @ matrix[:3, :3] / growth
    centre = pose.apply(frame.apply(matrix[:3, 3]))
    return Sim3.through(pose.scale * growth, rotation, frame.translation, centre)
