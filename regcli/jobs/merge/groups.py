"""Scans in groups, which joins connect and which fall apart again if a join is taken back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, shortest_path

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3


@dataclass(frozen=True, eq=False)
class Proposal:
    """A pose that a search found, between two of the scans that it saw."""

    source: int
    target: int
    transform: Sim3  # T_target_source
    chance: float
    of_pair: bool = True  # whether the search saw only these two, and so their free space


class Groups:
    """The poses of one group share a frame. `roots` has the first scan of each scan's group."""

    def __init__(self, poses: Sequence[Sim3], fixed: Iterable[tuple[int, int]]) -> None:
        """The `fixed` pairs are joined for good, as `poses` have them."""
        self.poses = list(poses)
        self.fixed = list(fixed)
        self.joins: list[Proposal] = []
        self._connect()

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return [*self.fixed, *((join.source, join.target) for join in self.joins)]

    def members(self, scan: int) -> Array:
        return np.flatnonzero(self.roots == self.roots[scan])

    def hops(self, *scans: int) -> Array:
        """How many links lie between these scans and every scan, in their own groups."""
        distances = shortest_path(self._graph, directed=False, unweighted=True, indices=scans)
        return distances.min(axis=0)

    def move_of(self, proposal: Proposal) -> Sim3:
        """From the frame of the source's group to that of the target's."""
        onto_target = self.poses[proposal.target] @ proposal.transform
        return onto_target @ self.poses[proposal.source].inverse()

    def relative(self, source: int, target: int) -> Sim3:
        return self.poses[target].inverse() @ self.poses[source]

    def join(self, proposal: Proposal) -> None:
        move = self.move_of(proposal)
        moving, staying = self.members(proposal.source), self.members(proposal.target)
        if len(moving) > len(staying):
            moving, move = staying, move.inverse()
        for scan in moving.tolist():
            self.poses[scan] = move @ self.poses[scan]
        self.restore(proposal)

    def cut(self, join: Proposal) -> None:
        """The poses stay as they are, so that `restore` undoes this."""
        self.joins.remove(join)
        self._connect()

    def restore(self, join: Proposal) -> None:
        self.joins.append(join)
        self._connect()

    def _connect(self) -> None:
        count = len(self.poses)
        ends = np.array(self.pairs, np.int32).reshape(-1, 2).T
        self._graph = sparse.csr_matrix((np.ones(ends.shape[1]), tuple(ends)), shape=(count, count))
        _, labels = connected_components(self._graph, directed=False)
        self.roots: Array = np.unique(labels, return_index=True)[1][labels]
