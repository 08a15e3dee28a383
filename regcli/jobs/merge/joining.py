"""Joining scans that come with no order and no poses.

The surest joins are made first, so that a doubtful one is judged by groups as large as they get.
Then what is left is searched for in the merged groups, and every join is reviewed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import lengths
from regcli.core.errors import Refusal
from regcli.core.result import Alternative
from regcli.core.sim3 import Sim3
from regcli.jobs.merge import joint, retrieval
from regcli.jobs.merge.groups import Groups, Proposal
from regcli.jobs.merge.links import Attempt, Link, ScanSummary
from regcli.jobs.merge.partners import Partners
from regcli.jobs.merge.placements import Judge
from regcli.jobs.merge.proposals import Answer, Members, Question, spread_of
from regcli.jobs.merge.work import Work

_EARLY_BARS = 0.999, 0.99  # the confidences needed while pairs are still being tried
_LATE_BAR = 0.9
_CHALLENGE_BAR = 0.99  # by the searches alone
_LOOP_CHANCE = 0.1  # of a proposal that is worth trying as a loop, if the groups agree with it
_PATIENCE = 3  # rounds of pairs without a join, after which the merged groups are searched
_PARTNER_GROUPS = 3  # that a group is searched for in
_MOST_MEMBERS = 64  # of a merged cloud
_GROWTH = 1.3  # two groups are searched again if the product of their sizes grew by this factor
_TIGHTENING = joint.Pass(False, 500, 4, 3.0), joint.Pass(False, 1000, 2, 1.0)
_CONTRADICTED = Refusal("conflict", "the other scans contradict it, or fit elsewhere as well")


class Joined(NamedTuple):
    accepted: list[Attempt]  # to be refined
    loops: list[Attempt]  # from doubtful poses that agree with the groups
    refused: list[Link]  # the other pairs that were searched
    described: int  # sets of descriptors that were computed


class Joiner:
    def __init__(
        self,
        groups: Groups,
        partners: Partners,
        summaries: Sequence[ScanSummary],
        work: Work,
        min_confidence: float,
    ) -> None:
        self.groups = groups
        self.partners = partners
        self.summaries = summaries
        self.work = work
        self.min_confidence = min_confidence
        spreads = [spread_of(summary.sample) for summary in summaries]
        self.judge = Judge(groups, spreads, [summary.voxel for summary in summaries], work.count)
        self.usable = np.array([len(summary.sample) > 0 for summary in summaries])
        self.proposals: list[Proposal] = []
        self.answers: dict[tuple[int, int], Answer] = {}
        self.confidences: dict[Proposal, float] = {}  # of the joins
        self.described = 0
        self._unsearched = partners.untried.copy()  # pairs that no thorough search has seen
        self._searched_sizes: dict[tuple[int, int], int] = {}  # by the groups' roots

    def run(self) -> Joined:
        while True:
            self._search_pairs()
            self._settle()
            if self._search_groups() and self._accept(*_EARLY_BARS):
                continue
            joined = self._accept(_LATE_BAR) or self._accept(self.min_confidence)
            if not (joined or self._challenge()):
                return self._result()

    def _search_pairs(self) -> None:
        idle_rounds = 0
        while idle_rounds < _PATIENCE and (pairs := self.partners.next_pairs(self.groups.roots)):
            self._ask([Question([(s, Sim3())], [(t, Sim3())], False) for s, t in pairs])
            idle_rounds = 0 if self._accept(*_EARLY_BARS) else idle_rounds + 1

    def _search_groups(self) -> bool:
        """Searches for each group in the larger ones that look most like it, if there are any."""
        roots, scores = self.groups.roots, self.partners.scores
        sizes = np.bincount(roots, minlength=len(roots))
        ranks = np.empty(len(roots), int)
        ranks[np.argsort(-sizes, kind="stable")] = np.arange(len(roots))
        questions = []
        for root in np.unique(roots[self.usable]).tolist():
            members = self.groups.members(root)
            larger = np.flatnonzero(self.usable & (ranks[roots] < ranks[root]))
            likeness = scores[np.ix_(members, larger)]
            order = np.argsort(-likeness.max(axis=0), kind="stable")
            _, firsts = np.unique(roots[larger[order]], return_index=True)
            for column in order[np.sort(firsts)[:_PARTNER_GROUPS]]:
                scan, partner = int(members[likeness[:, column].argmax()]), int(larger[column])
                key, size = (root, int(roots[partner])), sizes[root] * sizes[roots[partner]]
                new = size > 1 or self._unsearched[scan, partner]
                if new and size >= _GROWTH * self._searched_sizes.get(key, 0):
                    self._searched_sizes[key] = size
                    questions.append(Question(self._around(scan), self._around(partner), True))
        self._ask(questions)
        return bool(questions)

    def _around(self, scan: int) -> Members:
        """The scan, and the members of its group that lie nearest."""
        members = self.groups.members(scan)
        others = members[members != scan]
        centres = self.judge.centres(np.append(scan, others))
        nearest = others[np.argsort(lengths(centres[1:] - centres[0]), kind="stable")]
        chosen = nearest[: _MOST_MEMBERS - 1].tolist()
        return [(scan, Sim3()), *((other, self.groups.relative(other, scan)) for other in chosen)]

    def _ask(self, questions: list[Question]) -> None:
        new = []
        for question, answer in zip(questions, self.work.search(questions), strict=True):
            pair = question.source[0][0], question.target[0][0]
            if len(question.source) + len(question.target) > 2:
                found = [self._anchored(question, pose) for pose in answer.poses]
            else:
                found = [Proposal(*pair, pose.transform, pose.confidence) for pose in answer.poses]
                if pair in self.answers:  # the thorough search includes the quick one
                    self.proposals = [p for p in self.proposals if (p.source, p.target) != pair]
                self.answers[pair] = answer
            new += found
            self.described += answer.described
        self.proposals += new
        self.judge.calibrate([one for one in new if one.of_pair and one.chance >= _EARLY_BARS[-1]])

    def _anchored(self, question: Question, found: Alternative) -> Proposal:
        """A pose between two merged clouds, as one between the scans that then overlap most."""
        sources = [(scan, found.transform @ pose) for scan, pose in question.source]
        members = [*sources, *question.target]
        poses, summaries = [pose for _, pose in members], [self.summaries[k] for k, _ in members]
        overlaps = retrieval.predicted_overlaps(poses, summaries)[: len(sources), len(sources) :]
        row, column = divmod(int(overlaps.argmax()), len(question.target))
        (source, source_pose), (target, target_pose) = sources[row], question.target[column]
        between = target_pose.inverse() @ source_pose
        if source < target:
            source, target, between = target, source, between.inverse()
        return Proposal(source, target, between, found.confidence, of_pair=False)

    def _between(self, one: int, other: int) -> list[Proposal]:
        """The proposals between the groups of these scans."""
        roots = self.groups.roots.tolist()
        wanted = {roots[one], roots[other]}
        return [p for p in self.proposals if {roots[p.source], roots[p.target]} == wanted]

    def _accept(self, *bars: float) -> bool:
        """Makes the joins that reach each bar in turn, and says whether there were any."""
        before = len(self.groups.joins)
        for bar in bars:
            while self._accept_at(max(bar, self.min_confidence)):
                pass
        return len(self.groups.joins) > before

    def _accept_at(self, bar: float) -> bool:
        joined = False
        for proposals in self._between_groups():
            if placement := self.judge.best(proposals, bar):
                self.groups.join(placement.proposals[0])
                joined = True
        return joined

    def _challenge(self) -> bool:
        """Makes one sure join that the groups contradict, if there is any.

        The fault may lie in an earlier join, and the review takes back whichever is less likely.
        """
        for proposals in self._between_groups():
            if placement := self.judge.best_by_searches(proposals, _CHALLENGE_BAR):
                self.groups.join(placement.proposals[0])
                return True
        return False

    def _between_groups(self) -> Iterator[list[Proposal]]:
        """The proposals of each two groups that are still apart, the likeliest first."""
        leads: dict[frozenset[int], Proposal] = {}
        for one in sorted(self.proposals, key=lambda one: -one.chance):
            leads.setdefault(frozenset(self.groups.roots[[one.source, one.target]].tolist()), one)
        for lead in leads.values():
            if self.groups.roots[lead.source] != self.groups.roots[lead.target]:
                yield self._between(lead.source, lead.target)

    def _settle(self) -> None:
        """Takes back the joins that the grown groups contradict, the least likely first."""
        if all(join in self.confidences for join in self.groups.joins):
            return
        self.groups.poses = self.work.refine(self.groups, _TIGHTENING)
        self.judge.forget()
        while self.groups.joins:
            reviews = {}
            for join in list(self.groups.joins):
                self.groups.cut(join)
                others = [p for p in self._between(join.source, join.target) if p is not join]
                reviews[join] = self.judge.review(join, others)
                self.groups.restore(join)
            self.confidences = {join: review.confidence for join, review in reviews.items()}
            worst = min(reviews, key=self.confidences.__getitem__)
            if self.confidences[worst] >= self.min_confidence:
                return
            self.groups.cut(worst)
            self.proposals = [p for p in self.proposals if p not in reviews[worst].proposals]

    def _result(self) -> Joined:
        """The joins, and the pairs that are trusted alone and agree with them."""
        accepted = {
            (one.source, one.target): (one.transform, one.chance)
            for one in self.proposals
            if one.of_pair and one.chance >= self.min_confidence and self.judge.holds(one)
        }
        for join in self.groups.joins:
            pair = join.source, join.target
            accepted[pair] = self.groups.relative(*pair), self.confidences[join]
        attempts = [
            Attempt(*pair, "bridge", start, may_slide=True, confidence=confidence)
            for pair, (start, confidence) in accepted.items()
        ]
        refused = []
        for pair, answer in self.answers.items():
            if pair not in accepted:
                why = answer.refusal or _CONTRADICTED
                attempt = Attempt(*pair, "bridge")
                refused.append(Link(attempt, None, why.cause, why.code, answer.confidence))
        loops = [
            Attempt(one.source, one.target, "loop", one.transform)
            for one in self.proposals
            if one.chance >= _LOOP_CHANCE and self.judge.holds(one)
        ]
        return Joined(attempts, loops, refused, self.described)
