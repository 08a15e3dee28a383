"""`regcli.merge`, `regcli.traj` and `regcli.write_cloud`."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import regcli
from helpers import RIGID, ROOT, SAMPLES, TRUTH, miss, scene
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


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sample_data").symlink_to(SAMPLES)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    found = {}
    for name in ("write_cloud", "merge", "traj"):
        found[name] = {}
        exec(next(block for block in blocks if f"regcli.{name}(" in block), found[name])
    assert regcli.read_cloud("above.laz").fields["height"].min() > 0.1
    truth = regcli.read_transform(SAMPLES / "scan_truth.txt").inverse()
    assert np.abs(found["merge"]["result"].matrices[1] - truth.matrix).max() < 0.01
    assert found["traj"]["result"].scale == pytest.approx(2.5, rel=0.01)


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
    with pytest.raises(InputError, match="the pose of scan 1"):
        regcli.merge(scans, poses=forced.poses)
    for one in (scans[0], Cloud(scans[0])):
        with pytest.raises(InputError, match="two scans or more"):
            regcli.merge(one)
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
    with pytest.raises(InputError, match="--estimate-format cannot be 'tun'"):
        regcli.traj(places, places, estimate_format="tun")
    with pytest.raises(InputError, match="the reference: an array"):
        regcli.traj(places, places[:, :2])


@pytest.mark.parametrize("format", ["positions", "gps"])
def test_traj_reads_an_array_of_positions_as_it_reads_an_npy(tmp_path, format):
    rows = np.loadtxt(REFERENCE)[:, :4]
    if format == "gps":
        rows[:, 1:] = rows[:, [2, 1, 3]] / (111_200, 74_600, 1) + (48, 11, 500)
        with pytest.raises(InputError, match="give reference_format='gps'"):
            regcli.traj(ESTIMATE, rows)
    np.save(tmp_path / "rows.npy", rows)
    named = format if format == "gps" else None
    from_file = regcli.traj(ESTIMATE, tmp_path / "rows.npy", reference_format=named)
    from_array = regcli.traj(ESTIMATE, rows, reference_format=named)
    assert np.array_equal(from_array.matrix, from_file.matrix)
    assert from_array.scale == pytest.approx(2.5, rel=0.01) and from_array.residuals.rmse < 0.03


def test_write_cloud_keeps_the_attributes_of_open3d(tmp_path):
    o3d = pytest.importorskip("open3d")
    mesh = o3d.geometry.TriangleMesh.create_box().paint_uniform_color([1, 0, 0.2])
    mesh.compute_vertex_normals()
    cloud = o3d.geometry.PointCloud(mesh.vertices)
    cloud.colors, cloud.normals = mesh.vertex_colors, mesh.vertex_normals
    tensors = o3d.t.geometry.PointCloud.from_legacy(cloud)
    tensors.point.label = np.arange(8, dtype="i4")[:, None]
    for geometry in (mesh, o3d.t.geometry.TriangleMesh.from_legacy(mesh), cloud, tensors):
        assert regcli.write_cloud(tmp_path / "a.ply", geometry) == []
        back = o3d.io.read_point_cloud(str(tmp_path / "a.ply"))
        np.testing.assert_allclose(back.colors, cloud.colors, atol=1e-9)
        np.testing.assert_allclose(back.normals, cloud.normals, atol=1e-6)
    assert regcli.read_cloud(tmp_path / "a.ply").fields["label"].tolist() == list(range(8))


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
        (replace(cloud, faces=[[0, 1, -1]]), {}, "faces are triangles"),
        (replace(cloud, faces=[[0, 1, 2, 0]]), {}, "faces are triangles"),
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
