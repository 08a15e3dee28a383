"""Topics of clouds in ROS 1 bags, ROS 2 bags and MCAP."""

import gzip
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bags import FORMS, START, STEP, Bag
from regcli.core.errors import InputError
from regcli.io.clouds import read_cloud
from regcli.io.recordings import bag as bag_module
from regcli.io.sweeps import list_scans, point_times

SCANS = np.random.default_rng(0).normal(size=(12, 200, 3)).astype("f4")


def recorded(folder, form="ros1", compression=None):
    """Three scans at a time share a logged time, which is later than their stamps."""
    with Bag(folder, form, compression) as bag:
        if form == "ros1":
            bag.writer.chunk_threshold = 5000
        for index, points in enumerate(SCANS):
            logged = START + (index // 3 * 3 + 5) * STEP
            bag.write("/points", logged, bag.cloud(START + index * STEP, points))
            bag.write("/odom", logged, bag.odometry(logged, np.eye(4)))
    return bag.path


def one_cloud(folder, records, form="ros1", **changes):
    with Bag(folder, form) as bag:
        bag.write("/points", START, bag.cloud(START, records, **changes))
    return read_cloud(bag.path)


@pytest.mark.parametrize(
    ("form", "compression"),
    [
        *((form, None) for form in FORMS),
        *[("ros1", "LZ4"), ("ros1", "BZ2"), ("mcap", "STORAGE")],
        *[("sqlite3", "FILE"), ("sqlite3", "MESSAGE")],
    ],
)
def test_every_form_gives_its_scans_in_any_order(tmp_path, form, compression):
    path = recorded(tmp_path, form, compression)
    np.testing.assert_array_equal(read_cloud(f"{path}:points@7").points, SCANS[7])
    scans = list_scans([path])
    assert [scan.path for scan in scans] == [f"{path}:/points@{index}" for index in range(12)]
    assert [scan.stamp for scan in scans] == [(START + index * STEP) / 10**9 for index in range(12)]
    assert not scans[0].notes
    order = np.random.default_rng(1).integers(12, size=40)
    with ThreadPoolExecutor(3) as pool:
        clouds = list(pool.map(read_cloud, [scans[index].path for index in order]))
    np.testing.assert_array_equal([cloud.points for cloud in clouds], SCANS[order])


def test_reading_in_order_reads_each_message_once(tmp_path, monkeypatch):
    scans = list_scans([recorded(tmp_path)])
    made, original = [], bag_module.Message
    monkeypatch.setattr(bag_module, "Message", lambda *values: made.append(1) or original(*values))
    for scan in scans:
        read_cloud(scan.path)
    assert len(made) == 12


def test_a_range_of_scans(tmp_path):
    path = recorded(tmp_path)
    assert [scan.path[-2:] for scan in list_scans([f"{path}:/points@3-5"])] == ["@3", "@4", "@5"]
    assert len(list_scans([f"{path}:@10-99"])) == 2


def test_a_recording_that_was_replaced_is_opened_again(tmp_path):
    path = recorded(tmp_path)
    read_cloud(f"{path}:@0")
    path.unlink()
    np.testing.assert_array_equal(one_cloud(tmp_path, SCANS[5]).points, SCANS[5])


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_of_fields(tmp_path, seed):
    rng = np.random.default_rng(seed)
    order = rng.choice(["<", ">"])
    types = {axis: rng.choice(["f4", "f8", "i2"]) for axis in "xyz"}
    types |= {"ring": "u2", "tag": "i1", "range": "u4", "histogram": "3f4"}
    names = list(rng.permutation(list(types)))
    formats = [np.dtype(order + types[name]) for name in names]
    ends = np.cumsum([type.itemsize + rng.integers(4) for type in formats]).tolist()
    offsets = [end - type.itemsize for end, type in zip(ends, formats, strict=True)]
    layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": ends[-1] + 3}
    records = np.zeros((rng.integers(1, 4), 7), layout)
    for name in names:
        records[name] = rng.integers(1, 100, records[name].shape)
    cloud = one_cloud(tmp_path, records, FORMS[seed % 3], row_padding=int(rng.choice([0, 5])))
    flat = records.reshape(-1)
    np.testing.assert_array_equal(cloud.points, np.column_stack([flat[axis] for axis in "xyz"]))
    assert cloud.grid == (records.shape if len(records) > 1 else ())
    assert set(cloud.fields) == set(types) - set("xyz")
    for name, values in cloud.fields.items():
        np.testing.assert_array_equal(values, flat[name])
        assert values.dtype.isnative


@pytest.mark.parametrize("order", "<>")
def test_pcls_colours_and_normals(tmp_path, order):
    names = ["x", "y", "z", "_", "rgb", "normal_x", "normal_y", "normal_z"]
    records = np.ones(4, [(name, order + "f4") for name in names])
    records["rgb"] = np.full(4, 0x102030, order + "u4").view(order + "f4")
    fields = one_cloud(tmp_path, records, row_step=0).fields
    found = {name: values[0] for name, values in fields.items()}
    assert found == {"red": 16, "green": 32, "blue": 48, "nx": 1, "ny": 1, "nz": 1}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"width": 300}, "need 3,600 bytes, and the message has 2,400"),
        ({"point_step": 8}, "the field z ends past a point's 8 bytes"),
        ({"fields": []}, "the points have no x, y, z"),
        ({"width": 0}, "there are no points"),
    ],
)
def test_a_cloud_that_contradicts_itself(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        one_cloud(tmp_path, SCANS[0], **changes)


@pytest.mark.parametrize("form", ["ros1", "sqlite3"])
@pytest.mark.parametrize("frame", ["", "livox", "livox_frame"])
def test_livox(tmp_path, form, frame):
    with Bag(tmp_path, form) as bag:
        points = [
            bag.new("livox_ros_driver2/CustomPoint", index * 500_000, *point, 9, 16, index % 4)
            for index, point in enumerate(SCANS[0].tolist())
        ]
        values = bag.header(START, frame), START, 200, 0, np.zeros(3, "u1"), points
        bag.write("/livox/lidar", START, bag.new("livox_ros_driver2/CustomMsg", *values))
    (scan,) = list_scans([bag.path])
    cloud = read_cloud(scan.path)
    assert scan.stamp == START / 1e9
    np.testing.assert_array_equal(cloud.points, SCANS[0])
    np.testing.assert_array_equal(cloud.fields["line"], np.arange(200) % 4)
    np.testing.assert_allclose(point_times(cloud, scan.stamp), np.arange(200) * 5e-4)


def test_a_laser_scan_counts_only_if_named_or_alone(tmp_path):
    with Bag(tmp_path) as bag:
        ranges = np.array([1, 2, np.inf, 0.01, 30], "f4")
        values = 0, 2 * np.pi, np.pi / 2, 0.01, 0.1, 0.1, 30, ranges, np.zeros(0, "f4")
        bag.write("/scan", START, bag.new("sensor_msgs/LaserScan", bag.header(START, ""), *values))
        bag.write("/points", START, bag.cloud(START, SCANS[0]))
    assert len(read_cloud(bag.path)) == 200
    expected = [[1, 0, 0], [0, 2, 0], *[[np.nan] * 3] * 3]
    np.testing.assert_allclose(read_cloud(f"{bag}:/scan").points, expected, atol=1e-6)


def test_empty_scans_and_missing_stamps(tmp_path):
    with Bag(tmp_path) as bag:
        for index, points in enumerate([SCANS[0], SCANS[1][:0], SCANS[2] * np.nan, SCANS[3]]):
            bag.write("/points", START + index * 10**9, bag.cloud(0, points))
    first, second = list_scans([bag.path])
    assert (second.path[-2:], second.stamp - first.stamp) == ("@3", 3)
    assert "times of recording" in first.notes[0]
    assert first.notes[1].endswith("as they have no points: 2")


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("", "several topics hold scans: /left, /right; choose one"),
        (":/rear", "there is no topic /rear; it has /left, /odom, /right"),
        (":/odom", "/odom holds poses, and not scans; those that do: /left, /right"),
        (":/left", "these are 2 scans, and not one cloud"),
        (":/left@2", "/left has 2 messages, numbered from 0"),
        (":/left@1-0", "expected :TOPIC"),
    ],
)
def test_an_address_that_names_no_one_scan(tmp_path, key, cause):
    with Bag(tmp_path, "mcap") as bag:
        for topic in ("/left", "/left", "/right"):
            bag.write(topic, START, bag.cloud(START, SCANS[0]))
        bag.write("/odom", START, bag.odometry(START, np.eye(4)))
    with pytest.raises(InputError, match=f"^{re.escape(f'{bag}{key}')}: .*{cause}"):
        read_cloud(f"{bag}{key}")


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_off_recording_is_refused(tmp_path, form):
    path = recorded(tmp_path, form)
    file = max(path.iterdir(), key=lambda file: file.stat().st_size) if path.is_dir() else path
    data = file.read_bytes()
    for size in (20, 100, len(data) // 2, len(data) - 4096, len(data) - 512, len(data) - 3):
        file.write_bytes(data[:size])
        with pytest.raises(InputError, match=r"cut off.*(nothing was read|broke off after)"):
            list_scans([path])


def test_a_bag_whose_recorder_was_stopped(tmp_path):
    path = recorded(tmp_path, "sqlite3")
    metadata = path / "metadata.yaml"
    metadata.write_text(metadata.read_text().replace("message_count: 12", "message_count: 20"))
    (path / "drive.db3-wal").write_bytes(b"pending")
    notes = "\n".join(list_scans([path])[0].notes)
    assert "read 12 of its 20 messages" in notes
    assert "drive.db3-wal has messages" in notes
    metadata.unlink()
    with pytest.raises(InputError, match=r"no metadata.yaml.*name a file such as .*drive.db3$"):
        list_scans([path])


def test_a_split_bag_whose_clock_was_set_back(tmp_path):
    for name, first in (("a", 6), ("b", 0)):
        with Bag(tmp_path / name, "sqlite3") as bag:
            for index in range(first, first + 6):
                stamp = START + index * STEP
                bag.write("/points", stamp, bag.cloud(stamp, SCANS[index]))
    path = tmp_path / "a" / "drive"
    shutil.move(bag.path / "drive.db3", path / "second.db3")
    metadata = path / "metadata.yaml"
    metadata.write_text(re.sub(r"( *- )drive.db3\n", r"\g<0>\1second.db3\n", metadata.read_text()))
    for number in (4, 2, 8, 3, 11):
        cloud = read_cloud(f"{path}:@{number}")
        np.testing.assert_array_equal(cloud.points, SCANS[(number + 6) % 12])
    assert list_scans([path])[0].notes[0].endswith("not after the one before: 1")


def test_a_packed_recording_is_named(tmp_path):
    packed = tmp_path / "drive.bag.gz"
    packed.write_bytes(gzip.compress(recorded(tmp_path).read_bytes()))
    with pytest.raises(InputError, match="a piped or packed ROS bag"):
        read_cloud(packed)


def test_a_name_that_rosbags_cannot_open_is_not_called_damage(tmp_path):
    database = recorded(tmp_path, "bare.db3")
    with pytest.raises(InputError, match="a path with # in it"):
        list_scans([shutil.copy(database, tmp_path / "run#2.db3")])
    with pytest.raises(InputError, match=r"must end in \.mcap"):
        list_scans([recorded(tmp_path / "b", "bare.mcap").rename(tmp_path / "run.bag")])
