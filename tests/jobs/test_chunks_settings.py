"""What `regcli chunks` takes from a run: the direction of its cameras, and its model."""

import json

import numpy as np
import pytest

from chunk_runs import Planted, centres, room, solve
from regcli.core.sim3 import Sim3
from regcli.jobs.chunks.inputs import find_run, read_chunk
from surface import run_here

ROOM = room()


@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize("inverted", [True, False])
def test_the_points_tell_which_way_the_extrinsics_go(tmp_path, inverted, rows):
    run = Planted(ROOM, noise=1e-3)
    for chunk in run.chunks:
        chunk["cameras"] = (np.linalg.inv if inverted else np.array)(chunk["cameras"])[:, :rows]
    found = solve(run.write(tmp_path, "vggt", without=["intrinsic"]))
    is_usual = inverted == (rows == 3)
    assert (found.reason, len(found.warnings)) == (None, 0 if is_usual else 1)
    assert run.error(centres(found)) < 0.01
    for pose, truth in zip(found.camera_poses(), ROOM.cameras, strict=True):
        np.testing.assert_allclose(run.to_truth.rotation @ pose.linear, truth.rotation, atol=0.01)


@pytest.mark.parametrize("rows", [3, 4])
def test_a_camera_that_drives_straight_ahead(tmp_path, rows):
    v, u = np.mgrid[-12:12, -16:16] / 25
    seen = np.stack([u, v, np.ones_like(u)], -1) * ROOM.depths[:4, ..., None]
    cameras = [Sim3(translation=np.array([0, 0, step / 5])) for step in range(4)]
    np.savez(
        tmp_path / "chunk_0.npz",
        world_points=[camera.apply(points) for camera, points in zip(cameras, seen, strict=True)],
        world_points_conf=np.ones(seen.shape[:3]),
        extrinsic=[camera.inverse().matrix[:rows] for camera in cameras],
    )
    found = read_chunk(str(tmp_path / "chunk_0.npz")).cameras
    np.testing.assert_allclose([camera.translation[2] for camera in found], [0, 0.2, 0.4, 0.6])


@pytest.mark.parametrize(
    ("text", "models"),
    [
        ("Model:\n  overlap: 3\n  using_sim3: False\n", ["se3"]),
        ("Model:\r\n  using_sim3: true # rigid if not\r\n", ["sim3"]),
        ("Model:\n  align_method: 'se3'  # sim3, se3\n  # align_method: sim3\n", ["se3"]),
        ('Model:\n  align_method: "scale+se3"\n', ["scale+se3"]),
        ("Model: {overlap: 3, using_sim3: no}\n", ["se3"]),
        ("Model:\n  align_method: 'numba'\n  not_using_sim3: False\n", []),
    ],
)
def test_the_model_is_read_from_the_yaml(tmp_path, text, models):
    (tmp_path / "chunk_0.npy").touch()
    (tmp_path / "config.yaml").write_bytes(text.encode())
    assert find_run(tmp_path).models == models


def test_a_rigid_run_is_fitted_rigidly_unless_the_flag_says_otherwise(tmp_path):
    folder = Planted(ROOM).write(tmp_path / "run", "vggt")
    (folder / "a.yaml").write_text("Model:\n  using_sim3: False\n")

    def chunks(*flags):
        return run_here("chunks", folder, "-o", tmp_path / "out", "--device", "numpy", *flags)

    report = json.loads(chunks("--json", "--force").stdout)
    assert report["model"] == "se3"
    np.testing.assert_allclose(np.linalg.det(report["poses"]), 1)
    (folder / "b.yaml").write_text("Model:\n  using_sim3: True\n")
    refused = chunks()
    assert refused.returncode == 2 and "se3 and sim3; give --model" in refused.stderr
    report = json.loads(chunks("--json", "--model", "sim3").stdout)
    assert (report["model"], report["status"]) == ("sim3", "ok")
