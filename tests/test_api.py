"""`regcli.merge`, `regcli.traj` and `regcli.write_cloud`."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import regcli
from helpers import RIGID, SAMPLES, TRUTH, miss, scene
from regcli import AlignmentError, Cloud, InputError, Sim3
from regcli.bench import scenes

ESTIMATE, REFERENCE = SAMPLES / "traj_estimate.txt", SAMPLES / "traj_reference.txt"


def test_names_load_on_first_use():
    code = (
        "import sys, regcli; assert 'numpy' not in sys.modules; regcli.align; "
        "assert not {'regcli.jobs.merge', 'regcli.jobs.traj', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(regcli, name).__doc__ for name in regcli.__all__ if name.islower())


def test_merge_takes_paths_arrays_and_poses(tmp_path):
    source, target, truth = scenes.room_pair(0)
    regcli.write_cloud(tmp_path / "a.ply", Cloud(target, {"heat": np.zeros(len(target), "f4")}))
    scans = [tmp_path / "a.ply", Cloud(source, {"heat": np.ones(len(source), "f4")})]
    result = regcli.merge(scans, tmp_path / "out", poses=[Sim3(), truth], range=(0, 5))
    assert result.ok and miss(result.poses[1], truth, source) < 0.02
    assert np.array_equal(result.matrices, np.load(tmp_path / "out/poses.npy"))
    merged = regcli.read_cloud(result.report["files"]["cloud"])
    assert merged.fields["heat"].sum() == (np.linalg.norm(source, axis=1) <= 5).sum()


def test_merge_raises_as_align_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scans = np.random.default_rng(0).normal(size=(2, 300, 3))
    with pytest.raises(AlignmentError) as refusal:
        regcli.merge(scans)
    assert refusal.value.result.code and str(refusal.value) == refusal.value.result.reason
    forced = regcli.merge(scans, force=True)
    assert not forced.ok and forced.poses[1] is None and np.isnan(forced.matrices[1]).all()
    assert forced.report["files"] == {} and not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="two scans or more"):
        regcli.merge(scans[0])
    with pytest.raises(InputError, match="--loops"):
        regcli.merge(scans, loops=-1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'loss'"):
        regcli.merge(scans, loss="l2")


def test_traj_gives_arrays_the_figures_of_files(tmp_path):
    from_files = regcli.traj(ESTIMATE, REFERENCE, report=tmp_path / "r.json")
    assert from_files.ate == json.loads((tmp_path / "r.json").read_text())["ate"]
    from_arrays = regcli.traj(np.loadtxt(ESTIMATE), np.loadtxt(REFERENCE), residuals=True)
    np.testing.assert_allclose(from_arrays.matrix, from_files.matrix, atol=1e-9)
    assert from_arrays.rpe["translation"] == pytest.approx(from_files.rpe["translation"])
    assert len(from_arrays.point_residuals) == len(np.loadtxt(ESTIMATE))


def test_traj_takes_poses_and_positions_and_raises():
    places = scene(np.random.default_rng(0), 40)
    poses = [Sim3(translation=place) for place in places]
    moved = np.array([(RIGID @ pose).matrix for pose in poses])
    assert miss(regcli.traj(poses, moved, model="se3").transform, RIGID, places) < 1e-9
    assert miss(regcli.traj(places, TRUTH.apply(places)).transform, TRUTH, places) < 1e-9
    line = np.arange(40.0)[:, None] * np.ones(3)
    with pytest.raises(AlignmentError) as refusal:
        regcli.traj(line, line)
    assert refusal.value.result.transform is None and not regcli.traj(line, line, force=True).ok
    with pytest.raises(InputError, match="the reference: an array"):
        regcli.traj(places, places[:, :2])


def test_write_cloud_filters_and_says_what_is_lost(tmp_path):
    points = scene(np.random.default_rng(0))
    cloud, keep = Cloud(points, {"row": list(range(400))}), np.arange(400) % 2 == 0
    assert regcli.write_cloud(tmp_path / "a.pcd", points.astype("f4"), encoding="ascii") == []
    assert regcli.write_cloud(tmp_path / "a.ply", cloud, keep=keep, range=(0, 6)) == []
    rows = np.flatnonzero(keep & (np.linalg.norm(points, axis=1) <= 6))
    assert np.array_equal(regcli.read_cloud(tmp_path / "a.ply").fields["row"], rows)
    (warning,) = regcli.write_cloud(tmp_path / "a.npy", cloud)
    assert warning.endswith("cannot hold them: row")


def test_write_cloud_refuses_what_would_be_a_damaged_file(tmp_path):
    cloud = Cloud(np.eye(3), {"heat": np.ones(3)}, faces=np.array([[0, 1, 2]]))
    cases = [
        (replace(cloud, points=cloud.points[:2]), {}, "the field heat has shape"),
        (replace(cloud, points=cloud.points[:2], fields={}), {}, "the faces name more"),
        (Cloud(np.ones((4, 2))), {}, r"\(N, 3\)"),
        (cloud, {"keep": [0, 1, 2]}, "true or false"),
        (cloud, {"keep": np.zeros(3, bool)}, "no points"),
    ]
    for bad, flags, message in cases:
        with pytest.raises(InputError, match=message):
            regcli.write_cloud(tmp_path / "a.ply", bad, **flags)
    with pytest.raises(InputError, match="the path first"):
        regcli.write_cloud(cloud, tmp_path / "a.ply")
    assert not list(tmp_path.iterdir())
