"""An SE3 or Sim3 pose graph, with a truncated quadratic loss that drops false loops.

An edge's error is how far it and the poses disagree on where its overlap lies, as a share of a cloud's size. So
rotation, translation and scale need no weights of their own, and neither the unit nor the origin matters.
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

TOLERANCE = 0.05  # of `radius`: the root of the cost that a loop may add
_CAUCHY, _REWEIGHTINGS = 2.385, 5  # the usual width, in typical misses
_STIFFEST, _SLACKEST = 100.0, 1e-4
_RESTARTS, _STEPS, _SETTLED = 4, 50, 1e-11


class Stiffness(NamedTuple):
    """How firmly the surfaces hold a fit: the inverse covariance of a step (turn, shift, log scale) from it."""

    form: Array  # 7x7
    frame: Sim3  # from the frame of the steps to the source's


@dataclass(frozen=True, eq=False)
class Edge:
    source: int
    target: int
    transform: Sim3  # T_target_source
    information: Array | None = (
        None  # as Open3D defines it: 6x6, rotation first, in the target's frame
    )
    loop: bool = False  # only a loop can be dropped; list the surest first
    anchors: Array | None = (
        None  # some of the overlap's points, in the source's frame; used before `information`
    )
    stiffness: Stiffness | None = None  # for a soft solve, if every edge has one


class Optimised(NamedTuple):
    poses: list[Sim3]  # T_world_node
    weights: Array  # per edge: up to 1, and 0 if it was dropped
    residuals: Array  # per edge: the RMS distance by which the poses miss it, in the world's unit


def optimise(
    poses: Sequence[Sim3],
    edges: Sequence[Edge],
    *,
    scaled: bool,
    radius: float,
    tolerance: float = TOLERANCE,
    soft: bool = False,
) -> Optimised:
    """Node 0 keeps its pose, as does the first node of any part that no edge joins to it; the rest start from the
    edges. `radius` is the typical size of a node's cloud, in the world's unit. With `soft`, each kept edge gives
    way as its stiffness says, and loops that the poses miss by far more than most edges count less."""
    if not edges:
        return Optimised(list(poses), np.zeros(0), np.zeros(0))
    graph = _Graph(poses, edges, scaled, radius)
    state, kept = graph.consensus(None, tolerance)
    for doubted in np.flatnonzero(~kept)[
        :_RESTARTS
    ]:  # a false loop that came first shuts true ones out
        if not kept[doubted]:
            other_state, other_kept = graph.consensus(int(doubted), tolerance)
            if other_kept.sum() > kept.sum():
                state, kept = other_state, other_kept
    state, weights = graph.softened(state, kept) if soft else (state, kept.astype(float))
    found = [
        graph.pose(node, state) if graph.free[node] else given for node, given in enumerate(poses)
    ]
    return Optimised(found, weights, radius * graph.misses(state))


def chain(poses: Sequence[Sim3], edges: Sequence[Edge]) -> tuple[list[Sim3], list[int], list[int]]:
    """Poses along the spanning forest that prefers earlier edges; that forest's edges; and each node's first node."""
    roots, tree = np.arange(len(poses)), []
    steps: list[list[tuple[int, Sim3]]] = [[] for _ in poses]
    for k, edge in enumerate(edges):
        low, high = sorted((roots[edge.source], roots[edge.target]))
        if low != high:
            roots[roots == high] = low
            tree.append(k)
            steps[edge.target].append((edge.source, edge.transform))
            steps[edge.source].append((edge.target, edge.transform.inverse()))
    placed = {root: poses[root] for root in roots.tolist()}
    queue = list(placed)
    for node in queue:
        for other, step in steps[node]:
            if other not in placed:
                placed[other] = placed[node] @ step
                queue.append(other)
    return [placed[node] for node in range(len(poses))], tree, roots.tolist()


class _Graph:
    """Works in frames centred on the overlaps, with `radius` as the unit. A step is (turn, shift, log scale)."""

    def __init__(
        self, poses: Sequence[Sim3], edges: Sequence[Edge], scaled: bool, radius: float
    ) -> None:
        self.edges, self.size = edges, 7 if scaled else 6
        self.firm = np.array([not edge.loop for edge in edges])
        self.sources, self.targets = np.array([(edge.source, edge.target) for edge in edges]).T
        self.start, _, roots = chain(poses, sorted(edges, key=lambda edge: edge.loop))
        self.free = np.array(roots) != np.arange(len(poses))
        units = [radius / pose.scale for pose in self.start]
        shapes = [_overlap(edge, units[edge.source]) for edge in edges]
        centres: dict[int, Array] = {}
        for edge, (centre, _) in zip(edges, shapes, strict=True):
            centres.setdefault(edge.source, centre)
            centres.setdefault(edge.target, edge.transform.apply(centre))
        self.frames = [
            Sim3(unit, translation=centres.get(node, np.zeros(3)))
            for node, unit in enumerate(units)
        ]
        self.world = Sim3(radius, translation=self.start[0].apply(self.frames[0].translation))
        at_source, at_target, forms = [], [], []
        for edge, (centre, _) in zip(edges, shapes, strict=True):
            overlap = Sim3(units[edge.source], translation=centre)
            at_source.append((self.frames[edge.source].inverse() @ overlap).matrix)
            at_target.append(
                (self.frames[edge.target].inverse() @ (edge.transform @ overlap)).matrix
            )
            if edge.stiffness:
                (into,) = _adjoints((edge.stiffness.frame.inverse() @ overlap).matrix[None])
                forms.append(into.T @ edge.stiffness.form @ into)
        self.at_source, self.at_target = np.array(at_source), np.array(at_target)
        self.strength = _strengths(edges, self.firm)
        metrics = np.array([metric for _, metric in shapes])[:, : self.size, : self.size]
        self.whitening = np.linalg.cholesky(metrics).swapaxes(1, 2) * self.strength[:, None, None]
        self.stiff = (
            _roots(np.array(forms)[:, : self.size, : self.size])
            if len(forms) == len(edges)
            else None
        )

    def pose(self, node: int, state: Array) -> Sim3:
        """T_world_node. A held scale comes back exactly."""
        frame = self.frames[node]
        pose = self.world @ Sim3.from_matrix(state[node]) @ frame.inverse()
        scale = pose.scale if self.size == 7 else self.start[node].scale
        return Sim3.through(scale, pose.rotation, frame.translation, pose.apply(frame.translation))

    def consensus(self, favoured: int | None, tolerance: float) -> tuple[Array, Array]:
        """Grows a spanning tree by the loops that add least cost, for as long as that stays within the tolerance."""
        order = sorted(range(len(self.edges)), key=lambda k: (not self.firm[k], k != favoured))
        poses, tree, _ = chain(self.start, [self.edges[k] for k in order])
        kept = self.firm.copy()
        kept[np.array(order)[tree]] = True
        to_local = self.world.inverse()
        state = np.array(
            [
                (to_local @ (pose @ frame)).matrix
                for pose, frame in zip(poses, self.frames, strict=True)
            ]
        )
        state = self.descended(state, kept, self.whitening)
        if favoured is not None and not kept[favoured]:
            kept[favoured] = self.strains(state, kept, np.array([favoured]))[0] <= tolerance
            state = self.descended(state, kept, self.whitening)
        while len(waiting := np.flatnonzero(~kept)):
            strain = self.strains(state, kept, waiting)
            if not strain.min() <= tolerance:
                break
            kept[waiting[strain <= np.clip(2 * strain.min(), tolerance / 20, tolerance)]] = True
            state = self.descended(state, kept, self.whitening)
        return state, kept

    def softened(self, state: Array, kept: Array) -> tuple[Array, Array]:
        """Cauchy's loss, with a width from the edges that lie on a cycle. The others are met exactly."""
        weights, misses = kept.astype(float), self.misses(state)
        whitening = self.whitening if self.stiff is None else self.stiff
        if (on_cycle := kept & (misses > 1e-7)).any():
            width = _CAUCHY * np.median(misses[on_cycle])
            for _ in range(_REWEIGHTINGS):
                weights = np.where(self.firm, 1, kept / (1 + (misses / width) ** 2))
                state = self.descended(state, kept, whitening * np.sqrt(weights)[:, None, None])
                misses = self.misses(state)
        return state, weights

    def misses(self, state: Array) -> Array:
        """The RMS distance between where each edge and the poses put its overlap."""
        return np.linalg.norm(self.linearised(state, self.whitening)[0], axis=1) / self.strength

    def linearised(self, state: Array, whitening: Array) -> tuple[Array, Any]:
        """The whitened errors, and their sparse derivative by the free nodes' steps."""
        by_source, by_target = (
            state[self.sources] @ self.at_source,
            state[self.targets] @ self.at_target,
        )
        back, n = np.linalg.inv(by_source), self.size
        error = np.linalg.solve(by_target, by_source)
        scale = np.cbrt(np.linalg.det(error[:, :3, :3]))
        turn = Rotation.from_matrix(error[:, :3, :3] / scale[:, None, None]).as_rotvec()
        values = np.column_stack([turn, error[:, :3, 3], np.log(scale)])[:, :n]
        slope, cross = np.tile(np.eye(7), (len(error), 1, 1)), _skews(turn)
        slope[:, :3, :3] += cross / 2 + cross @ cross / 12
        slope[:, 3:6, 3:6] = error[:, :3, :3]
        slope = whitening @ slope[:, :n, :n]
        nodes = np.array([self.sources, self.targets])
        blocks = np.array(
            [
                sign * slope @ _adjoints(back @ state[ends])[:, :n, :n]
                for sign, ends in zip((1, -1), nodes, strict=True)
            ]
        )
        side, edge, row, column = np.indices(blocks.shape).reshape(4, -1)
        places = edge * n + row, nodes[side, edge] * n + column
        jacobian = sparse.csr_matrix(
            (blocks.ravel(), places), shape=(len(error) * n, len(state) * n)
        )
        return np.einsum("eij,ej->ei", whitening, values), jacobian[:, np.repeat(self.free, n)]

    def descended(self, state: Array, kept: Array, whitening: Array) -> Array:
        """Gauss-Newton on the kept edges, halving a step that raises the cost."""
        rows = np.repeat(kept, self.size)
        errors, jacobian = self.linearised(state, whitening)
        for _ in range(_STEPS):
            used, cost = jacobian[rows], np.square(errors[kept]).sum()
            step = np.zeros((len(state), 7))
            solved = splu((used.T @ used).tocsc()).solve(-used.T @ errors[kept].ravel())
            step[self.free, : self.size] = solved.reshape(-1, self.size)
            step /= max(np.abs(step[:, [0, 1, 2, 6]]).max(), 1)
            while np.abs(step).max() > _SETTLED:
                move = np.tile(np.eye(4), (len(state), 1, 1))
                move[:, :3, :3] = Rotation.from_rotvec(step[:, :3]).as_matrix() * np.exp(
                    step[:, 6, None, None]
                )
                move[:, :3, 3] = step[:, 3:6]
                errors, jacobian = self.linearised(state @ move, whitening)
                if np.square(errors[kept]).sum() <= cost * (1 + 1e-9):
                    state = state @ move
                    break
                step /= 2
            else:
                break
        return state

    def strains(self, state: Array, kept: Array, waiting: Array) -> Array:
        """The root of the cost that each waiting edge would add. A long way round absorbs more drift than a short."""
        (errors, jacobian), n = self.linearised(state, self.whitening), self.size
        used = jacobian[np.repeat(kept, n)]
        factors, strains = splu((used.T @ used).tocsc()), []
        for k in waiting:
            block = jacobian[k * n : (k + 1) * n].toarray()
            strains.append(
                errors[k] @ np.linalg.solve(np.eye(n) + block @ factors.solve(block.T), errors[k])
            )
        return np.sqrt(np.maximum(strains, 0))


def _overlap(edge: Edge, unit: float) -> tuple[Array, Array]:
    """The overlap's centre in the source's frame, and the mean squared motion of its points as a form on steps."""
    centre, inertia = np.zeros(3), np.eye(3) * 2 / 3
    if edge.anchors is not None and len(edge.anchors):
        points = np.asarray(edge.anchors, np.float64)
        centre = points.mean(axis=0)
        spread = (points - centre).T @ (points - centre) / (len(points) * unit**2)
        inertia = np.trace(spread) * np.eye(3) - spread
    elif edge.information is not None and edge.information[3, 3] > 0:
        mean, back = edge.information / edge.information[3, 3], edge.transform.inverse()
        middle = np.array([mean[2, 4], mean[0, 5], mean[1, 3]])
        centre = back.apply(middle)
        inertia = (
            back.linear @ (mean[:3, :3] + skew(middle) @ skew(middle)) @ back.linear.T / unit**2
        )
    values, vectors = np.linalg.eigh(inertia)
    values = np.maximum(values, 1e-4)
    metric = np.eye(7)
    metric[:3, :3], metric[6, 6] = vectors * values @ vectors.T, values.sum() / 2
    return centre, metric


def _strengths(edges: Sequence[Edge], firm: Array) -> Array:
    """The root of each edge's count of points over the typical edge's, within bounds; 1 where it is not known."""
    counts = np.array(
        [np.nan if edge.information is None else max(edge.information[3, 3], 1) for edge in edges]
    )
    typical = np.nanmedian(
        counts[firm] if np.isfinite(counts[firm]).any() else np.nan_to_num(counts, nan=1)
    )
    return np.sqrt(np.clip(np.nan_to_num(counts / typical, nan=1), 0.1, 4))


def _roots(forms: Array) -> Array:
    """Roots of stiffnesses, in units of the typical one. None is so firm or so slack as to cost a solve its digits."""
    sizes = np.trace(forms[:, 3:6, 3:6], axis1=1, axis2=2)[:, None] + 1e-300
    values, vectors = np.linalg.eigh(forms)
    values = np.maximum(values / sizes, _SLACKEST) * np.clip(
        sizes / np.median(sizes), 1 / _STIFFEST, _STIFFEST
    )
    return np.sqrt(values)[..., None] * vectors.swapaxes(1, 2)


def _skews(vectors: Array) -> Array:
    return np.cross(np.eye(3), vectors[:, None])


def _adjoints(matrices: Array) -> Array:
    """For each M, the map from a step d to the step M d M^-1."""
    linear, shift = matrices[:, :3, :3], matrices[:, :3, 3]
    rotation = linear / np.cbrt(np.linalg.det(linear))[:, None, None]
    adjoints = np.tile(np.eye(7), (len(matrices), 1, 1))
    adjoints[:, :3, :3], adjoints[:, 3:6, 3:6] = rotation, linear
    adjoints[:, 3:6, :3], adjoints[:, 3:6, 6] = _skews(shift) @ rotation, -shift
    return adjoints
