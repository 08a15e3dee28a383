import json
from dataclasses import replace

import numpy as np
import pytest

from helpers import miss
from regcli.backends import device as devices
from regcli.backends.unpaired import gpu as unpaired_gpu
from regcli.bench import drives, scenes
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.trajectory import Trajectory
from regcli.io.clouds import read_cloud
from regcli.io.trajectories import read_trajectory, write_trajectory
from regcli.jobs.merge.run import MergeJob, run_merge
from regcli.jobs.merge.sequence import density, matching, motion

EPOCH = 1.7e9
RAYS = scenes.lidar(16, 150)
MOUNT = Sim3(1.0, rotation_about([0.1, 0, 1.2]), np.array([0.8, -0.2, 0.5]))


@pytest.fixture
def always_tracked(monkeypatch):
    """However few the sweeps are."""
    monkeypatch.setattr(density, "is_dense", lambda *_: True)


def in_town(route, seconds=3, seed=0):
    return drives.Drive(drives.town(route, seconds, seed), route, RAYS)


def in_corridor(speed, pillars=False):
    feet = [(150 + 3 * k, y, 2) for k in range(50 * pillars) for y in (0, 6)]
    boxes = [(np.array(foot, float), np.array([0.3, 0.4, 2]), np.eye(3)) for foot in feet]
    route = drives.straight((200, 2.7, 1.2), speed)
    return drives.Drive(scenes.World((400, 6, 4), boxes, []), route, RAYS, max_range=25)


def record(folder, drive, numbers, skewed=False, named_by_time=False):
    """Saves these sweeps. Returns their true poses, onto the first."""
    folder.mkdir()
    sweeps = list(drive.sweeps(max(numbers) + 1, skewed))
    for k in numbers:
        points, seconds = sweeps[k]
        columns = [*points.T, seconds][: 3 + skewed]
        table = np.rec.fromarrays(columns, names=["x", "y", "z", "time"][: len(columns)])
        np.save(folder / f"{f'{EPOCH + k / 10:.6f}' if named_by_time else k}.npy", table)
    poses = [drive.pose(k * drives.PERIOD) for k in numbers]
    return [poses[0].inverse() @ pose for pose in poses]


def save_odometry(path, drive, seconds, mount=MOUNT, epoch=EPOCH):
    bodies = [drive.pose(moment) @ mount.inverse() for moment in seconds]
    positions = np.array([pose.translation for pose in bodies])
    rotations = np.array([pose.rotation for pose in bodies])
    write_trajectory(path, Trajectory(positions, rotations, epoch + np.array(seconds)), "tum")
    return str(path)


def merge(folder, **flags):
    flags.setdefault("format", "none")
    return run_merge(MergeJob([str(folder)], str(folder.parent / "out"), **flags)).report


def worst(poses, truth):
    """The largest error, as an RMS of points 10 m from the sensor."""
    around = 10 * np.vstack([np.eye(3), -np.eye(3)])
    pairs = zip(poses, truth, strict=True)
    return max(miss(Sim3.from_matrix(pose), true, around) for pose, true in pairs)


def test_twists_and_motions_are_inverses():
    rng = np.random.default_rng(0)
    for size in (0, 1e-9, 1e-4, 0.1, 1):
        twist = rng.uniform(-1, 1, 6) * [size, size, size, 5, 5, 5]
        whole, half = motion.motion_of(twist), motion.motion_of(twist / 2)
        np.testing.assert_allclose(motion.twist_of(whole), twist, atol=1e-9)
        np.testing.assert_allclose((half @ half).matrix, whole.matrix, atol=1e-9)
        (rotation,), (position,) = motion.through(twist, twist)(np.array([0.5]))
        np.testing.assert_allclose(
            np.column_stack([rotation, position]), half.matrix[:3], atol=1e-9
        )


def test_a_drive_is_tracked_and_its_loop_is_closed(tmp_path):
    drive = in_town(drives.loops(radius=9, speed=10, advance=0), seconds=6)
    truth = record(tmp_path / "scans", replace(drive, max_range=16), range(60), named_by_time=True)
    report = merge(tmp_path / "scans", format="ply", thin=0.3)
    assert report["status"] == "ok" and worst(report["poses"], truth) < 0.2
    assert report["descriptor_sets"] < 20

    kept = [edge for edge in report["edges"] if edge["status"] == "kept"]
    steps = [edge for edge in kept if edge["kind"] == "neighbour"]
    assert [(edge["source"], edge["target"]) for edge in steps] == [(k + 1, k) for k in range(59)]
    true_steps = [truth[k].inverse() @ truth[k + 1] for k in range(59)]
    assert worst([edge["matrix"] for edge in steps], true_steps) < 0.2
    loops = [edge for edge in kept if edge["kind"] == "loop"]
    assert loops and all(edge["source"] - edge["target"] > 40 for edge in loops)

    path = read_trajectory(report["files"]["tum"])
    np.testing.assert_allclose(path.stamps - EPOCH, np.arange(60) / 10, atol=1e-6)
    np.testing.assert_allclose(path.positions, np.array(report["poses"])[:, :3, 3])
    graph = json.loads((tmp_path / "out/graph.json").read_text())
    assert (len(graph["nodes"]), len(graph["edges"])) == (60, len(kept))
    assert set(read_cloud(report["files"]["cloud"]).fields["scan"]) == set(range(60))


def test_times_do_not_change_the_poses_and_workers_give_the_same(tmp_path):
    drive = in_town(drives.loops())
    record(tmp_path / "numbered", drive, range(8))
    record(tmp_path / "timed", drive, range(8), named_by_time=True)
    timed, numbered = merge(tmp_path / "timed"), merge(tmp_path / "numbered")
    assert np.array_equal(timed["poses"], numbered["poses"])
    assert "tum" not in numbered["files"] and "poses.tum" in numbered["warnings"][0]
    pytest.importorskip("distributed")
    on_workers = merge(tmp_path / "timed", workers=1)
    np.testing.assert_allclose(on_workers["poses"], timed["poses"], atol=1e-9)


def test_deskewing_lowers_the_error_of_a_fast_turn(tmp_path):
    drive = in_town(drives.straight((100, 100, 1.8), swerve=2.0))
    truth = record(tmp_path / "scans", drive, range(12), skewed=True, named_by_time=True)
    skewed = merge(tmp_path / "scans", no_deskew=True, format="npy")
    skewed_map = np.load(skewed["files"]["cloud"])
    tracked = merge(tmp_path / "scans", format="npy")
    tracked_map = np.load(tracked["files"]["cloud"])
    assert (skewed["tracking"]["deskewed"], tracked["tracking"]["deskewed"]) == (0, 12)
    assert worst(tracked["poses"], truth) < worst(skewed["poses"], truth) / 3

    def voxels(points):
        return len(np.unique(np.floor(points / 0.5), axis=0))

    assert voxels(tracked_map) < 0.95 * voxels(skewed_map)
    odometry = save_odometry(tmp_path / "imu.tum", drive, np.arange(-0.1, 1.4, 0.01))
    guided = merge(tmp_path / "scans", poses=odometry, extrinsic=MOUNT)
    assert worst(guided["poses"], truth) < 0.05


def test_strays_are_left_out_and_the_track_goes_on(tmp_path):
    truth = record(tmp_path / "scans", in_town(drives.loops()), range(12))
    np.save(tmp_path / "scans/4.npy", next(in_town(drives.loops(), seed=9).sweeps(1))[0])
    np.save(tmp_path / "scans/9.npy", np.eye(3))
    report = merge(tmp_path / "scans")
    rest = [k for k in range(12) if k not in (4, 9)]
    assert report["code"] == "unattached_scans" and report["groups"] == [rest, [4], [9]]
    assert "too few" in report["scans"][9]["reason"]
    assert worst([report["poses"][k] for k in rest], [truth[k] for k in rest]) < 0.05


@pytest.mark.usefixtures("always_tracked")
def test_a_short_gap_is_searched_and_a_long_one_splits_the_map(tmp_path):
    numbers = [*range(4), *range(12, 16), *range(120, 124)]
    truth = record(tmp_path / "scans", in_town(drives.loops(), seconds=13), numbers)
    report = merge(tmp_path / "scans", force=True, format="ply")
    assert report["groups"] == [list(range(8)), list(range(8, 12))]
    assert "the track breaks at" in report["reason"] and "120.npy" in report["reason"]
    within = truth[:8] + [truth[8].inverse() @ pose for pose in truth[8:]]
    assert worst(report["group_poses"], within) < 0.05
    assert set(read_cloud(report["files"]["group_8"]).fields["scan"]) == {8, 9, 10, 11}


def test_a_bare_corridor_needs_poses_which_pair_by_time(tmp_path):
    drive = in_corridor(speed=5)
    truth = record(tmp_path / "scans", drive, range(8), named_by_time=True)
    refused = merge(tmp_path / "scans")
    assert len(refused["groups"]) == 8 and "slide" in refused["reason"]

    odometry = save_odometry(tmp_path / "odometry.tum", drive, np.arange(0.02, 0.7, 0.037))
    report = merge(tmp_path / "scans", poses=odometry, extrinsic=MOUNT)
    assert worst(report["poses"], truth) < 0.06
    assert "--poses decided" in report["warnings"][0]


@pytest.mark.parametrize(("speed", "numbers"), [(5, [0, 1, 2, 3, 11, 12, 13, 14]), (22, range(3))])
@pytest.mark.usefixtures("always_tracked")
def test_no_step_is_a_bay_off_where_the_scene_repeats(tmp_path, speed, numbers):
    truth = record(tmp_path / "scans", in_corridor(speed, True), numbers, named_by_time=True)
    report = merge(tmp_path / "scans")
    for group in report["groups"]:
        within = [truth[group[0]].inverse() @ truth[k] for k in group]
        assert worst([report["group_poses"][k] for k in group], within) < 0.2


def test_a_first_step_that_stops_at_the_sampling_pattern_is_registered_again(tmp_path):
    drive = in_corridor(speed=3, pillars=True)
    truth = record(tmp_path / "scans", drive, range(5), skewed=True, named_by_time=True)
    assert worst(merge(tmp_path / "scans")["poses"], truth) < 0.2


def test_poses_that_cover_a_part_or_none_of_the_scans(tmp_path):
    drive = in_town(drives.loops())
    truth = record(tmp_path / "scans", drive, range(8), named_by_time=True)
    late = save_odometry(tmp_path / "late.tum", drive, np.arange(0.25, 1, 0.02), Sim3())
    report = merge(tmp_path / "scans", poses=late)
    assert "3 scans have no pose" in report["warnings"][0] and worst(report["poses"], truth) < 0.05
    with pytest.raises(InputError, match="no pose at this scan's time"):
        merge(tmp_path / "scans", poses=late, unordered=True)

    other = save_odometry(tmp_path / "other.tum", drive, np.arange(0, 1, 0.02), epoch=0)
    with pytest.raises(InputError, match="one clock"):
        merge(tmp_path / "scans", poses=other)
    same_count = save_odometry(tmp_path / "each.tum", drive, np.arange(8) / 10, epoch=0)
    report = merge(tmp_path / "scans", poses=same_count, extrinsic=MOUNT.matrix)
    assert "taken in order" in report["warnings"][0] and worst(report["poses"], truth) < 0.05
    with pytest.raises(InputError, match="give those too"):
        merge(tmp_path / "scans", extrinsic=MOUNT)


def two_sparse_sweeps(folder, jitter=0):
    """Returns their true poses, and a file of poses whose step is twice as long."""
    (folder / "scans").mkdir()
    truth = [Sim3(translation=np.array([0.02 * k, 0, 0])) for k in range(2)]
    for k, pose in enumerate(truth):
        ground = scenes.terrain(250, k, size=(0.2, 0.2)) - (0.1, 0.1, 0.1)
        ground += np.random.default_rng(jitter).normal(0, 1e-8 * bool(jitter), ground.shape)
        np.save(folder / f"scans/{k}.npy", pose.inverse().apply(ground).astype("f4"))
    np.save(folder / "start.npy", [(pose @ pose).matrix for pose in truth])
    return truth, str(folder / "start.npy")


@pytest.mark.usefixtures("always_tracked")
@pytest.mark.parametrize("jitter", range(1, 5))
def test_rough_icp_that_strays_does_not_make_a_step_degenerate(tmp_path, monkeypatch, jitter):
    monkeypatch.setattr(matching, "FEWEST_WIDE_POINTS", 0)
    truth, start = two_sparse_sweeps(tmp_path, jitter)
    report = merge(tmp_path / "scans", poses=start)
    np.testing.assert_allclose(report["poses"][1][0][3], truth[1].translation[0], atol=0.001)
    assert not report["warnings"]


@pytest.mark.usefixtures("always_tracked")
def test_the_gpu_tracks_as_the_cpu_does(tmp_path, monkeypatch, device):
    if device.name == "interpreter":  # its time goes by the numbers of programs and of steps
        monkeypatch.setattr(devices, "open_gpu", lambda _: device)
        for name, rows in (("_QUERIES", 256), ("_ROWS", 256), ("_PREFIX_BLOCK", 1 << 16)):
            monkeypatch.setattr(unpaired_gpu, name, rows)
    truth, start = two_sparse_sweeps(tmp_path)
    found, expected = (
        merge(tmp_path / "scans", poses=start, options=Options(model="se3", device=name))
        for name in ("cuda", "cpu")
    )
    assert (found["backend"], found["status"]) == ("triton", "ok") and found["tracking"]
    np.testing.assert_allclose(found["poses"], expected["poses"], atol=1e-4)
    np.testing.assert_allclose(found["poses"], [pose.matrix for pose in truth], atol=0.01)
    for figure in ("confidence", "fitness", "overlap"):
        assert found["edges"][0][figure] == pytest.approx(expected["edges"][0][figure], abs=0.01)
