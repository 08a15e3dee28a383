"""COLMAP models as clouds, as trajectories and moved whole, against pycolmap."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import regcli
from helpers import TRUTH, miss
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.io import transforms
from regcli.io.clouds import read_cloud
from regcli.io.trajectories import read_trajectory
from surface import run_here

pycolmap = pytest.importorskip("pycolmap")
each_encoding = pytest.mark.parametrize("end", ["bin", "txt"])


@pytest.fixture(scope="module")
def model():
    """Two rigs of two cameras each, whose offsets a scale must reach too."""
    pycolmap.set_random_seed(0)
    options = pycolmap.SyntheticDatasetOptions(
        num_rigs=2, num_cameras_per_rig=2, num_frames_per_rig=3, num_points3D=60
    )
    model = pycolmap.synthesize_dataset(options)
    for number, point in model.points3D.items():
        point.color = [number, 2 * number, 200]
    return model


@pytest.fixture(autouse=True)
def folders(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, write in (("bin", model.write_binary), ("txt", model.write_text)):
        os.mkdir(name)
        write(name)
    Path("motion.txt").write_bytes(transforms.encode(TRUTH, "matrix"))


def points_of(model):
    return np.array([point.xyz for _, point in sorted(model.points3D.items())])


def cameras_of(model):
    images = sorted(model.images.values(), key=lambda image: image.name)
    poses = np.array([image.cam_from_world().inverse().matrix() for image in images])
    return [image.name for image in images], poses[:, :, :3], poses[:, :, 3]


def assert_moved(folder, model, motion, tolerance=1e-12):
    moved = pycolmap.Reconstruction(folder)
    names, rotations, centres = cameras_of(model)
    found = cameras_of(moved)
    assert found[0] == names
    np.testing.assert_allclose(found[1], motion.rotation @ rotations, rtol=0, atol=tolerance)
    np.testing.assert_allclose(found[2], motion.apply(centres), rtol=0, atol=tolerance)
    due = motion.apply(points_of(model))
    np.testing.assert_allclose(points_of(moved), due, rtol=0, atol=tolerance)
    assert moved.compute_num_observations() == model.compute_num_observations()
    moved.update_point_3d_errors()
    assert moved.compute_mean_reprojection_error() < 1e-5


@each_encoding
def test_a_folder_and_its_files_read(model, end):
    names, rotations, centres = cameras_of(model)
    shutil.copy(f"{end}/points3D.{end}", "renamed")
    shutil.copy(f"{end}/images.{end}", "cameras_alone")
    for path in (end, f"{end}/points3D.{end}", "renamed"):
        cloud = read_cloud(path)
        np.testing.assert_array_equal(cloud.points, points_of(model))
        np.testing.assert_array_equal(cloud.fields["green"], 2 * cloud.fields["point3D_id"])
    for path in (end, f"{end}/images.{end}", "cameras_alone"):
        found = read_trajectory(path)
        assert [image.name for image in found.images] == names
        np.testing.assert_allclose(found.positions, centres, atol=1e-12)
        np.testing.assert_allclose(found.rotations, rotations, atol=1e-12)
    assert json.loads(run_here("info", end, "--json").stdout)["points"] == 60
    assert run_here("convert", end, "path.kitti").returncode == 0
    np.testing.assert_allclose(np.loadtxt("path.kitti")[:, 3::4], centres, atol=1e-12)


def test_points_without_tracks_or_a_header(model):
    rows = (f"{90 - k} {x} {y} {z} 9 8 7 0.5\n" for k, (x, y, z) in enumerate(points_of(model)))
    Path("points3D.txt").write_text("".join(rows))
    np.testing.assert_array_equal(read_cloud("points3D.txt").points, points_of(model))


@each_encoding
def test_align_and_apply_give_a_metric_model(model, end):
    result = regcli.align(end, TRUTH.apply(points_of(model)), output="fit.json")
    assert miss(result.transform, TRUTH, points_of(model)) < 1e-9
    run = run_here("apply", "fit.json", end, "metric/0")
    assert (run.returncode, run.stderr) == (0, "")
    assert sorted(os.listdir("metric/0")) == sorted(os.listdir(end))
    assert_moved("metric/0", model, TRUTH, 1e-9)
    assert run_here("traj", end, "metric/0", "-o", "again.json").returncode == 0
    assert miss(regcli.read_transform("again.json"), TRUTH, points_of(model)) < 1e-9


def test_a_rounded_matrix_at_map_coordinates(model):
    np.savetxt("far.txt", Sim3(translation=np.array([5e5, 54e5, 300])).matrix)
    np.savetxt("six.txt", TRUTH.matrix, "%.6f")
    run_here("apply", "far.txt", "bin", "far")
    run_here("apply", "six.txt", "far", "moved")
    far, moved = (points_of(pycolmap.Reconstruction(name)) for name in ("far", "moved"))
    matrix = np.loadtxt("six.txt")
    np.testing.assert_allclose(moved, far @ matrix[:3, :3].T + matrix[:3, 3], rtol=0, atol=1e-4)


def test_text_and_binary_convert_with_spaces_in_names(model):
    images = Path("txt/images.txt")
    images.write_text(images.read_text().replace("_frame", " frame"))
    assert run_here("convert", "txt", "out", "--encoding", "binary").returncode == 0
    names = [name.replace("_frame", " frame") for name in cameras_of(model)[0]]
    assert cameras_of(pycolmap.Reconstruction("out"))[0] == names
    assert Path("out/frames.bin").exists()


def test_frames_hold_the_poses(model):
    run = run_here("apply", "motion.txt", "txt/images.txt", "images.txt")
    assert run.returncode == 2 and "frames.txt" in run.stderr and not Path("images.txt").exists()
    run_here("apply", "motion.txt", "txt", "moved")
    shutil.copy("moved/images.txt", "txt")
    np.testing.assert_allclose(read_trajectory("txt").positions, cameras_of(model)[2], atol=1e-12)


def test_a_model_from_before_rigs(model):
    os.remove("txt/frames.txt")
    os.remove("txt/rigs.txt")
    assert run_here("apply", "motion.txt", "txt", "moved").returncode == 0
    assert_moved("moved", model, TRUTH)
    run = run_here("apply", "motion.txt", "txt/images.txt", "images.txt")
    assert run.returncode == 0 and "only the cameras" in run.stderr


def test_only_an_earlier_model_is_replaced(model):
    Path("bin/project.ini").write_text("")
    assert "project.ini" in run_here("apply", "motion.txt", "bin", "txt").stderr
    assert sorted(os.listdir("txt")) == sorted(set(os.listdir("bin")) - {"project.ini"})
    assert_moved("txt", model, TRUTH)
    refusals = {"txt": "also an input", "bin": "project.ini", "missing/../bin": "project.ini"}
    for out, words in (refusals | dict.fromkeys((".", "", "missing/.."), "current folder")).items():
        run = run_here("apply", "motion.txt", "txt", out)
        assert run.returncode == 2 and words in run.stderr
    assert "folders" in run_here("apply", "motion.txt", "txt", "points3D.bin").stderr


def test_an_interrupted_write_leaves_the_earlier_model(model, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    assert run_here("apply", "motion.txt", "bin", "txt").returncode == 130
    assert sorted(os.listdir()) == ["bin", "motion.txt", "txt"]
    assert_moved("txt", model, Sim3())


@pytest.mark.parametrize("part", ["cameras", "images", "points3D", "frames", "rigs"])
def test_a_truncated_file_is_named(part):
    os.truncate(file := f"bin/{part}.bin", os.path.getsize(file) - 12)
    run = run_here("apply", "motion.txt", "bin", "out")
    assert run.returncode == 2 and f"{part}.bin: this COLMAP file is truncated" in run.stderr
    assert sorted(os.listdir()) == ["bin", "motion.txt", "txt"]


def test_what_is_not_a_whole_model_is_named():
    os.renames("txt", "project/sparse/0")
    for path, words in (("project", "sparse/0 is"), ("bin/cameras.bin", "name its folder")):
        with pytest.raises(InputError, match=words):
            read_cloud(path)
    with pytest.raises(InputError, match="regcli traj"):
        read_cloud("bin/images.bin")
    os.remove("bin/cameras.bin")
    with pytest.raises(InputError, match="needs cameras"):
        read_cloud("bin")


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    run = run_here("apply", "motion.txt", "bin", "out")
    assert run.returncode == 2 and run.stderr.count("\n") == 1
    assert "pip install 'regcli[colmap]'" in run.stderr
    assert len(read_cloud("bin")) == 60
