"""`regcli transform`, and matrices that other programs have rounded."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import regcli
from helpers import RIGID, TRUTH, miss, scene
from regcli.core.sim3 import Sim3, rotation_about
from regcli.io import transforms
from surface import run_here

SURVEY = scene(np.random.default_rng(0)) + np.array([500000, 5400000, 300])
OTHER = Sim3(0.5, rotation_about([1.0, 0.3, -0.2]), np.array([-1.0, 0.0, 9.0]))


def rounded(vector=(0.002, -0.001, 0.6), decimals=6):
    """A turn about the survey's first point, with the shift that suits its rounded numbers."""
    matrix = Sim3(rotation=rotation_about(vector)).matrix.round(decimals)
    matrix[:3, 3] = SURVEY[0] - matrix[:3, :3] @ SURVEY[0] + [1, 2, 0]
    return matrix


def by(matrix, points):
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def printed(*arguments):
    run = run_here("transform", *arguments)
    assert run.returncode == 0, run.stderr
    return np.loadtxt(run.stdout.splitlines())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_bytes(transforms.encode(TRUTH, "json"))
    (tmp_path / "b.colmap").write_bytes(transforms.encode(OTHER, "colmap"))
    np.savetxt("six.txt", rounded())
    np.save("survey.npy", SURVEY)


def test_apply_moves_by_the_matrix_as_written():
    assert run_here("apply", "six.txt", "survey.npy", "moved.npy").returncode == 0
    np.testing.assert_allclose(np.load("moved.npy"), by(rounded(), SURVEY), rtol=0, atol=1e-7)
    assert run_here("apply", "six.txt", "moved.npy", "back.npy", "--inverse").returncode == 0
    np.testing.assert_allclose(np.load("back.npy"), SURVEY, rtol=0, atol=1e-7)


@given(st.tuples(*[st.floats(-3, 3)] * 3), st.integers(3, 12))
def test_rounding_survives_products_and_inverses(vector, decimals):
    matrix = rounded(vector, decimals)
    typed = Sim3.as_written(matrix)
    chain = RIGID @ typed @ typed.inverse() @ typed
    due = RIGID.apply(by(matrix, SURVEY))
    np.testing.assert_allclose(chain.apply(SURVEY), due, rtol=0, atol=1e-6)
    np.testing.assert_allclose(chain.rotation @ chain.rotation.T, np.eye(3), atol=1e-14)
    assert miss(typed.exact_at(SURVEY[0]), typed, SURVEY) < 50 * 10.0**-decimals + 1e-6


@pytest.mark.parametrize("pairing", ["rows", "none"])
def test_a_rounded_start_is_right_at_map_coordinates(pairing):
    np.savetxt("four.txt", matrix := rounded(decimals=4))
    truth = Sim3.as_written(matrix).exact_at(SURVEY[0])
    result = regcli.align(
        SURVEY, truth.apply(SURVEY), init="four.txt", pairing=pairing, device="cpu", force=True
    )
    assert miss(result.transform, truth, SURVEY) < 1e-3


def test_the_order_the_inverse_and_the_forms():
    due = OTHER.matrix @ TRUTH.matrix
    np.testing.assert_allclose(printed("a.json", "b.colmap"), due, atol=1e-12)
    inverse = printed("a.json", "b.colmap", "--inverse", "-o", "out.npy")
    np.testing.assert_allclose(inverse, np.linalg.inv(due), atol=1e-12)
    np.testing.assert_array_equal(np.load("out.npy"), inverse)
    np.testing.assert_array_equal(printed("six.txt", "--format", "pdal"), rounded().ravel())
    assert json.loads(run_here("transform", "a.json", "--json").stdout)["scale"] == 1.25
    assert "rounded" in run_here("transform", "six.txt", "--format", "colmap").stderr


def test_nerfstudios_scale_follows_its_matrix(tmp_path):
    content = {"transform": RIGID.matrix[:3].tolist(), "scale": 0.25}
    (tmp_path / "dataparser_transforms.json").write_text(json.dumps(content))
    due = np.diag([0.25, 0.25, 0.25, 1]) @ RIGID.matrix
    np.testing.assert_allclose(printed("dataparser_transforms.json"), due, atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.json", "-o", "a.json"], "also an input"),
        (["-", "-"], "only one"),
        (["a.json", "-o", "out.ply"], "regcli apply"),
        (["survey.npy"], "4x4"),
    ],
)
def test_bad_usage_is_named(arguments, words):
    run = run_here("transform", *arguments)
    assert (run.returncode, run.stdout) == (2, "") and words in run.stderr
