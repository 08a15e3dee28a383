"""The work on whole groups, as tasks for the processes that hold the scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli.jobs.merge import joint, retrieval
from regcli.jobs.merge.groups import Groups
from regcli.jobs.merge.links import ScanCache, ScanSummary, Setup
from regcli.jobs.merge.proposals import Answer, Counts, Meeting, Question
from regcli.jobs.merge.workers import MapScans

T = TypeVar("T")
R = TypeVar("R")

_PAIRS_PER_TASK = 32  # where a pair takes a millisecond or so
_REFINED_PARTNERS = 6  # per scan, beside those that it is linked to
_LEAST_OVERLAP = 0.3


@dataclass(frozen=True)
class Work:
    setup: Setup
    map_scans: MapScans
    summaries: Sequence[ScanSummary]

    def search(self, questions: Sequence[Question]) -> list[Answer]:
        return self.map_scans(self.setup, ScanCache.search, questions)

    def count(self, meetings: Sequence[Meeting]) -> list[Counts]:
        return self._in_tasks(ScanCache.count_conflicts, meetings)

    def refine(
        self, groups: Groups, passes: Sequence[joint.Pass], allowed: Array | None = None
    ) -> list[Sim3]:
        """Joint refinement on the linked pairs, and on each scan's most overlapping partners.

        `allowed` is an (n, n) mask of those.
        """
        pairs = set(groups.pairs)
        for root in np.unique(groups.roots).tolist():
            members = groups.members(root)
            poses = [groups.poses[scan] for scan in members]
            overlaps = retrieval.predicted_overlaps(poses, [self.summaries[k] for k in members])
            if allowed is not None:
                overlaps *= allowed[np.ix_(members, members)]
            for scan, shares in zip(members.tolist(), overlaps, strict=True):
                best = np.argsort(-shares, kind="stable")[:_REFINED_PARTNERS]
                others = members[best[shares[best] >= _LEAST_OVERLAP]].tolist()
                pairs |= {(max(scan, other), min(scan, other)) for other in others}
        measure = partial(self._in_tasks, ScanCache.equations)
        scaled = not self.setup.options.transforms.holds_scale
        return joint.adjust(groups.poses, sorted(pairs), measure, scaled, passes)

    def _in_tasks(
        self, method: Callable[[ScanCache, Sequence[T]], list[R]], items: Sequence[T]
    ) -> list[R]:
        tasks = [items[k : k + _PAIRS_PER_TASK] for k in range(0, len(items), _PAIRS_PER_TASK)]
        return [result for task in self.map_scans(self.setup, method, tasks) for result in task]
