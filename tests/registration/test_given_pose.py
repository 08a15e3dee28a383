"""`--init T --max-iters 0` measures T as it is."""

import numpy as np
import pytest
from scipy.spatial import KDTree

import regcli
from helpers import TRUTH, pair
from regcli.bench import scenes
from regcli.core.sim3 import Sim3


def shifted(transform, distance):
    return Sim3(translation=distance * np.ones(3) / np.sqrt(3)) @ transform


@pytest.mark.parametrize(
    "off, ok, warns", [(0, True, False), (0.03, True, True), (0.3, False, False)]
)
def test_by_shape(off, ok, warns):
    source, target, truth = scenes.room_pair(0)
    given = shifted(truth, off)
    result = regcli.align(source, target, init=given, max_iters=0, residuals=True, force=True)
    assert np.array_equal(result.matrix, given.matrix) and result.iterations == 0
    assert (result.ok, result.pairing) == (ok, "none")
    assert any("from the best fit" in warning for warning in result.warnings) == warns
    assert result.confidence > 0.9 if ok else (result.code, result.confidence) == ("bad_start", 0)
    assert result.evidence["from_best_fit"] == pytest.approx(off, abs=0.005)

    nearest, _ = KDTree(target).query(given.apply(source))
    within = nearest <= result.settings["max_distance"]
    assert result.fitness == pytest.approx(within.mean(), abs=1e-3)
    measured = np.isfinite(result.point_residuals)
    np.testing.assert_allclose(result.point_residuals[measured], nearest[measured], atol=1e-5)


@pytest.mark.parametrize("off, ok", [(0, True), (0.004, True), (0.1, False), (50, False)])
def test_by_rows(off, ok):
    source, target = pair(wrong=0.2)
    given = shifted(TRUTH, off)
    result = regcli.align(source, target, init=given, max_iters=0, residuals=True, force=True)
    assert np.array_equal(result.matrix, given.matrix) and result.iterations == 0
    assert result.pairing == "rows" and result.code == (None if ok else "bad_start")
    assert result.evidence["from_best_fit"] == pytest.approx(off, abs=0.001)
    distances = np.linalg.norm(given.apply(source) - target, axis=1)
    np.testing.assert_allclose(result.point_residuals, distances, rtol=1e-5, atol=1e-6)


def test_a_transform_outside_the_model_is_not_bent_into_it():
    source, target, truth = scenes.room_pair(0)
    given = Sim3(1.2) @ truth
    result = regcli.align(source, target, init=given, max_iters=0, model="se3", force=True)
    assert result.scale == given.scale and not result.ok


def test_a_rounded_transform_of_exact_pairs_is_trusted():
    source, target = pair(noise=0)
    assert regcli.align(source, target, init=TRUTH.matrix.round(4), max_iters=0).ok
