"""The verdict by shape: its arithmetic, and scenes on which a wrong pose looks good."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import regcli
from helpers import miss
from regcli.bench import scenes
from regcli.bench.scenes import World, camera, random_pose
from regcli.core.options import MIN_CONFIDENCE
from regcli.core.sim3 import Sim3, rotation_about
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.verdict import Evidence

GOOD = Evidence(votes=150, hits=0.4, consistency=0.95, overlap=0.5, free_space=0.1, has_view=1)
share = st.floats(0, 1)
evidence = st.tuples(st.floats(0, 2000), *[share] * 4).map(lambda row: Evidence(*row, has_view=1))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def align(request):
    return functools.partial(regcli.align, device=request.param, force=True)


def chance(*ranked):
    return verdict.chances(verdict.table_of(ranked))[0]


@given(st.lists(evidence, min_size=1, max_size=verdict.HYPOTHESES))
def test_chances_are_probabilities(ranked):
    chances = verdict.chances(verdict.table_of(ranked))
    assert (chances >= 0).all() and chances.sum() <= 1 + 1e-12


@given(evidence, st.floats(0.01, 0.5))
def test_conflicts_never_help_and_votes_never_harm(one, step):
    odds = verdict.log_odds(one)
    assert verdict.log_odds(one._replace(free_space=one.free_space + step)) < odds
    assert verdict.log_odds(one._replace(consistency=one.consistency - step)) < odds
    assert verdict.log_odds(one._replace(votes=one.votes + 100 * step)) > odds


def test_two_equal_poses_share_the_confidence_until_a_start_picks_one():
    assert chance(GOOD) > 0.99
    assert chance(GOOD, GOOD) == pytest.approx(0.5, abs=0.01)
    assert chance(GOOD._replace(prior=1), GOOD) > MIN_CONFIDENCE


def test_a_corner_that_fits_without_conflict_needs_its_votes():
    """The figures are those of two unrelated rooms."""
    corner = Evidence(15, 0.08, 0.94, 0.12, 0.07, has_view=1, stiffness=8.6, levels=3)
    walls = [Evidence(11, 0.19, 0.93, 0.25, 0.07, has_view=1, stiffness=0, levels=3)] * 7
    assert chance(corner, *walls) < MIN_CONFIDENCE < chance(corner._replace(votes=45), *walls)


def depth_frame(step, seed):
    """A point map whose depths are quantised, so that many rows do not change with a small step."""
    rays = camera()
    points, pose = World.random(0).scan((1 + step, 2 + step, 2.1), rays, noise=0.002, seed=seed)
    ranges = np.linalg.norm(points, axis=1, keepdims=True)
    return rays * np.round(ranges / 0.03) * 0.03, pose


def test_consecutive_frames_do_not_pass_for_unmoved(align):
    (source, here), (target, there) = depth_frame(0.015, 1), depth_frame(0, 0)
    result = align(source, target)
    assert result.ok and miss(result.transform, there.inverse() @ here, source) < 0.01


def test_a_camera_that_stood_still_gives_the_identity(align):
    (source, _), (target, _) = depth_frame(0, 1), depth_frame(0, 0)
    result = align(source, target)
    assert result.ok and miss(result.transform, Sim3(), source) < 0.002


def test_two_predictions_of_one_frame_are_pairs(align):
    first, second = (World.random(0).scan((1, 2, 2.1), camera(), seed=k)[0] for k in (0, 1))
    for scale in (1.0, 1.004, 1.02, 1.045, 1.1):
        result = align(first / scale, second)
        assert result.ok and result.pairing == "rows"
        assert result.scale == pytest.approx(scale, rel=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_cars_and_poles_beat_the_rings_on_open_ground(align, seed):
    source, target, truth = scenes.car_park_pair(seed)
    result = align(source, target)
    assert result.ok and miss(result.transform, truth, source) < 0.2


def test_a_bare_corridor_is_not_unmoved(align):
    result = align(*scenes.corridor_pair(0)[:2])
    assert result.code == "degenerate" and result.confidence < 0.2 and "--init" in result.reason


def test_repeated_bays_are_ambiguous_until_a_start_picks_one(align):
    source, target, truth = scenes.warehouse_pair(0)
    result = align(source, target)
    assert result.code == "ambiguous" and result.confidence < 0.5
    assert 0.02 < result.alternatives[0].confidence <= result.confidence
    assert miss(result.alternatives[0].transform, result.transform, source) > 1
    started = align(source, target, init=truth)
    assert started.ok and miss(started.transform, truth, source) < 0.1


def test_clutter_does_not_pass_for_surface(align):
    rng = np.random.default_rng(0)
    clouds = [scenes.room_pair(seed)[0] for seed in (0, 1)]
    low, high = np.vstack(clouds).min(axis=0), np.vstack(clouds).max(axis=0)
    cluttered = [
        np.vstack([p, rng.uniform(low, high, (15000 + k, 3))]) for k, p in enumerate(clouds)
    ]
    assert not align(*cluttered).ok
    assert not align(*cluttered, init="identity").ok


def test_a_symmetric_lattice_is_refused_although_every_point_meets_another(align):
    lattice = np.indices((9, 7, 5)).reshape(3, -1).T + 1.0
    shuffled = np.random.default_rng(0).permutation(lattice)
    assert not align(random_pose(0).apply(shuffled), lattice, pairing="none").ok


def test_a_mirrored_cloud_is_named(align):
    source, target, _ = scenes.room_pair(0)
    assert align(random_pose(0).apply(source * (-1, 1, 1)), target).code == "mirrored"


@pytest.mark.parametrize("degrees", [3, 9])
def test_yaw_only_names_a_tilt(align, degrees):
    source, target, _ = scenes.room_pair(2)
    tilt = Sim3(rotation=rotation_about([np.radians(degrees), 0, 0]))
    result = align(tilt.apply(source), target, yaw_only=True)
    assert f"tilt of {degrees} degrees" in " ".join([result.reason or "", *result.warnings])


def test_free_space_is_used_only_where_the_origin_is_a_viewpoint(align):
    source, target, truth = scenes.room_pair(0)
    assert align(source, target).evidence["free_space"] < 0.02
    away = Sim3(translation=np.array([5e5, 4e6, 100]))
    result = align(away.apply(source), away.apply(target))
    assert result.ok and result.evidence["free_space"] is None
    assert miss(away.inverse() @ result.transform @ away, truth, source) < 0.01


def test_min_confidence_moves_the_bar(align):
    source, target, _ = scenes.room_pair(0)
    strict = align(source, target, min_confidence=1)
    assert strict.code == "low_confidence" and MIN_CONFIDENCE < strict.confidence < 1
    assert align(*scenes.warehouse_pair(0)[:2], min_confidence=0.01).ok


@pytest.mark.parametrize("seed", [1, 101])
def test_sampling_patterns_do_not_choose_among_a_bare_rooms_symmetries(align, seed):
    source, target, _ = scenes.bare_room_pair(seed)
    result = align(random_pose(0, shift=0).apply(source), target)
    chances = [one.confidence for one in result.alternatives]
    assert result.code == "ambiguous" and chances == sorted(chances, reverse=True)


def test_a_flawless_rival_needs_no_votes():
    whole = Evidence(120, hits=0.9, consistency=0.99, overlap=0.9, free_space=0.05, has_view=1)
    assert chance(whole, whole._replace(votes=25)) == pytest.approx(0.5, abs=0.01)
    assert chance(whole, whole._replace(votes=25, consistency=0.9)) > 0.99


def test_a_pose_that_fits_as_well_further_along_is_refused():
    motion = verdict.Motion("shift", np.eye(7)[3], stiffness=5)
    ranking = verdict.Ranking(verdict.table_of([GOOD]), 0, None, None, [], from_start=False)
    assert verdict.judge(ranking, MIN_CONFIDENCE).refusal is None
    confidence, refusal = verdict.judge(replace(ranking, slid=verdict.Slid(motion, 1)), 0.75)
    assert confidence == pytest.approx(0.5, abs=0.01)
    assert refusal.code == "degenerate" and "a shift along (1, 0, 0)" in refusal.cause


def test_outlines_settle_a_roof_but_not_a_piece_of_it(align):
    source, target, truth = scenes.roof_pair(0)
    result = align(source, target)
    assert result.ok and miss(result.transform, truth, source) < 0.3
    assert "does not hold a shift" in result.warnings[0]
    along = truth.apply(source)[:, 0]
    assert not align(source[np.abs(along - along.mean()) < np.ptp(along) / 4], target).ok


def test_outlines_do_not_fix_a_roofs_scale(align):
    source, target, _ = scenes.roof_pair(1)
    assert not align(source[::3], target[::3], model="sim3", scale_range=(0.9, 1.1)).ok


def test_a_symmetric_roof_is_ambiguous(align):
    xy = np.random.default_rng(0).uniform((-15, -6), (15, 6), (9000, 2))
    roof = np.column_stack([xy + 300, -0.5 * np.abs(xy[:, 1])])
    assert align(random_pose(0).apply(roof[:4000]), roof[4000:]).code == "ambiguous"
