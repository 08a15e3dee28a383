"""An SE3 or Sim3 pose graph, with a truncated quadratic loss that drops false loop closures.

An edge's error is how far it and the poses disagree on where its overlap lies, as a share of a
cloud's radius. So rotation, translation and scale need no weights of their own, and neither the
unit nor the origin matters.

Steps and errors are 7-vectors: a rotation vector, a translation and the logarithm of the scale.
With SE3 the last is left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3, skew

# The square root of the cost that a loop closure may add, as a share of the radius.
TOLERANCE = 0.05

_MAX_RESTARTS = 4  # of the consensus search, each from one dropped edge
_MAX_ITERATIONS = 50  # of Gauss-Newton
_MIN_STEP = 1e-11

_CAUCHY_WIDTH = 2.385  # the usual constant, here in median residuals
_REWEIGHTINGS = 5
_ZERO_RESIDUAL = 1e-7  # an edge on no cycle is met to within this

# Bounds that keep the normal equations well conditioned.
_MAX_STIFFNESS_RATIO = 100.0  # between an edge and the median edge, either way
_MIN_EIGENVALUE = 1e-4  # relative to the edge's own size


class Stiffness(NamedTuple):
    """How well the surfaces constrain a fit: the inverse covariance of a step away from it."""

    hessian: Array  # 7x7
    frame: Sim3  # from the frame of the steps to the source's


@dataclass(frozen=True, eq=False)
class Edge:
    source: int
    target: int
    transform: Sim3  # T_target_source
    # As Open3D defines it: 6x6, rotation first, in the target's frame.
    information: Array | None = None
    # Only a loop closure can be dropped. List the most trusted first.
    loop: bool = False
    # Some of the overlap's points, in the source's frame. They are preferred to `information`.
    anchors: Array | None = None
    # Used by a soft solve, if every edge has one.
    stiffness: Stiffness | None = None


class Optimised(NamedTuple):
    poses: list[Sim3]  # T_world_node
    weights: Array  # per edge: up to 1, and 0 if it was dropped
    residuals: Array  # per edge: the RMS distance by which the poses miss it, in the world's unit


class SpanningForest(NamedTuple):
    poses: list[Sim3]  # T_world_node, composed along the forest
    edges: list[int]  # the indices of the forest's edges
    roots: list[int]  # per node: the first node of its connected component


def optimise(
    poses: Sequence[Sim3],
    edges: Sequence[Edge],
    *,
    scaled: bool,
    radius: float,
    tolerance: float = TOLERANCE,
    soft: bool = False,
) -> Optimised:
    """Finds the largest set of edges that agree, and the poses that fit them best.

    The first node of each connected component keeps its pose; the other poses are not used.
    `radius` is the typical size of a node's cloud, in the world's unit. With `soft`, each kept
    edge is weighted by its stiffness, and loop closures with unusually large residuals count less.
    """
    if not edges:
        return Optimised(list(poses), np.zeros(0), np.zeros(0))
    graph = _Graph(poses, edges, scaled, radius)
    state, kept = graph.consensus(tolerance)
    # A false loop closure that is accepted early shuts out true ones, so start again from those.
    for dropped in np.flatnonzero(~kept)[:_MAX_RESTARTS]:
        if not kept[dropped]:
            other_state, other_kept = graph.consensus(tolerance, favoured=int(dropped))
            if other_kept.sum() > kept.sum():
                state, kept = other_state, other_kept
    weights = kept.astype(float)
    if soft:
        state, weights = graph.reweight(state, kept)
    optimised = [
        graph.world_pose(node, state) if graph.free[node] else given
        for node, given in enumerate(poses)
    ]
    return Optimised(optimised, weights, radius * graph.residuals(state))


def chain(poses: Sequence[Sim3], edges: Sequence[Edge]) -> SpanningForest:
    """Composes the edges along the spanning forest that prefers earlier ones.

    Each root keeps its pose from `poses`.
    """
    roots = np.arange(len(poses))
    forest = []
    neighbours: list[list[tuple[int, Sim3]]] = [[] for _ in poses]  # with T_node_neighbour
    for index, edge in enumerate(edges):
        low, high = sorted((roots[edge.source], roots[edge.target]))
        if low != high:
            roots[roots == high] = low
            forest.append(index)
            neighbours[edge.target].append((edge.source, edge.transform))
            neighbours[edge.source].append((edge.target, edge.transform.inverse()))

    placed = {root: poses[root] for root in roots.tolist()}
    queue = list(placed)
    for node in queue:  # breadth first: the queue grows on the way
        for neighbour, transform in neighbours[node]:
            if neighbour not in placed:
                placed[neighbour] = placed[node] @ transform
                queue.append(neighbour)
    return SpanningForest([placed[node] for node in range(len(poses))], forest, roots.tolist())


class _Overlap(NamedTuple):
    """Where the two clouds of an edge meet."""

    # From coordinates centred on the overlap, with the radius as their unit, to the source's.
    frame: Sim3
    # 7x7: the mean squared motion of the overlap's points, as a quadratic form of a step.
    metric: Array


class _Graph:
    """The least-squares problem.

    Each node and the world get a local frame, centred on an overlap and with the radius as its
    unit. A `state` holds the nodes' poses between those frames, as (n, 4, 4) matrices. `kept` is
    a mask of the edges in use. A `whitening` is a square root of each edge's information matrix.
    """

    def __init__(
        self, poses: Sequence[Sim3], edges: Sequence[Edge], scaled: bool, radius: float
    ) -> None:
        self.edges = edges
        self.scaled = scaled
        self.dof = 7 if scaled else 6
        self.certain = np.array([not edge.loop for edge in edges])
        self.sources = np.array([edge.source for edge in edges])
        self.targets = np.array([edge.target for edge in edges])

        forest = chain(poses, sorted(edges, key=lambda edge: edge.loop))
        self.start = forest.poses
        self.free = np.array(forest.roots) != np.arange(len(poses))

        units = [radius / pose.scale for pose in self.start]  # the radius, in each node's unit
        overlaps = [_overlap(edge, units[edge.source]) for edge in edges]
        self.frames = _node_frames(edges, overlaps, units)
        self.world = Sim3(radius, translation=self.start[0].apply(self.frames[0].translation))

        # Each overlap's pose in the local frames of its two nodes.
        in_source = []
        in_target = []
        for edge, overlap in zip(edges, overlaps, strict=True):
            in_source.append(self.frames[edge.source].inverse() @ overlap.frame)
            in_target.append(self.frames[edge.target].inverse() @ (edge.transform @ overlap.frame))
        self.overlap_in_source = np.array([pose.matrix for pose in in_source])
        self.overlap_in_target = np.array([pose.matrix for pose in in_target])

        self.strengths = _strengths(edges, self.certain)
        metrics = np.array([overlap.metric for overlap in overlaps])[:, : self.dof, : self.dof]
        self.whitening = np.linalg.cholesky(metrics).swapaxes(1, 2) * self.strengths[:, None, None]
        self.stiffness_whitening = _stiffness_whitening(edges, overlaps, self.dof)

    def world_pose(self, node: int, state: Array) -> Sim3:
        """T_world_node. With SE3 the scale is exactly the start's."""
        frame = self.frames[node]
        pose = self.world @ Sim3.from_matrix(state[node]) @ frame.inverse()
        scale = pose.scale if self.scaled else self.start[node].scale
        return Sim3.through(scale, pose.rotation, frame.translation, pose.apply(frame.translation))

    def consensus(self, tolerance: float, favoured: int | None = None) -> tuple[Array, Array]:
        """Grows a spanning tree by the loop closures that add least cost, within the tolerance.

        The `favoured` edge goes before the other loop closures. Returns the state and `kept`.
        """
        order = sorted(range(len(self.edges)), key=lambda k: (not self.certain[k], k != favoured))
        forest = chain(self.start, [self.edges[k] for k in order])
        kept = self.certain.copy()
        kept[np.array(order)[forest.edges]] = True
        state = self._gauss_newton(self._state_of(forest.poses), kept, self.whitening)
        if favoured is not None and not kept[favoured]:
            kept[favoured] = self._added_costs(state, kept, np.array([favoured]))[0] <= tolerance
            state = self._gauss_newton(state, kept, self.whitening)
        while not kept.all():
            candidates = np.flatnonzero(~kept)
            costs = self._added_costs(state, kept, candidates)
            if not costs.min() <= tolerance:  # also stops at NaN
                break
            # Those nearly as cheap as the cheapest are accepted together, to save solves.
            threshold = np.clip(2 * costs.min(), tolerance / 20, tolerance)
            kept[candidates[costs <= threshold]] = True
            state = self._gauss_newton(state, kept, self.whitening)
        return state, kept

    def reweight(self, state: Array, kept: Array) -> tuple[Array, Array]:
        """IRLS with Cauchy's loss. Returns the state and the edges' weights.

        The width comes from the edges that lie on a cycle, since the others are met exactly.
        """
        weights = kept.astype(float)
        residuals = self.residuals(state)
        on_cycle = kept & (residuals > _ZERO_RESIDUAL)
        if not on_cycle.any():
            return state, weights
        whitening = self.whitening if self.stiffness_whitening is None else self.stiffness_whitening
        width = _CAUCHY_WIDTH * np.median(residuals[on_cycle])
        for _ in range(_REWEIGHTINGS):
            cauchy = 1 / (1 + (residuals / width) ** 2)
            weights = np.where(kept, cauchy, 0.0)
            weights[self.certain] = 1
            state = self._gauss_newton(state, kept, whitening * np.sqrt(weights)[:, None, None])
            residuals = self.residuals(state)
        return state, weights

    def residuals(self, state: Array) -> Array:
        """The RMS distance between where each edge and the poses put its overlap."""
        errors, _ = self._linearise(state, self.whitening)
        return np.linalg.norm(errors, axis=1) / self.strengths

    def _state_of(self, poses: Sequence[Sim3]) -> Array:
        to_local = self.world.inverse()
        nodes = zip(poses, self.frames, strict=True)
        return np.array([(to_local @ (pose @ frame)).matrix for pose, frame in nodes])

    def _linearise(self, state: Array, whitening: Array) -> tuple[Array, Any]:
        """The whitened errors, and their sparse Jacobian with respect to the free nodes' steps."""
        dof = self.dof
        # Each overlap's pose in the world, by way of either node. The error is their ratio.
        via_source = state[self.sources] @ self.overlap_in_source
        via_target = state[self.targets] @ self.overlap_in_target
        ratio = np.linalg.solve(via_target, via_source)
        scale = np.cbrt(np.linalg.det(ratio[:, :3, :3]))
        rotvec = Rotation.from_matrix(ratio[:, :3, :3] / scale[:, None, None]).as_rotvec()
        errors = np.column_stack([rotvec, ratio[:, :3, 3], np.log(scale)])[:, :dof]

        # The errors' derivative by a step in the overlap's frame. The rotation's block is SO(3)'s
        # inverse right Jacobian, to second order.
        derivative = np.tile(np.eye(7), (len(ratio), 1, 1))
        cross = _skews(rotvec)
        derivative[:, :3, :3] += cross / 2 + cross @ cross / 12
        derivative[:, 3:6, 3:6] = ratio[:, :3, :3]
        derivative = whitening @ derivative[:, :dof, :dof]

        to_overlap = np.linalg.inv(via_source)
        by_source = derivative @ adjoints_of(to_overlap @ state[self.sources])[:, :dof, :dof]
        by_target = -derivative @ adjoints_of(to_overlap @ state[self.targets])[:, :dof, :dof]
        blocks = np.array([by_source, by_target])
        nodes = np.array([self.sources, self.targets])
        side, edge, row, column = np.indices(blocks.shape).reshape(4, -1)
        rows = edge * dof + row
        columns = nodes[side, edge] * dof + column
        shape = (len(ratio) * dof, len(state) * dof)
        jacobian = sparse.csr_matrix((blocks.ravel(), (rows, columns)), shape=shape)
        return np.einsum("eij,ej->ei", whitening, errors), jacobian[:, np.repeat(self.free, dof)]

    def _gauss_newton(self, state: Array, kept: Array, whitening: Array) -> Array:
        """Minimises the cost of the kept edges. A step that raises the cost is halved."""
        kept_rows = np.repeat(kept, self.dof)
        errors, jacobian = self._linearise(state, whitening)
        for _ in range(_MAX_ITERATIONS):
            cost = np.square(errors[kept]).sum()
            step = self._step(errors[kept].ravel(), jacobian[kept_rows])
            while np.abs(step).max() > _MIN_STEP:
                moved = state @ step_matrices(step)
                errors, jacobian = self._linearise(moved, whitening)
                if np.square(errors[kept]).sum() <= cost * (1 + 1e-9):
                    state = moved
                    break
                step /= 2
            else:
                break  # converged: the step is negligible
        return state

    def _step(self, errors: Array, jacobian: Any) -> Array:
        """Each node's Gauss-Newton step, shortened so that no angle or log scale exceeds 1."""
        solution = splu((jacobian.T @ jacobian).tocsc()).solve(-jacobian.T @ errors)
        step = np.zeros((len(self.free), 7))
        step[self.free, : self.dof] = solution.reshape(-1, self.dof)
        return step / max(np.abs(step[:, [0, 1, 2, 6]]).max(), 1)

    def _added_costs(self, state: Array, kept: Array, candidates: Array) -> Array:
        """The square root of the cost that each candidate edge would add, to first order.

        This is its error's Mahalanobis distance under the covariance of the edge and the poses, so
        a long cycle absorbs more drift than a short one.
        """
        dof = self.dof
        errors, jacobian = self._linearise(state, self.whitening)
        kept_jacobian = jacobian[np.repeat(kept, dof)]
        hessian = splu((kept_jacobian.T @ kept_jacobian).tocsc())
        costs = []
        for edge in candidates:
            block = jacobian[edge * dof : (edge + 1) * dof].toarray()
            covariance = np.eye(dof) + block @ hessian.solve(block.T)
            costs.append(errors[edge] @ np.linalg.solve(covariance, errors[edge]))
        return np.sqrt(np.maximum(costs, 0))


def _overlap(edge: Edge, unit: float) -> _Overlap:
    centre, inertia = _centre_and_inertia(edge, unit)
    values, vectors = np.linalg.eigh(inertia)
    values = np.maximum(values, _MIN_EIGENVALUE)
    metric = np.eye(7)
    metric[:3, :3] = vectors * values @ vectors.T
    metric[6, 6] = values.sum() / 2  # the points' mean squared distance from the centre
    return _Overlap(Sim3(unit, translation=centre), metric)


def _centre_and_inertia(edge: Edge, unit: float) -> tuple[Array, Array]:
    """The overlap's centre in the source's frame, and its inertia tensor per point, in `unit`s."""
    if edge.anchors is not None and len(edge.anchors):
        points = np.asarray(edge.anchors, np.float64)
        centre = points.mean(axis=0)
        covariance = (points - centre).T @ (points - centre) / (len(points) * unit**2)
        return centre, np.trace(covariance) * np.eye(3) - covariance
    if edge.information is not None and edge.information[3, 3] > 0:
        # Open3D's matrix holds the points' count, and their first and second moments.
        mean = edge.information / edge.information[3, 3]
        centre = np.array([mean[2, 4], mean[0, 5], mean[1, 3]])
        inertia = mean[:3, :3] + skew(centre) @ skew(centre)
        to_source = edge.transform.inverse()
        return to_source.apply(centre), to_source.linear @ inertia @ to_source.linear.T / unit**2
    return np.zeros(3), np.eye(3) * 2 / 3  # a unit sphere about the origin


def _node_frames(
    edges: Sequence[Edge], overlaps: Sequence[_Overlap], units: Sequence[float]
) -> list[Sim3]:
    """From each node's local frame, which is centred on its first overlap, to its own."""
    centres: dict[int, Array] = {}
    for edge, overlap in zip(edges, overlaps, strict=True):
        centre = overlap.frame.translation
        centres.setdefault(edge.source, centre)
        centres.setdefault(edge.target, edge.transform.apply(centre))
    return [
        Sim3(unit, translation=centres.get(node, np.zeros(3))) for node, unit in enumerate(units)
    ]


def _strengths(edges: Sequence[Edge], certain: Array) -> Array:
    """The square root of each edge's point count over the median's, bounded; 1 if unknown."""
    counts = np.full(len(edges), np.nan)
    for index, edge in enumerate(edges):
        if edge.information is not None:
            counts[index] = max(edge.information[3, 3], 1)
    if np.isfinite(counts[certain]).any():
        typical = np.nanmedian(counts[certain])
    else:
        typical = np.median(np.nan_to_num(counts, nan=1))
    ratios = np.nan_to_num(counts / typical, nan=1)
    return np.sqrt(np.clip(ratios, 0.1, 4))


def _stiffness_whitening(
    edges: Sequence[Edge], overlaps: Sequence[_Overlap], dof: int
) -> Array | None:
    """Square roots of the edges' stiffnesses, relative to the median; None if an edge has none."""
    in_overlap_frames = []
    for edge, overlap in zip(edges, overlaps, strict=True):
        if edge.stiffness is None:
            return None
        to_step_frame = edge.stiffness.frame.inverse() @ overlap.frame
        (adjoint,) = adjoints_of(to_step_frame.matrix[None])
        in_overlap_frames.append(adjoint.T @ edge.stiffness.hessian @ adjoint)
    hessians = np.array(in_overlap_frames)[:, :dof, :dof]

    sizes = np.trace(hessians[:, 3:6, 3:6], axis1=1, axis2=2)[:, None] + 1e-300
    ratios = np.clip(sizes / np.median(sizes), 1 / _MAX_STIFFNESS_RATIO, _MAX_STIFFNESS_RATIO)
    values, vectors = np.linalg.eigh(hessians)
    values = np.maximum(values / sizes, _MIN_EIGENVALUE) * ratios
    return np.sqrt(values)[..., None] * vectors.swapaxes(1, 2)


def step_matrices(steps: Array) -> Array:
    rotations = Rotation.from_rotvec(steps[:, :3]).as_matrix()
    matrices = np.tile(np.eye(4), (len(steps), 1, 1))
    matrices[:, :3, :3] = rotations * np.exp(steps[:, 6, None, None])
    matrices[:, :3, 3] = steps[:, 3:6]
    return matrices


def _skews(vectors: Array) -> Array:
    return np.cross(np.eye(3), vectors[:, None])


def adjoints_of(matrices: Array) -> Array:
    """For each Sim3 matrix M, the 7x7 map from a step d to the step M d M^-1."""
    linear = matrices[:, :3, :3]
    translation = matrices[:, :3, 3]
    rotation = linear / np.cbrt(np.linalg.det(linear))[:, None, None]
    adjoints = np.tile(np.eye(7), (len(matrices), 1, 1))
    adjoints[:, :3, :3] = rotation
    adjoints[:, 3:6, :3] = _skews(translation) @ rotation
    adjoints[:, 3:6, 3:6] = linear
    adjoints[:, 3:6, 6] = -translation
    return adjoints
