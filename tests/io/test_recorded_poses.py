"""Topics of poses as trajectories, and TF."""

import numpy as np
import pytest

from bags import FORMS, START, STEP, Bag
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3, rotation_about
from regcli.io.poses.found import matrices_of
from regcli.io.sweeps import recorded_extrinsic
from regcli.io.trajectories import read_trajectory
from regcli.io.transforms import read_transform


def rigid(turn, shift):
    return Sim3(1.0, rotation_about(np.array(turn, float)), np.array(shift, float)).matrix


def drift(index):
    return rigid([0, 0, 0.01 * index], [0.02 * index, 0, 0])


STAMPS = [START + index * STEP + 1 for index in range(9)]
POSES = np.array([rigid([0.1, 0.02 * i, 0.3 * i], [i, i * i / 5, 1]) for i in range(9)])
MOUNT, LIDAR = rigid([0, 0.3, 0], [0.5, 0, 1]), rigid([0, 0, 2], [0, 0.1, 0.2])
POINTS = np.ones((5, 3))


def assert_poses(found, expected, stamps=STAMPS):
    np.testing.assert_allclose(matrices_of(found), expected, atol=1e-9)
    assert found.nanoseconds == tuple(stamps)
    np.testing.assert_allclose(found.stamps, np.array(stamps) / 1e9, rtol=0, atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_each_type_of_pose(tmp_path, form):
    with Bag(tmp_path, form) as bag:
        path = []
        for stamp, pose in zip(STAMPS, POSES, strict=True):
            odometry, header = bag.odometry(stamp, pose), bag.header(stamp, "odom")
            path.append(bag.stamped(stamp, pose))
            messages = {
                "/odom": odometry,
                "/pose": path[-1],
                "/amcl": bag.new("geometry_msgs/PoseWithCovarianceStamped", header, odometry.pose),
                "/vicon": bag.transform(stamp, "odom", "base", pose),
                "/path": bag.new("nav_msgs/Path", header, path),
            }
            for topic, message in messages.items():
                bag.write(topic, stamp + 5000, message)
            bag.write("/bare", stamp, bag.pose(pose))
            bag.link("/tf", stamp, "odom", "base", pose)
            point = bag.new("geometry_msgs/PointStamped", header, bag.pose(pose).position)
            bag.write("/prism", stamp, point)
    for topic in (*messages, "/bare", "/tf"):
        found = read_trajectory(f"{bag}:{topic}")
        assert_poses(found, POSES)
        assert not found.notes
    prism = read_trajectory(f"{bag}:/prism")
    np.testing.assert_array_equal(prism.positions, POSES[:, :3, 3])
    assert not prism.has_rotation.any()
    with pytest.raises(InputError, match="several topics hold poses: /amcl, /bare, /odom"):
        read_trajectory(bag.path)


def test_fixes_are_degrees_and_no_fix_is_no_position(tmp_path):
    with Bag(tmp_path, "mcap") as bag:
        for index, stamp in enumerate(STAMPS[:3]):
            bag.write("/fix", stamp, bag.fix(stamp, 48 + index, 11, np.nan, -(index == 1)))
    found = read_trajectory(bag.path)
    assert found.format == "gps"
    np.testing.assert_array_equal(found.positions[::2], [[11, 48, 0], [11, 50, 0]])
    assert np.isnan(found.positions[1, :2]).all()
    assert len(found.notes) == 2


def test_a_topic_that_mixes_frames_is_refused(tmp_path):
    with Bag(tmp_path) as bag:
        for stamp, child in zip(STAMPS, "ab", strict=False):
            bag.write("/odom", stamp, bag.odometry(stamp, np.eye(4), child))
    with pytest.raises(InputError, match=r"several frames: odom\.a, odom\.b"):
        read_trajectory(bag.path)


def robot(folder, form="ros1", wheel=False, frame="/lidar"):
    """map > odom > base > mount > lidar. map.odom is slower, and ends early."""
    with Bag(folder, form) as bag:
        bag.link("/tf_static", START, "mount", "lidar", LIDAR)
        bag.link("/tf_static", START, "dock", "charger", LIDAR)
        bag.write("/points", START, bag.cloud(START, POINTS, frame))
        for index, (stamp, pose) in enumerate(zip(STAMPS, POSES, strict=True)):
            bag.link("/tf", stamp, "/odom", "/base", pose)
            bag.link("/tf", stamp + 7, "base", "mount", MOUNT)
            bag.write("/odom", stamp, bag.odometry(stamp, pose))
            if index % 3 == 0:
                bag.link("/tf", stamp, "map", "odom", drift(index))
            if wheel:
                bag.link("/tf", stamp, "base", "left", pose)
                bag.link("/tf", stamp, "base", "right", pose)
    return bag.path


@pytest.mark.parametrize("form", ["ros1", "sqlite3"])
def test_tf_is_chained_and_interpolated(tmp_path, form):
    path = robot(tmp_path, form)
    in_map = np.array([drift(index) for index in range(7)]) @ POSES[:7]
    assert_poses(read_trajectory(f"{path}:/tf:odom.lidar"), POSES @ MOUNT @ LIDAR)
    assert_poses(read_trajectory(f"{path}:/tf:lidar.odom"), np.linalg.inv(POSES @ MOUNT @ LIDAR))
    found = read_trajectory(f"{path}:/tf")
    assert_poses(found, in_map, STAMPS[:7])
    assert "base in map" in found.notes[0]
    assert found.notes[1].endswith("not known at their time: 2")


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("/tf", "choose two frames.*links base.left, base.right, map.odom, odom.base, base.mount"),
        ("/tf:map.camera", "is not PARENT.CHILD of two frames"),
        ("/tf:map.charger", "nothing connects map and charger"),
        ("/tf:mount.lidar", "one transform and no trajectory"),
        ("/tf_static", "holds static frames, and not poses"),
        ("/odom:map.base", "chooses frames of a TF topic"),
    ],
)
def test_frames_that_give_no_trajectory(tmp_path, key, cause):
    with pytest.raises(InputError, match=cause):
        read_trajectory(f"{robot(tmp_path, wheel=True)}:{key}")


def test_a_frame_with_two_parents_is_refused(tmp_path):
    with Bag(tmp_path) as bag:
        for stamp, pose in zip(STAMPS, POSES, strict=True):
            bag.link("/tf", stamp, "odom", "base", pose)
            bag.link("/tf", stamp, "map", "base", pose)
    with pytest.raises(InputError, match=r"base has several parents.*map, odom"):
        read_trajectory(bag.path)


def test_fixed_frames_are_a_transform(tmp_path):
    path = robot(tmp_path)
    found = read_transform(f"{path}:/tf_static:base.lidar")
    np.testing.assert_allclose(found.matrix, MOUNT @ LIDAR, atol=1e-12)
    with pytest.raises(InputError, match="lidar moves in odom"):
        read_transform(f"{path}:/tf:odom.lidar")
    with pytest.raises(InputError, match=r"/tf_static:PARENT\.CHILD"):
        read_transform(path)


def extrinsic_for(folder, frame):
    path = robot(folder, frame=frame)
    return recorded_extrinsic(f"{path}:/points@0", read_trajectory(f"{path}:/odom"))


def test_the_extrinsic_comes_from_tf(tmp_path):
    extrinsic, notes = extrinsic_for(tmp_path, "/lidar")
    np.testing.assert_allclose(extrinsic.matrix, MOUNT @ LIDAR, atol=1e-12)
    assert not notes


def test_scans_in_the_bodys_frame_need_no_extrinsic(tmp_path):
    assert extrinsic_for(tmp_path, "base") == (None, [])


def test_scans_in_an_unknown_frame_get_a_warning(tmp_path):
    extrinsic, (note,) = extrinsic_for(tmp_path, "os_sensor")
    assert extrinsic is None
    assert "--extrinsic" in note


def test_scans_that_are_already_placed_are_not_moved_again(tmp_path):
    with pytest.raises(InputError, match="already in odom"):
        extrinsic_for(tmp_path, "odom")
