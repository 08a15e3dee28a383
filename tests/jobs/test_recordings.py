"""Recordings in `info`, `convert`, `apply` and `traj`."""

import json

import numpy as np
import pytest

from bags import START, STEP, Bag
from regcli.io.clouds import read_cloud
from regcli.io.poses.found import matrices_of
from regcli.io.sweeps import list_scans, point_times
from regcli.io.trajectories import read_trajectory
from rigs import drive
from surface import run_here

POSES = matrices_of(drive())[::7][:40]
RECORDS = np.zeros(300, [(name, "f4") for name in "xyz"] + [("t", "u4")])
RECORDS["x"], RECORDS["y"], RECORDS["z"] = np.random.default_rng(0).normal(size=(3, 300))
RECORDS["t"] = np.arange(300) * 300_000


@pytest.fixture(scope="module", params=["ros1", "mcap"])
def path(request, tmp_path_factory):
    with Bag(tmp_path_factory.mktemp("bag"), request.param) as bag:
        for index, pose in enumerate(POSES):
            stamp = START + index * STEP + 1
            bag.write("/odom", stamp, bag.odometry(stamp, pose))
            east, north, up = pose[:3, 3]  # on the equator
            bag.write("/fix", stamp, bag.fix(stamp, north / 110_574.3, 9 + east / 111_319.5, up))
            if index < 3:
                bag.write("/points", stamp, bag.cloud(stamp, RECORDS))
                bag.write("/log/[red]", stamp, bag.new("std_msgs/String", "hello"))
    return bag.path


def report(*arguments):
    done = run_here(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments):
    done = run_here(*arguments)
    assert done.returncode == 2, done.stderr
    return " ".join(done.stderr.split())


def test_info_lists_the_topics(path):
    found = report("info", path)
    assert (found["kind"], found["messages"], found["duration"]) == ("recording", 86, 3.9)
    assert [list(topic.values()) for topic in found["topics"]] == [
        ["/fix", "sensor_msgs/msg/NavSatFix", 40, "poses"],
        ["/log/[red]", "std_msgs/msg/String", 3, None],
        ["/odom", "nav_msgs/msg/Odometry", 40, "poses"],
        ["/points", "sensor_msgs/msg/PointCloud2", 3, "scans"],
    ]
    assert "/log/[red]: 3 std_msgs/msg/String" in run_here("info", path).stdout


def test_info_describes_a_topic(path):
    scans = report("info", f"{path}:/points")
    assert (scans["scans"], scans["frame"], scans["point_times"]) == (3, "lidar", [0, 0.0897])
    assert report("info", f"{path}:/points@1")["points"] == 300
    assert report("info", f"{path}:/odom")["poses"] == 40
    assert "neither scans nor poses" in refusal("info", f"{path}:/log/[red]")


@pytest.mark.parametrize("name", ["odom.tum", "odom.txt", "odom.csv", "odom.stamped"])
def test_convert_writes_poses(path, tmp_path, name):
    assert report("convert", f"{path}:/odom", tmp_path / name)["poses"] == 40
    found = read_trajectory(tmp_path / name)
    np.testing.assert_allclose(matrices_of(found), POSES, atol=1e-9)
    np.testing.assert_allclose(found.stamps - START / 1e9, np.arange(40) / 10, atol=1e-6)


def test_convert_writes_a_folder_that_keeps_the_times(path, tmp_path):
    assert report("convert", path, tmp_path / "scans")["scans"] == 3
    written, recorded = list_scans([tmp_path / "scans"]), list_scans([path])
    assert [scan.stamp for scan in written] == [scan.stamp for scan in recorded]
    cloud = read_cloud(written[2].path)
    np.testing.assert_array_equal(cloud.points, read_cloud(recorded[2].path).points)
    np.testing.assert_allclose(point_times(cloud, written[2].stamp), RECORDS["t"] / 1e9)
    described = report("info", tmp_path / "scans")
    assert (described["scans"], described["rate"]) == (3, pytest.approx(10, abs=1e-3))
    assert "new or empty folder" in refusal("convert", path, tmp_path / "scans")


def test_apply_moves_a_topics_scans(path, tmp_path):
    np.savetxt(tmp_path / "T.txt", POSES[5])
    arguments = tmp_path / "T.txt", f"{path}:/points@1-2", tmp_path / "moved", "--format", "bin"
    (warning,) = report("apply", *arguments)["warnings"]
    assert warning.startswith(f"{tmp_path / 'moved'}: left out")
    moved = read_cloud(list_scans([tmp_path / "moved"])[1].path).points
    points = read_cloud(f"{path}:@2").points
    np.testing.assert_allclose(moved, points @ POSES[5, :3, :3].T + POSES[5, :3, 3], atol=1e-4)
    assert "latitude" in refusal("apply", tmp_path / "T.txt", f"{path}:/fix", tmp_path / "fix.csv")


def test_convert_writes_one_scan_to_one_file(path, tmp_path):
    assert report("convert", f"{path}:/points@0", tmp_path / "a.ply")["points"] == 300
    assert "these are 3 scans" in refusal("convert", path, tmp_path / "b.ply")
    assert "both scans and poses" in refusal("convert", path, tmp_path / "b.csv")


def test_a_recording_is_never_overwritten(path):
    file = path / "drive.mcap" if path.is_dir() else path
    assert "also an input" in refusal("convert", f"{path}:/odom", file, "--format", "tum")


def test_traj_compares_odometry_with_fixes(path, tmp_path):
    direct = report("traj", f"{path}:/odom", f"{path}:/fix")
    assert direct["ate"]["translation"]["rmse"] < 0.01
    assert "only as csv" in refusal("convert", f"{path}:/fix", tmp_path / "fix.tum")
    report("convert", f"{path}:/fix", tmp_path / "fix.csv")
    assert report("traj", f"{path}:/odom", tmp_path / "fix.csv")["ate"] == direct["ate"]


def test_traj_takes_a_bags_only_poses(tmp_path):
    with Bag(tmp_path) as bag:
        for index, pose in enumerate(POSES):
            bag.link("/tf", START + index * STEP, "map", "base", pose)
    report("convert", bag.path, tmp_path / "tf.tum")
    assert report("traj", bag.path, tmp_path / "tf.tum")["ate"]["translation"]["rmse"] < 1e-9
    bag.path.write_bytes(bag.path.read_bytes()[:-100])
    assert "cut off" in refusal("traj", bag.path, tmp_path / "tf.tum")
