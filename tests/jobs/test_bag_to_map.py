"""From a recording to a map: the manual's recipe, and the same drive as a folder."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from bags import START, STEP, Bag
from regcli.bench import drives
from regcli.core.sim3 import Sim3, rotation_about
from regcli.io.clouds import read_cloud
from surface import run_here

ROOT = Path(__file__).parents[2]
SWEEPS = 20
MOUNT = Sim3(1.0, rotation_about([0, 0, 2.0]), np.array([0.8, 0.0, 1.2]))
BIAS = Sim3(1.0, rotation_about([0, 0, 0.004]), np.array([0.02, 0.0, 0.0]))  # of each step


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """drive.bag has skewed sweeps, the body's drifting odometry and the sensor's mount."""
    folder = tmp_path_factory.mktemp("drive")
    route = drives.loops(radius=10, speed=6)
    drive = drives.Drive(drives.town(route, SWEEPS * drives.PERIOD), route)
    truth = [drive.pose(index * drives.PERIOD) for index in range(SWEEPS + 1)]
    sweeps = list(drive.sweeps(SWEEPS, skewed=True))
    with Bag(folder) as bag:
        bag.link("/tf_static", START, "base", "lidar", MOUNT.matrix)
        odometry = Sim3()
        for index, pose in enumerate(truth):
            stamp = START + index * STEP
            bag.write("/odom", stamp, bag.odometry(stamp, (odometry @ MOUNT.inverse()).matrix))
            if index < SWEEPS:
                points, delays = sweeps[index]
                columns = [*points.T, delays * 1e9]
                records = np.rec.fromarrays(columns, formats="f4,f4,f4,u4", names="x,y,z,t")
                bag.write("/points", stamp + STEP, bag.cloud(stamp, records))
                odometry = odometry @ pose.inverse() @ truth[index + 1] @ BIAS
    rows = [
        [(START + index * STEP) / 1e9, *pose.translation, *pose.quaternion_xyzw]
        for index, pose in enumerate(truth)
    ]
    np.savetxt(folder / "truth.tum", rows)
    return folder


def report(*arguments):
    done = run_here(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("page", ["README.md", "docs/recordings.md"])
def test_the_recipe_gives_a_map_and_a_small_ate(folder, monkeypatch, page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (recipe,) = [block for block in blocks if "drive.bag" in block]
    monkeypatch.chdir(folder)
    commands = [shlex.split(line, comments=True) for line in recipe.splitlines()]
    reports = {words[1]: report(*words[1:]) for words in commands if words}
    assert reports["merge"]["warnings"] == []
    assert len(read_cloud("map/merged.ply")) > 5000
    mount = "drive.bag:/tf_static:base.lidar"
    before = report("traj", "truth.tum", "drive.bag:/odom", "--model", "se3", "--extrinsic", mount)
    assert reports["traj"]["ate"]["translation"]["rmse"] < 0.03
    assert before["ate"]["translation"]["rmse"] > 0.1


def test_a_bag_gives_the_poses_of_its_scans_in_a_folder(folder):
    scans = f"{folder / 'drive.bag'}:/points@0-9"
    report("convert", scans, folder / "scans")
    direct = report("merge", scans, "-o", folder / "direct")
    unpacked = report("merge", folder / "scans", "-o", folder / "unpacked")
    assert direct["poses"] == unpacked["poses"]
    times = [(folder / name / "poses.tum").read_text() for name in ("direct", "unpacked")]
    assert times[0] == times[1]
