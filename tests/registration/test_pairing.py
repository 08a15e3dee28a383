"""The choice between rows and shapes, and rows that are mostly wrong."""

import numpy as np
import pytest

import regcli
from helpers import RIGID, TRUTH, miss, pair
from regcli.backends.unpaired.cpu import NumbaScans
from regcli.bench.scenes import World, camera, lidar, room_pair, terrain
from regcli.core.stages import Stages
from regcli.registration.unpaired.correspondences import Correspondences
from regcli.registration.unpaired.pyramid import Level, Scan

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_equal_counts_prove_nothing():
    source, target, truth = room_pair(0)
    result = regcli.align(source, np.random.default_rng(0).permutation(target)[1:])
    assert (result.pairing, result.model) == ("none", "se3") and miss(
        result.transform, truth, source
    ) < 0.01


@pytest.mark.parametrize("rays", [camera(), lidar()], ids=["camera", "lidar"])
@pytest.mark.parametrize("step", [0.04, 0.4])
def test_two_sweeps_of_one_sensor_are_not_pairs(rays, step):
    source, here = World.random(0).scan((1 + step, 2 + step, 2.1), rays, step / 4, seed=1)
    target, there = World.random(0).scan((1, 2, 2.1), rays)
    result = regcli.align(source, target)
    assert (
        result.pairing == "none" and miss(result.transform, there.inverse() @ here, source) < 0.01
    )


def test_noisy_and_drifting_pairs_stay_pairs():
    first, second = (World.random(0).scan((1, 2, 2.1), camera(), seed=seed)[0] for seed in (0, 1))
    for source in (first, TRUTH.apply(first + 0.03 * np.sin(first[:, ::-1]))):
        assert regcli.align(source, second).pairing == "rows"


def test_a_refusal_tells_of_both_attempts():
    with pytest.raises(
        regcli.AlignmentError, match=r"rows do not correspond, and by shape, .*unrelated"
    ):
        regcli.align(room_pair(0)[1], 8 * terrain(19200, 0))


@pytest.mark.parametrize("options", [{"weights": np.ones(400)}, {"init": "lsq"}])
def test_flags_that_need_rows(options):
    source, target = pair()
    with pytest.raises(regcli.InputError, match="is for paired rows"):
        regcli.align(source, target, pairing="none", **options)
    with pytest.raises(regcli.InputError, match=r"different numbers of rows.*drop --"):
        regcli.align(source, target[1:], **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("model", "truth"), [("se3", RIGID), ("sim3", TRUTH)])
@pytest.mark.parametrize("pairing", ["rows", "auto"])
def test_one_right_row_in_a_hundred(device, model, truth, pairing):
    source, target = pair(count=6000, wrong=0.99, truth=truth)
    result = regcli.align(source, target, pairing=pairing, model=model, device=device)
    assert result.pairing == "rows" and miss(result.transform, truth, source) < 0.01


@pytest.mark.parametrize("device", DEVICES)
def test_no_right_row_at_all(device):
    with pytest.raises(regcli.AlignmentError, match="do not correspond"):
        regcli.align(*pair(count=6000, wrong=1.0), pairing="rows", device=device)


def feature_matches(source, target):
    a, b = Scan(NumbaScans(), source), Scan(NumbaScans(), target)
    level = Level.of(a, b, a.unit / b.unit, 3000)
    table = Correspondences(level, np.random.default_rng(0), Stages()).table.T
    return a.to_world.apply(table[:, :3]), b.to_world.apply(table[:, 6:9])


def test_feature_matches_solve_and_patches_of_wrong_ones_do_not():
    source, target, truth = room_pair(0)
    assert (
        miss(
            regcli.align(*feature_matches(source, target), pairing="rows", model="se3").transform,
            truth,
            source,
        )
        < 0.1
    )
    for seed in range(3):
        with pytest.raises(regcli.AlignmentError):
            regcli.align(
                *feature_matches(terrain(9000, 0), terrain(9000, 1, (2, seed))),
                pairing="rows",
                model="se3",
            )
