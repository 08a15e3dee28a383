"""Folders as lists of scans, and the times of scans and of their points."""

import os

import numpy as np
import pytest

from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.io.sweeps import list_scans, point_times

STAMP = 1_700_000_000.25
SHARES = np.linspace(0, 0.1, 500)
POINTS = np.random.default_rng(0).normal(size=(500, 3))


def folder_of(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names.split():
        (folder / name).write_text("1 2 3\n")
    return folder


def names_of(scans):
    return " ".join(os.path.basename(scan.path) for scan in scans)


@pytest.mark.parametrize(
    ("present", "taken", "left_out"),
    [
        ("s10.ply S9.PLY s1.ply.gz .s2.ply notes.md", "s1.ply.gz S9.PLY s10.ply", None),
        ("0.bin 1.bin 0.txt 1.txt 0.png 1.png 2.png poses.txt truth.npy", "0.bin 1.bin", None),
        ("1.txt 2.txt calib.txt gt_poses.txt README.txt", "1.txt 2.txt", None),
        ("hall.ply door.pcd roof.laz", "door.pcd hall.ply roof.laz", None),
        ("1.png 2.png K.txt", "1.png 2.png", None),
        ("1.pcd 2.pcd 3.pcd map.pcd", "1.pcd 2.pcd 3.pcd", "map.pcd"),
        ("1.pcd 2.pcd 2.ply", "1.pcd 2.pcd", "2.ply"),
        ("scan.ply scan1.ply scan2.ply scan3.ply", "scan.ply scan1.ply scan2.ply scan3.ply", None),
    ],
)
def test_a_folder_gives_its_scans_in_natural_order(tmp_path, present, taken, left_out):
    scans = list_scans([folder_of(tmp_path, present)])
    assert names_of(scans) == taken
    assert {scan.stamp for scan in scans} == {None}
    notes = [note for scan in scans for note in scan.notes]
    assert [note.rpartition(": ")[2] for note in notes] == ([left_out] if left_out else [])


@pytest.mark.parametrize(
    "names",
    [
        "1700000000.05.pcd 1700000000.5.pcd",
        "1700000000050.bin 1700000000500.bin",
        "1700000000050000.bin 1700000000500000.bin",
        "1700000000050000000.ply 1700000000500000000.ply",
        "cloud_1700000000_50000000.pcd cloud_1700000000_500000000.pcd",
        "n015-2018-07-24__LIDAR_TOP__1700000000050000.pcd.bin n008__1700000000500000.pcd.bin",
    ],
)
def test_names_give_times_and_the_order(tmp_path, names):
    scans = list_scans([folder_of(tmp_path, names)])
    assert names_of(scans) == names
    assert [scan.stamp for scan in scans] == [1700000000.05, 1700000000.5]


@pytest.mark.parametrize(
    "names", ["0000000001.bin 0000000002.bin", "2023010112.las 2023010113.las"]
)
def test_counters_and_dates_are_not_times(tmp_path, names):
    assert [scan.stamp for scan in list_scans([folder_of(tmp_path, names)])] == [None, None]


def test_kitti_times_serve_a_folder_and_files_chosen_from_it(tmp_path):
    folder = folder_of(tmp_path / "velodyne", "000000.bin 000001.bin 000003.bin")
    (tmp_path / "times.txt").write_text("0.000000e+00\n1.0e-01\n0.2\n0.3\n0.4\n")
    assert [scan.stamp for scan in list_scans([folder])] == [0, 0.1, 0.3]
    chosen = list_scans([folder / "000003.bin", folder / "000001.bin"])
    assert [scan.stamp for scan in chosen] == [0.3, 0.1]


def test_kitti_raw_dates(tmp_path):
    folder = folder_of(tmp_path / "data", "0000000000.bin 0000000001.bin")
    dates = "2011-09-26 13:02:25.250000000\n2011-09-26 13:02:25.500000000\n"
    (tmp_path / "timestamps.txt").write_text(dates)
    stamps = [scan.stamp for scan in list_scans([folder])]
    assert stamps == pytest.approx([1317042145.25, 1317042145.5], abs=1e-6)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("0\n1\n2\n", "3 times for 2 scans"), ("1\n0\n", "do not rise"), ("0 1\n1 2\n", "one time")],
)
def test_times_that_do_not_fit_are_not_used(tmp_path, content, cause):
    (folder_of(tmp_path, "a.ply b.ply") / "times.txt").write_text(content)
    first, second = list_scans([tmp_path])
    assert first.stamp is second.stamp is None
    assert cause in first.notes[0]


def test_a_folder_without_scans_names_its_folders(tmp_path):
    folder_of(tmp_path / "velodyne", "0.bin")
    with pytest.raises(InputError, match="no scans; name one of its folders: velodyne"):
        list_scans([tmp_path])


@pytest.mark.parametrize(
    ("name", "values", "stamp", "start"),
    [
        ("time", SHARES.astype("f4"), STAMP, 0),
        ("time", (SHARES - 0.1).astype("f4"), STAMP, -0.1),
        ("time", (SHARES + 0.001).astype("f4"), 0.1, 0.001),
        ("time", (SHARES * 1e3).astype("f4"), None, 0),
        ("t", (SHARES * 1e9).astype("u4"), STAMP, 0),
        ("offset_time", (SHARES * 1e9).astype(">u4"), STAMP, 0),
        ("timestamp", STAMP + SHARES, STAMP, 0),
        ("timestamp", STAMP + SHARES - 0.1, STAMP, -0.1),
        ("timestamp", 0.3 + SHARES, 0.3, 0),
        ("timestamp", (STAMP + SHARES - 0.05) * 1e9, STAMP, -0.05),
        ("timestamp", (1.5e9 + SHARES * 1e6).astype("u4"), STAMP, 0),
        ("scalar_Timestamp", STAMP + SHARES, None, 0),
        ("gps_time", 384_000 + SHARES, STAMP, 0),
    ],
)
def test_point_times_in_each_drivers_form(name, values, stamp, start):
    times = point_times(Cloud(POINTS, {name: values}), stamp)
    np.testing.assert_allclose(times, start + SHARES, atol=2e-6)


@pytest.mark.parametrize(
    "fields",
    [
        {"intensity": SHARES},
        {"time": np.zeros(500)},
        {"time": SHARES * 10},
        {"gps_time": SHARES * 1000},
        {"timestamp": STAMP + SHARES * 1000},
        {"timestamp": (STAMP + SHARES * 1000).astype("f4")},
    ],
)
def test_what_is_not_one_timed_sweep_has_no_point_times(fields):
    assert point_times(Cloud(POINTS, fields), STAMP) is None


def test_beams_without_a_return_do_not_set_the_unit():
    points, values = POINTS.copy(), STAMP + SHARES
    points[7], points[8], values[7:9] = np.nan, 0, (0, np.nan)
    times = point_times(Cloud(points, {"timestamp": values}), STAMP)
    np.testing.assert_allclose(times[9:], SHARES[9:], atol=1e-6)
    assert np.isfinite(times).all()
