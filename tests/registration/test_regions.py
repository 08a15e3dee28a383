"""`align --crop` and `--range`."""

import json

import numpy as np
import pytest

import regcli
from helpers import RIGID, TRUTH, miss, pair
from regcli.bench import scenes
from regcli.core.sim3 import Sim3

INF = np.inf


@pytest.mark.parametrize("pairing", ["auto", "rows"])
def test_rows_keep_their_partners_weights_and_residuals(tmp_path, pairing):
    source, target = pair(count=900)
    inside = (np.linalg.norm(source, axis=1) <= 12) & (np.linalg.norm(target, axis=1) <= 12)
    weights = np.arange(900) % 5 if pairing == "rows" else None
    flags = {"weights": weights, "residuals": True, "pairing": pairing}
    result = regcli.align(source, target, range=(0, 12), aligned=tmp_path / "a.npy", **flags)

    used = inside if weights is None else inside & (weights > 0)
    assert result.pairing == "rows" and result.pairs == used.sum()
    assert result.dropped["filtered"] == (~inside).sum() > 100 and not result.dropped["non_finite"]
    assert miss(result.transform, TRUTH, source) < 0.005
    distances = np.linalg.norm(result.transform.apply(source) - target, axis=1)
    np.testing.assert_allclose(result.point_residuals, np.where(used, distances, np.nan), atol=1e-6)
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), result.transform.apply(source))


def test_by_shape_the_result_is_that_of_the_cropped_clouds(tmp_path):
    source, target, _ = scenes.room_pair(0)
    near = [np.linalg.norm(points, axis=1) <= 5 for points in (source, target)]
    flags = {"pairing": "none", "residuals": True}
    cropped = regcli.align(source[near[0]], target[near[1]], **flags)
    result = regcli.align(source, target, range=(0, 5), report=tmp_path / "r.json", **flags)
    assert np.array_equal(result.matrix, cropped.matrix) and result.fitness == cropped.fitness
    assert np.array_equal(result.point_residuals[near[0]], cropped.point_residuals, equal_nan=True)
    assert np.isnan(result.point_residuals[~near[0]]).all()
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["dropped"]["filtered"] == (~near[0]).sum() > 0
    assert report["settings"]["range"] == [0, 5]


def test_control_points_keep_their_names():
    source, target = pair(count=12, truth=Sim3(translation=np.array([0.1, 0, 0])))
    names = np.array([f"P{row}" for row in range(12)])
    source[3, 2] = 50
    result = regcli.align(
        regcli.Cloud(source, {"name": names}),
        regcli.Cloud(target[::-1], {"name": names[::-1]}),
        crop=(-INF, -INF, -INF, INF, INF, 20),
    )
    assert [point.name for point in result.control_points if point.status != "inlier"] == ["P3"]
    assert result.control_points[3].status == "unused" and result.dropped["filtered"] == 1


def test_a_face_counts_for_its_part_within_the_box():
    corners = np.array([[0, 0, 0], [9, 0, 0], [0, 7, 0], [0, 0, 5.0]])
    faces = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2]])
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.ones(3), 9000)
    scan = np.einsum("nc,nci->ni", shares, corners[faces[rng.integers(0, 3, 9000)]])
    mesh = regcli.Cloud(corners, faces=faces)
    result = regcli.align(scan + 0.02, mesh, range=(0.5, 4), init="identity")
    assert np.abs(result.translation + 0.02).max() < 0.005


def test_a_region_without_points_or_pairs_is_named():
    source, target = pair(truth=RIGID)
    with pytest.raises(regcli.InputError, match="the target: no point is left after --range"):
        regcli.align(source, target + 100, range=(0, 20))
    source[:200] += 100
    target[200:] += 100
    with pytest.raises(regcli.InputError, match="no pair has both its points within --range"):
        regcli.align(source, target, range=(0, 50), pairing="rows")
