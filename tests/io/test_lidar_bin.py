"""KITTI and nuScenes scans, which their own tools read with `numpy.fromfile`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import TRUTH
from regcli import InputError
from regcli.core.cloud import Cloud
from regcli.io import lidar_bin
from regcli.io.clouds import read_cloud, write_cloud
from regcli.io.hints import Hints


def sweep(count, width, seed=0):
    """A spinning lidar with 32 beams."""
    rng = np.random.default_rng(seed)
    ring = np.arange(count) % 32
    azimuth = np.linspace(0, 6.28, count)
    elevation = np.radians(1.3 * ring - 30)
    level = np.cos(elevation)
    directions = [level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)]
    points = rng.uniform(2, 50, count) * directions
    intensity = rng.random(count) if width == 4 else rng.integers(0, 256, count)
    return np.column_stack([*points, intensity, ring, rng.random(count)])[:, :width].astype("<f4")


def read(table, name="scan.bin", **told):
    return lidar_bin.read(bytes(table), Hints(name=name, **told))


@given(
    st.sampled_from([100, 333, 1000, 34720]),
    st.sampled_from([4, 5]),
    st.sampled_from(["a.bin", "a.pcd.bin", "-"]),
)
def test_content_decides_whatever_the_name(count, width, name):
    table = sweep(count, width)
    cloud = read(table, name)
    np.testing.assert_array_equal(np.column_stack([cloud.points, *cloud.fields.values()]), table)
    assert list(cloud.fields) == ["intensity", "ring"][: width - 3]
    assert bool(cloud.notes) == (width == 4 and name == "a.pcd.bin")


@pytest.mark.parametrize("width", [3, 6])
def test_other_widths_need_the_flag(width):
    table = sweep(2000, width)
    with pytest.raises(InputError, match=f"--bin-columns {width}"):
        read(table)
    np.testing.assert_array_equal(read(table, bin_columns=width).points, table[:, :3])


def test_where_content_cannot_tell():
    values = np.random.default_rng(0).normal(size=2000).astype("<f4")
    with pytest.raises(InputError, match="--bin-columns 4 or --bin-columns 5"):
        read(values)
    assert len(read(values, "A.PCD.BIN")) == 400
    for cut, rows in ((4, 499), (5, 399)):
        cloud = read(values[:-cut])
        assert len(cloud) == rows and "--bin-columns" in cloud.notes[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (bytes(sweep(1000, 4))[:-20], "multiple of 16 bytes.*truncated"),  # whole rows of five
        (bytes(sweep(1000, 5))[:-16], "multiple of 20 bytes.*truncated"),  # whole rows of four
        (b"\0", "truncated"),
        (np.random.default_rng(0).normal(size=(1000, 4)).tobytes(), "float32"),
        (np.random.default_rng(0).bytes(1616), "float32"),
        (b"CCB2" + bytes(12), "CloudCompare"),
    ],
    ids=range(6),
)
def test_damage_is_named(data, cause):
    with pytest.raises(InputError, match=cause):
        read(data)


@pytest.mark.parametrize(("name", "width"), [("bin", 4), ("pcd.bin", 5), ("bin", 5), ("bin", 6)])
def test_a_moved_scan_keeps_its_columns(tmp_path, name, width):
    table = sweep(200, width)
    table.tofile(tmp_path / f"in.{name}")
    cloud = read_cloud(tmp_path / f"in.{name}", bin_columns=width)
    out = tmp_path / f"out.{name}"
    assert write_cloud(out, cloud.moved(TRUTH)) == []
    expected = np.c_[TRUTH.apply(table[:, :3]), table[:, 3:]].astype("f4")
    np.testing.assert_array_equal(np.fromfile(out, "<f4").reshape(-1, width), expected)


def test_what_a_scan_cannot_hold_is_reported(tmp_path):
    table = sweep(200, 5)
    out = tmp_path / "out.bin"
    assert write_cloud(out, read(table, "a.pcd.bin"))[0].endswith(": ring")
    np.testing.assert_array_equal(np.fromfile(out, "<f4").reshape(-1, 4), table[:, :4])
    (warning,) = write_cloud(
        out, Cloud(table[:, :3] + np.array([5e5, 4e6, 0]), {"red": table[:, 4]})
    )
    assert "rounds them by up to 0.2" in warning and "red" in warning
    assert not read_cloud(out).fields["intensity"].any()
