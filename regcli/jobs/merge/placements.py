"""The places that the searches propose for one group on another, and the evidence on each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.jobs.merge import join_verdict
from regcli.jobs.merge.groups import Groups, Proposal
from regcli.jobs.merge.proposals import Counts, Meeting
from regcli.registration.unpaired.correspondences import SAME_POSE_VOXELS

_DRIFT_VOXELS = 0.5  # that each link between two proposals may add to their difference
_MOST_PLACEMENTS = 12
_MOST_MEETINGS = 150  # pairs of scans that are compared for one placement, the nearest by centre
# Scans this many links apart get twice the margins of free space, and half the weight.
_DRIFT_HOPS = 5
_CONTACT_HOPS = 4  # further apart, drift alone makes surfaces conflict
_OUT_OF_REACH = 5.0  # log-odds behind the best, where a placement is not worth measuring


class Placement(NamedTuple):
    proposals: list[Proposal]  # that agree on it, the likeliest first
    log_odds: float
    confidence: float = 0.0


class Judge:
    """Weighs placements under the groups' present poses. Call `forget` when a group bends."""

    def __init__(
        self,
        groups: Groups,
        spreads: Sequence[Array],
        voxels: Sequence[float],
        count: Callable[[Sequence[Meeting]], list[Counts]],
    ) -> None:
        """Each scan has a `proposals.spread_of` and a coarse voxel, in its own frame."""
        self.groups = groups
        self.spreads = spreads
        self.voxels = voxels
        self._count = count
        self._counted: dict[tuple[int, int, Proposal | None], Counts] = {}
        self._sure: list[Counts] = []
        self._usual = join_verdict.usual_free_space([])

    def calibrate(self, sure: Sequence[Proposal]) -> None:
        """Learns from more pairs that are surely right how much conflict such scans show."""
        self._sure += self._count([Meeting(p.source, p.target, p.transform, 1.0) for p in sure])
        self._usual = join_verdict.usual_free_space(self._sure)

    def forget(self) -> None:
        self._counted.clear()

    def best(self, proposals: Sequence[Proposal], bar: float) -> Placement | None:
        """Of proposals between the same two groups: the placement that reaches `bar`, if any."""
        placements = self._placements(proposals)
        hope = max(one.log_odds for one in placements) + join_verdict.MOST_SUPPORT
        if join_verdict.chances([hope])[0] < bar:
            return None
        best = max(self._compete(placements), key=lambda one: one.confidence)
        return best if best.confidence >= bar else None

    def best_by_searches(self, proposals: Sequence[Proposal], bar: float) -> Placement | None:
        """As `best`, but the groups' other scans have no say."""
        placements = self._placements(proposals)
        chances = join_verdict.chances([one.log_odds for one in placements])
        return placements[chances.argmax()] if chances.max() >= bar else None

    def review(self, join: Proposal, others: Sequence[Proposal]) -> Placement:
        """A join that has just been cut, against the other proposals between its two sides."""
        return self._compete(self._placements(others, join), as_they_lie=True)[0]

    def holds(self, proposal: Proposal) -> bool:
        """Whether a proposal within one group agrees with its poses."""
        if self.groups.roots[proposal.source] != self.groups.roots[proposal.target]:
            return False
        hops = self.groups.hops(proposal.source)[proposal.target]
        return bool(self._misses([proposal])(np.eye(4))[0] < _allowed_voxels(hops))

    def _misses(self, proposals: Sequence[Proposal]) -> Callable[[Array], Array]:
        """The RMS voxels by which each proposal misses a move of the first one's source group."""
        poses, roots = self.groups.poses, self.groups.roots
        ends, voxels = [], []
        for one in proposals:
            spread = self.spreads[one.source]
            first, second = poses[one.source], poses[one.target] @ one.transform
            if roots[one.source] != roots[proposals[0].source]:
                first, second = second, first
            ends.append((first.apply(spread), second.apply(spread)))
            voxels.append(second.scale * self.voxels[one.source])
        moving, staying = np.swapaxes(ends, 0, 1)

        def misses(move: Array) -> Array:
            gaps = moving @ move[:3, :3].T + move[:3, 3] - staying
            return np.sqrt(np.square(gaps).sum(axis=2).mean(axis=1)) / voxels

        return misses

    def _placements(
        self, proposals: Sequence[Proposal], join: Proposal | None = None
    ) -> list[Placement]:
        """The likeliest sets of proposals that agree. A `join` as the poses lie comes first."""
        ranked = sorted(proposals, key=lambda one: -one.chance)
        ranked = [join, *ranked] if join else ranked
        roots, misses = self.groups.roots, self._misses(ranked)
        ends = np.array([(one.source, one.target) for one in ranked])
        searches = len(np.unique(ends, axis=0))
        left = np.ones(len(ranked), bool)
        placements: list[Placement] = []
        while left.any() and len(placements) < _MOST_PLACEMENTS:
            index = left.argmax()
            first = ranked[index]
            move = Sim3() if first is join else self.groups.move_of(first)
            if roots[first.source] != roots[ranked[0].source]:
                move = move.inverse()
            hops = self.groups.hops(first.source, first.target)[ends].sum(axis=1)
            agrees = left & (misses(move.matrix) < _allowed_voxels(hops))
            agrees[index] = True
            left &= ~agrees
            agreeing = list(compress(ranked, agrees))
            log_odds = join_verdict.searches_log_odds([one.chance for one in agreeing], searches)
            placements.append(Placement(agreeing, log_odds))
        return placements

    def _compete(self, placements: list[Placement], as_they_lie: bool = False) -> list[Placement]:
        log_odds: list[float] = []
        for index, one in enumerate(placements):
            own = one.log_odds
            if index == 0 or own > max(0, *log_odds) - _OUT_OF_REACH:
                first = one.proposals[0]
                by_groups = self._group_log_odds(first, as_they_lie and index == 0)
                # Among the many pairs tried, one may fit by chance and meet no conflict.
                lone_pair = len(one.proposals) == 1 and first.of_pair
                own += min(by_groups, 0) if lone_pair else by_groups
            log_odds.append(own)
        rows = zip(placements, log_odds, join_verdict.chances(log_odds).tolist(), strict=True)
        return [Placement(one.proposals, own, chance) for one, own, chance in rows]

    def _group_log_odds(self, proposal: Proposal, as_they_lie: bool) -> float:
        poses, key = self.groups.poses, None if as_they_lie else proposal
        move = Sim3() if as_they_lie else self.groups.move_of(proposal)
        hops = self.groups.hops(proposal.source, proposal.target)
        own = proposal.source, proposal.target
        pairs = list(dict.fromkeys([own, *self._nearest_pairs(proposal, move)]))
        if len(pairs) == 1:
            return 0.0

        meetings = []
        for source, target in pairs:
            if (source, target, key) not in self._counted:
                transform = poses[target].inverse() @ move @ poses[source]
                slack = 1 + (hops[source] + hops[target]) / _DRIFT_HOPS
                meetings.append(Meeting(source, target, transform, float(slack)))
        for meeting, counted in zip(meetings, self._count(meetings), strict=True):
            self._counted[meeting.source, meeting.target, key] = counted

        apart = hops[np.array(pairs)].sum(axis=1)
        counts = np.array([self._counted[*pair, key] for pair in pairs])
        counts = counts / (1 + (apart[:, None] / _DRIFT_HOPS) ** 2)
        counts[apart >= _CONTACT_HOPS, 2:] = 0
        judged = Counts(*counts[0]) if proposal.of_pair else Counts()
        return join_verdict.group_log_odds(Counts(*counts.sum(axis=0)), judged, self._usual)

    def _nearest_pairs(self, proposal: Proposal, move: Sim3) -> list[tuple[int, int]]:
        sources, targets = map(self.groups.members, (proposal.source, proposal.target))
        distances = cdist(move.apply(self.centres(sources)), self.centres(targets))
        count = min(_MOST_MEETINGS, distances.size)
        nearest = np.sort(np.argpartition(distances.ravel(), count - 1)[:count])
        rows, columns = np.unravel_index(nearest, distances.shape)
        return list(zip(sources[rows].tolist(), targets[columns].tolist(), strict=True))

    def centres(self, scans: Array) -> Array:
        """In their group's frame."""
        poses = self.groups.poses
        return np.array([poses[scan].apply(self.spreads[scan].mean(axis=0)) for scan in scans])


def _allowed_voxels(hops: Array) -> Array:
    return SAME_POSE_VOXELS + _DRIFT_VOXELS * hops
