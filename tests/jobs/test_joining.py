"""Choosing and judging joins, with an oracle in place of the work on points."""

import numpy as np
import pytest

from regcli.bench import scenes
from regcli.core.errors import Refusal
from regcli.core.options import Options
from regcli.core.result import Alternative
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.jobs.merge import joint
from regcli.jobs.merge.links import Link, ScanCache, ScanSize, ScanSummary, Setup
from regcli.jobs.merge.multiway import MultiwayRegistration
from regcli.jobs.merge.plan import Plan
from regcli.jobs.merge.proposals import Answer, Counts, spread_of


def shift(x):
    return Sim3(translation=np.array([x, 0.0, 0.0]))


class Strip:
    """Scans are windows onto one strip, at `places`. Those up to `reach` apart find each other.

    `planted` maps a (source, target) to the (shift, chance) pairs that its search gives instead.
    With `views`, scans that a wrong pose brings together see through each other.
    """

    def __init__(self, places, reach=1, planted=(), views=True, in_groups=(), usual=5):
        self.places, self.reach, self.views = np.array(places), reach, views
        self.planted, self.in_groups = dict(planted), dict(in_groups)
        self.words = np.random.default_rng(0).normal(size=(20 * max(places) + 60, 8))
        self.usual = usual  # of 1000 points lie in free space under a right pose
        self.searches = 0

    def size(self, scan):
        return ScanSize(100, 1.0, 0.02, 0.02, None, (), "oracle", "cpu")

    def summarise(self, scan):
        sample = np.outer(np.linspace(0, 3, 30), [1, 0, 0])
        return ScanSummary(sample, 0.1, self.words[20 * self.places[scan] :][:60], voxel=0.02)

    def gap(self, source, target):
        return self.places[source] - self.places[target]

    def search(self, question):
        self.searches += 1
        pair = question.source[0][0], question.target[0][0]
        found = [(self.gap(*pair), 0.9995)] if abs(self.gap(*pair)) <= self.reach else []
        found = self.planted.get(pair, found)
        if len(question.source) + len(question.target) > 2:
            chance = self.in_groups.get(pair[0])
            found = [(self.gap(*pair), chance)] if chance else []
        best = max((chance for _, chance in found), default=0.0)
        refusal = None if best >= 0.75 else Refusal("no_match", "apart")
        return Answer([Alternative(shift(x), chance) for x, chance in found], best, refusal)

    def count_conflicts(self, meetings):
        def count(one):
            x = one.transform.translation[0]
            wrong = abs(x - self.gap(one.source, one.target)) > 0.1
            if abs(x) > 2.5 or not self.views:
                return Counts()
            # A wrong pose that a search proposes suits its own two scans.
            suits = (one.source, one.target) in self.planted
            return Counts(300 if wrong and not suits else self.usual * abs(x) ** 2, 1000)

        return [count(one) for one in meetings]

    def equations(self, queries):
        return [joint.Equations(np.zeros((8, 8)), Sim3(), Sim3(), 1.0, 1.0, []) for _ in queries]

    def register(self, attempt):
        if attempt.confidence is None:
            return Link(attempt, reason="apart")
        return Link(attempt, attempt.start, confidence=attempt.confidence, figures={"purity": 1})

    def merge(self):
        def map_scans(setup, method, items):
            assert method is getattr(ScanCache, method.__name__)
            return [getattr(self, method.__name__)(item) for item in items]

        plan = Plan([str(place) for place in self.places], Options(model="se3"), unordered=True)
        setup = Setup("", tuple(plan.paths), plan.hints, plan.options)
        merged = MultiwayRegistration(plan, setup, map_scans, Stages()).run()
        for group in merged.groups:
            found = [merged.group_poses[scan].translation[0] for scan in group]
            assert np.allclose(found, self.places[group] - self.places[group[0]])
        return merged


@pytest.mark.parametrize("related", [True, False])
def test_the_pairs_tried_grow_slowly(related):
    count = 60
    strip = Strip(np.random.default_rng(0).permutation(count), reach=2 if related else -1)
    merged = strip.merge()
    limit = (4 if related else 3 + np.ceil(np.log2(count))) * count
    assert len(merged.links) <= limit and strip.searches <= limit
    assert len(merged.groups) == (1 if related else count)


@pytest.mark.parametrize("chance", [0.98, 0.998])
def test_the_free_space_of_the_groups_refuses_a_pair_that_is_trusted_alone(chance):
    planted = {(3, 2): [(-1, chance)]}
    merged = Strip(range(6), planted=planted).merge()
    assert merged.groups == [[0, 1, 2], [3, 4, 5]]
    link = next(link for link in merged.links if link.attempt.source == 3 and link.confidence)
    assert (link.attempt.target, link.code, link.transform) == (2, "conflict", None)


def test_an_early_wrong_join_is_taken_back_once_the_groups_have_grown():
    strip = Strip(range(8), planted={(4, 3): [(-2, 0.9996)]})
    assert strip.merge().groups == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_groups_choose_between_a_pairs_alternatives():
    strip = Strip(range(6), planted={(3, 2): [(-1, 0.55), (1, 0.44)], (3, 1): [(2, 0.6)]})
    assert len(strip.merge().groups) == 1


def test_doubtful_pairs_that_agree_make_a_join_and_one_alone_does_not():
    one = {(3, 2): [(1, 0.7)]}
    assert len(Strip(range(6), planted=one).merge().groups) == 2
    assert len(Strip(range(6), planted=one | {(3, 1): [(2, 0.7)]}).merge().groups) == 1


def test_two_sure_places_for_one_scan_leave_it_out():
    planted = {(3, 2): [(1, 0.98)], (3, 1): [(-2, 0.98)]}
    assert Strip(range(4), planted=planted, views=False).merge().groups == [[0, 1, 2], [3]]


def test_conflicts_that_even_sure_pairs_show_break_no_group():
    assert len(Strip(range(8), usual=100, planted={(4, 3): [(1, 0.9)]}).merge().groups) == 1


def test_a_scan_that_fits_no_single_scan_is_found_in_the_merged_group():
    strip = Strip(range(5), planted={(4, 3): []}, in_groups={4: 0.9})
    assert len(strip.merge().groups) == 1


@pytest.mark.parametrize("seed", range(4))
def test_six_points_stand_for_a_sample_under_any_pose(seed):
    rng = np.random.default_rng(seed)
    sample = rng.normal(5, [1, 3, 0.2], (seed * 20 + 1, 3))
    pose, spread = scenes.random_pose(seed, 1.3), spread_of(sample)
    moves = [np.square(pose.apply(one) - one).sum(axis=1).mean() for one in (sample, spread)]
    assert moves[0] == pytest.approx(moves[1])
