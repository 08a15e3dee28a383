"""Paired rows say how sure they are, and warn of a warp."""

import numpy as np
import pytest

import regcli
from helpers import RIGID, TRUTH, miss, pair, scene
from regcli.core.errors import Refusal
from regcli.core.options import MIN_CONFIDENCE
from regcli.core.sim3 import Sim3

MOVED = Sim3(translation=np.full(3, 2.0)) @ TRUTH


def attempt(source, target, **options):
    return regcli.align(source, target, pairing="rows", force=True, **options)


def two_groups(moved, truth=TRUTH):
    source, target = pair(count=1000, truth=truth)
    target[:moved] += 2.0
    return source, target


def depth_map(warp=0.0, count=3000):
    rays = np.random.default_rng(0).uniform(-1, 1, (count, 2))
    points = np.c_[rays, np.ones(count)] * (5 + np.cos(4 * rays[:, :1]) * rays[:, 1:])
    return points, points * (1 + warp * (rays**2).sum(axis=1, keepdims=True))


def test_good_pairs_are_nearly_but_never_quite_certain():
    result = attempt(*pair(wrong=0.3))
    assert 0.999 < result.confidence < 1
    assert (result.code, result.alternatives) == (None, [])
    assert attempt(*pair(), min_confidence=1).code == "low_confidence"


@pytest.mark.parametrize("count", [3, 4, 5, 8])
@pytest.mark.parametrize("noise", [0.01, 0.3, 1.0])
def test_the_bar_divides_the_accepted_from_the_refused(count, noise):
    for seed in range(3):
        source, target = pair(seed, count, noise=noise)
        result = attempt(source, target)
        assert result.ok == (result.confidence >= MIN_CONFIDENCE)
        if result.confidence > 0:
            assert attempt(source, target, min_confidence=result.confidence).ok
            above = attempt(source, target, min_confidence=np.nextafter(result.confidence, 1))
            assert not above.ok and above.confidence == result.confidence


def test_a_second_group_is_the_alternative():
    source, target = two_groups(450)
    result = attempt(source, target)
    (other,) = result.alternatives
    assert result.ok and miss(other.transform, MOVED, source) < 0.01
    assert 0.001 < other.confidence == pytest.approx(1 - result.confidence)
    refused = attempt(source, target, min_confidence=0.99)
    assert refused.code == "low_confidence" and "second group" in refused.reason


@pytest.mark.parametrize(("model", "truth"), [("sim3", TRUTH), ("se3", RIGID)])
def test_equal_groups_are_an_even_bet_that_a_low_bar_takes(model, truth):
    result = attempt(*two_groups(500, truth), model=model)
    assert result.code == "ambiguous" and 0.2 < result.confidence < 0.55
    taken = attempt(*two_groups(500, truth), model=model, min_confidence=0.2)
    assert taken.ok and "confidence is only" in taken.warnings[0]


@pytest.mark.parametrize("count", [4, 6, 400])
@pytest.mark.parametrize("noise", [0.002, 0.2])
def test_no_bar_accepts_a_line_or_a_mirror_image(count, noise):
    source, target = pair(1, count, noise=noise)
    line = np.linspace(1, 20, count)[:, None] * (0.6, 0.64, 0.48)
    noisy_line = np.random.default_rng(0).normal(TRUTH.apply(line), noise)
    for clouds in ((source * (1, 1, -1), target), (line, noisy_line)):
        result = attempt(*clouds, min_confidence=0)
        assert (result.ok, result.confidence) == (False, 0)


def test_an_overruled_fit_loses_its_confidence():
    assert attempt(*pair()).refused(Refusal("unconfirmed", "")).confidence == 0


@pytest.mark.parametrize("bar", [-0.1, 1.01, 95, float("nan"), True, "high", None])
def test_the_bar_is_a_chance(bar):
    with pytest.raises(regcli.InputError, match="--min-confidence must be from 0 to 1"):
        attempt(*pair(), min_confidence=bar)


@pytest.mark.parametrize(("warp", "wrong"), [(0.03, 0), (0.1, 0), (0.1, 0.6), (0.25, 0), (0.5, 0)])
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_depth_warp_is_named_with_its_size(warp, wrong, unit):
    source, target = depth_map(warp)
    rng = np.random.default_rng(1)
    outliers = round(wrong * len(target))
    target[:outliers] = rng.permutation(target)[:outliers]
    result = attempt(source, unit * TRUTH.apply(rng.normal(target, 0.01)))
    assert result.ok and 0.2 * warp < result.evidence["warp"] < 0.6 * warp
    assert f"warp of about {result.evidence['warp']:.1%}" in result.warnings[-1]


@pytest.mark.parametrize("kind", ["bend", "stretch"])
def test_other_warps(kind):
    source = scene(np.random.default_rng(0))
    bent = source + 0.005 * source[:, :1] ** 2 * (0, 0, 1)
    target = bent if kind == "bend" else source * (1, 1.06, 1)
    assert "warp" in attempt(source, TRUTH.apply(target)).evidence


@pytest.mark.parametrize("count", [110, 3000])
def test_what_is_no_warp(count):
    rng = np.random.default_rng(0)
    points, _ = depth_map(count=count)
    wall = points * (1, 1, 0) + (0, 0, 5)
    rough_wall = wall + rng.normal(0, 0.1, (count, 1)) * (0, 0, 1)
    cases = [
        pair(count=count, noise=0.3, wrong=0.05),
        (points, points * (1 + 0.01 * rng.standard_t(2, (count, 1)))),
        (points, np.round(4 * TRUTH.apply(points)) / 4),
        (wall, rough_wall),
        (rough_wall, wall),
        (rough_wall, wall + rng.normal(0, 0.1, (count, 1)) * (0, 0, 1)),
    ]
    results = [attempt(*clouds) for clouds in cases]
    results.append(attempt(points, 1.04 * points, model="se3"))
    assert [result.ok and "warp" not in result.evidence for result in results] == [True] * 7
