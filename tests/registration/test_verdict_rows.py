"""Paired rows that have no trustworthy answer are refused, with the cause."""

import numpy as np
import pytest

import regcli
from helpers import RIGID, TRUTH, miss, pair, scene
from regcli.core.sim3 import Sim3


def refusal(source, target, **options):
    with pytest.raises(regcli.AlignmentError) as caught:
        regcli.align(source, target, pairing="rows", **options)
    assert caught.value.result.transform is None
    return str(caught.value)


@pytest.mark.parametrize(("dtype", "noise"), [("f8", 0), ("f4", 0), ("f8", 0.002)])
@pytest.mark.parametrize("count", [5, 400, 20_000])
def test_collinear(dtype, noise, count):
    line = np.linspace(1, 20, count)[:, None] * (0.6, 0.64, 0.48)
    source, target = np.random.default_rng(0).normal([line, TRUTH.apply(line)], noise).astype(dtype)
    assert "collinear" in refusal(source, target)


def test_a_few_points_off_the_line_are_enough():
    source = pair(count=1000)[0]
    source[:985, 1:] = 0
    noisy = np.random.default_rng(0).normal([source, TRUTH.apply(source)], 0.002)
    assert miss(regcli.align(*noisy, pairing="rows").transform, TRUTH, source) < 0.01


def test_a_vertical_line_has_no_yaw():
    line = np.linspace(1, 9, 30)[:, None] * (0, 0, 1)
    assert "up axis" in refusal(line, line + 1, yaw_only=True)


def test_coincident_and_too_few():
    source, target = pair()
    assert "all points coincide in the target" in refusal(source, np.ones_like(target))
    assert "all points coincide in the source" in refusal(np.ones_like(source), target)
    assert "fewer than 3 pairs" in refusal(source[:2], target[:2])
    assert "400 no return" in refusal(source * 0, target)
    assert "fewer than 3 pairs" in refusal(source[[0, 1] * 9], target[[0, 1] * 9])


@pytest.mark.parametrize(
    ("count", "wrong", "flat_rows"), [(4, 0, 0), (400, 0, 0), (400, 0.5, 0), (3000, 0, 2800)]
)
def test_mirrored(count, wrong, flat_rows):
    source, target = pair(1, count, wrong)
    source[:flat_rows, 2] = 0
    target[:flat_rows] = TRUTH.apply(source[:flat_rows])
    assert "mirrored" in refusal(source * (1, 1, -1), target)


@pytest.mark.parametrize("count", [4, 6, 12, 400])
@pytest.mark.parametrize("seed", range(4))
def test_unrelated_rows(count, seed):
    rng = np.random.default_rng(seed)
    assert "rows do not correspond" in refusal(scene(rng, count), scene(rng, count))


@pytest.mark.parametrize("count", [3000, 20000])
def test_separately_sorted_clouds(count):
    a, b = (points[points[:, 0].argsort()] for points in (pair(1, count)[0], pair(10, count)[0]))
    assert "rows do not correspond" in refusal(a, b)


def test_a_shuffled_grid_has_only_chance_coincidences():
    grid = np.mgrid[1:7, 1:7, 1:5].reshape(3, -1).T
    for seed in range(6):
        assert "rows do not correspond" in refusal(
            grid, np.random.default_rng(seed).permutation(grid)
        )


def test_two_equal_groups_are_ambiguous_until_a_start_chooses():
    source, target = pair(count=1000)
    target[:500] += 2.0
    assert "ambiguous" in refusal(source, target)
    for truth in (TRUTH, Sim3(translation=np.full(3, 2.0)) @ TRUTH):
        assert (
            miss(regcli.align(source, target, pairing="rows", init=truth).transform, truth, source)
            < 0.002
        )


def test_a_model_that_is_too_narrow_names_the_flag():
    source, target = pair()
    assert "scale of 1000" in refusal(source, pair(truth=Sim3(1000.0))[1], model="se3").replace(
        "1e+03", "1000"
    )
    near = regcli.align(*pair(truth=RIGID @ Sim3(1.02)), pairing="rows", model="se3")
    assert "--model sim3" in near.warnings[0]
    assert "--yaw-only" in str(
        vars(regcli.align(source, target, pairing="rows", yaw_only=True, force=True))
    )


def test_settings_that_miss_the_answer_are_not_passed_off_as_success():
    source, target = pair(wrong=0.1)
    assert "these settings" in regcli.align(source, target, pairing="rows", loss="l2").warnings[0]
    target[:4] *= 1e4
    assert "these settings" in refusal(source, target, loss="l2")
    assert "raise --delta" in refusal(source, target, init="identity", loss="tukey", delta=1e-3)


def test_force_returns_the_untrusted_transform():
    source, target = pair()
    result = regcli.align(source * (1, 1, -1), target, pairing="rows", force=True)
    assert (result.ok, result.status) == (False, "failed")
    assert np.linalg.det(result.rotation) == pytest.approx(1)
