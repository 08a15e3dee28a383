"""Transform files given to the real evo, Open3D and pycolmap, and theirs read back."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from helpers import RIGID, TRUTH, cli, open3d, pair, scene
from regcli import Sim3, read_transform
from regcli.core.sim3 import rotation_about
from regcli.io import transforms

POINTS = scene(np.random.default_rng(0), 20)
CASES = {
    "rigid": RIGID,
    "similar": TRUTH,
    "half turn": Sim3(0.01, rotation_about([0, np.pi, 0]), np.array([-1e-7, 0, 3])),
    "georeferenced": Sim3(
        37.0, rotation_about([2, -2, 1]), np.array([512345.678, 4123456.789, 99.9])
    ),
}
each_case = pytest.mark.parametrize("transform", CASES.values(), ids=CASES)


def saved(folder, transform, format):
    file = folder / f"transform.{format}"
    file.write_bytes(transforms.encode(transform, format))
    return file


def same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)


@pytest.fixture(scope="module")
def evo(tmp_path_factory):
    """evo writes its settings into the home folder on import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        return pytest.importorskip("evo.tools.file_interface", reason="evo is not installed")


@pytest.fixture(scope="module")
def pycolmap():
    return pytest.importorskip(
        "pycolmap", reason="pycolmap cannot be imported", exc_type=ImportError
    )


@each_case
@pytest.mark.parametrize("format", ["matrix", "npy", "json"])
def test_evo_loads_ours(evo, tmp_path, transform, format):
    same(evo.load_transform(saved(tmp_path, transform, format)), transform.matrix)


def test_evo_traj_moves_a_trajectory_by_the_report(evo, tmp_path):
    for name, points in zip("ab", pair(noise=0), strict=True):
        np.save(tmp_path / name, points)
    done = cli("align", "a.npy", "b.npy", "-o", "report.json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "status" in json.loads((tmp_path / "report.json").read_text())
    np.savetxt(tmp_path / "path.txt", np.c_[np.arange(20), POINTS, np.zeros((20, 3)), np.ones(20)])
    program = os.path.join(os.path.dirname(sys.executable), "evo_traj")
    if not os.path.exists(program):
        pytest.skip("evo_traj is not installed beside Python")
    arguments = [
        program,
        "tum",
        "path.txt",
        "--transform_left",
        "report.json",
        "--save_as_tum",
        "--no_warnings",
    ]
    subprocess.run(
        arguments,
        cwd=tmp_path,
        env=os.environ | {"HOME": str(tmp_path)},
        check=True,
        capture_output=True,
    )
    poses = np.loadtxt(tmp_path / "path.tum")
    same(poses[:, 1:4], TRUTH.apply(POINTS))
    same(np.abs(poses[:, 4:] @ TRUTH.quaternion_xyzw), 1)


@each_case
def test_evos_alignment_is_read(evo, tmp_path, transform):
    from evo.core import geometry, lie_algebra

    rotation, translation, scale = geometry.umeyama_alignment(
        POINTS.T, transform.apply(POINTS).T, with_scale=True
    )
    file = tmp_path / "alignment_transformation_sim3.npy"
    np.save(file, lie_algebra.sim3(rotation, translation, scale))
    same(read_transform(file).apply(POINTS), transform.apply(POINTS))


@each_case
def test_open3d_moves_a_cloud_by_ours(tmp_path, transform):
    o3d = open3d()
    for matrix in (
        np.loadtxt(saved(tmp_path, transform, "matrix")),
        np.load(saved(tmp_path, transform, "npy")),
    ):
        cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(POINTS))
        same(cloud.transform(matrix).points, transform.apply(POINTS))


@each_case
def test_open3ds_estimate_is_read_saved_or_printed(tmp_path, transform):
    o3d = open3d()
    clouds = [
        o3d.geometry.PointCloud(o3d.utility.Vector3dVector(p))
        for p in (POINTS, transform.apply(POINTS))
    ]
    rows = o3d.utility.Vector2iVector(np.c_[:20, :20])
    estimation = o3d.pipelines.registration.TransformationEstimationPointToPoint(with_scaling=True)
    matrix = estimation.compute_transformation(*clouds, rows)
    file = tmp_path / "theirs.txt"
    np.savetxt(file, matrix)
    same(read_transform(file).apply(POINTS), clouds[1].points)
    file.write_text(f"Transformation is:\n{matrix}\n")
    np.testing.assert_allclose(read_transform(file).matrix, transform.matrix, rtol=1e-7, atol=1e-7)


@each_case
def test_pycolmap_moves_a_model_by_ours(pycolmap, tmp_path, transform):
    """pycolmap cannot read COLMAP's file, so its numbers are passed in the documented order."""
    scale, w, x, y, z, *translation = np.loadtxt(saved(tmp_path, transform, "colmap"))
    for theirs in (
        pycolmap.Sim3d(scale, pycolmap.Rotation3d(np.array([x, y, z, w])), np.array(translation)),
        pycolmap.Sim3d(np.loadtxt(saved(tmp_path, transform, "matrix"))[:3]),
    ):
        model = pycolmap.Reconstruction()
        ids = [model.add_point3D(point, pycolmap.Track()) for point in POINTS]
        model.transform(theirs)
        same([model.points3D[id].xyz for id in ids], transform.apply(POINTS))


@each_case
def test_pycolmaps_estimate_is_read(pycolmap, tmp_path, transform):
    theirs = pycolmap.estimate_sim3d(POINTS, transform.apply(POINTS))
    x, y, z, w = theirs.rotation.quat
    for rows in (theirs.matrix(), [[float(theirs.scale), w, x, y, z, *theirs.translation]]):
        file = tmp_path / "theirs.txt"
        np.savetxt(file, rows)
        same(read_transform(file).apply(POINTS), transform.apply(POINTS))


@each_case
def test_pdals_option_is_sixteen_numbers_by_rows(tmp_path, transform):
    (line,) = saved(tmp_path, transform, "pdal").read_text().splitlines()
    same(np.array(line.split(" "), float).reshape(4, 4), transform.matrix)
    file = tmp_path / "stage.json"
    file.write_text(json.dumps({"type": "filters.transformation", "matrix": line}))
    same(read_transform(file).matrix, transform.matrix)
