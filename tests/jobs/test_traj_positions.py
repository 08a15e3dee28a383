"""`traj` with slow references, positions by name, and latitude and longitude."""

import json
from dataclasses import replace

import numpy as np
import pytest

from helpers import TRUTH, miss
from regcli.core.errors import InputError
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Image
from regcli.io.trajectories import write_trajectory
from regcli.jobs.traj.association import associate_by_name
from regcli.jobs.traj.run import run
from rigs import START, compared, drive, flight, located, seen
from surface import run_here

ORIGIN = {"latitude": 47.5, "longitude": 11.25, "height": 600.0}
ESTIMATE = seen(drive())


def geodetic(enu):
    """Latitude, longitude and height on WGS 84, by the textbook's formulas and without PROJ."""
    a, e2 = 6378137.0, 6.69437999014e-3
    lat, lon, height = np.radians(47.5), np.radians(11.25), 600.0
    up = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    east = np.array([-np.sin(lon), np.cos(lon), 0])
    normal = a / np.sqrt(1 - e2 * np.sin(lat) ** 2)
    origin = up * (normal * np.array([1, 1, 1 - e2]) + height)
    x, y, z = (origin + enu @ np.array([east, np.cross(up, east), up])).T
    for _ in range(10):
        normal = a / np.sqrt(1 - e2 * np.sin(lat) ** 2)
        lat = np.arctan2(z + e2 * normal * np.sin(lat), np.hypot(x, y))
    height = np.hypot(x, y) / np.cos(lat) - normal
    return np.c_[np.degrees(lat), np.degrees(np.arctan2(y, x)), height]


@pytest.fixture
def files(tmp_path):
    """Fixes at 1 Hz, 4 ms off the estimate's times: 4 cm at this speed."""
    fixes = drive(np.arange(29) + 0.004)
    rows = np.c_[fixes.stamps, geodetic(fixes.positions - fixes.positions[0])]
    write_trajectory(tmp_path / "estimate.txt", ESTIMATE)
    np.savetxt(tmp_path / "gps.csv", rows, "%.11f", ",", header="time,lat,lon,alt", comments="")
    np.savetxt(tmp_path / "bare.txt", rows, "%.11f")
    return tmp_path / "estimate.txt", tmp_path / "gps.csv"


def test_a_path_fitted_to_gps_is_within_a_centimetre(files):
    done = run_here("traj", *files, "--json")
    report = json.loads(done.stdout)
    due = Sim3(translation=-drive([0.004]).positions[0]) @ TRUTH
    assert miss(Sim3.from_matrix(report["matrix"]), due, ESTIMATE.positions) < 0.001
    assert (report["crs"], report["crs_origin"]) == ("ENU", pytest.approx(ORIGIN))
    assert (report["interpolated"], report["rotations"]) == ("estimate", "missing")
    assert not report["warnings"] and "none: the reference has no rotations" in done.stderr


def test_a_named_projection_and_its_unit(files):
    from pyproj import Transformer

    found = run(*files, crs="epsg:32632")
    latitude, longitude, height = geodetic(drive().positions - drive([0.004]).positions).T
    due = np.c_[*Transformer.from_crs(4326, 32632).transform(latitude, longitude), height]
    assert np.abs(found.fit.apply(ESTIMATE.positions) - due).max() < 0.01
    assert found.projection.name == "EPSG:32632" and not found.result.warnings

    feet = run(*files, crs="+proj=utm +zone=32 +datum=WGS84 +units=ft")
    np.testing.assert_allclose(feet.reference.positions * 0.3048, found.reference.positions)
    assert run(*files, crs="EPSG:4978").result.scale == pytest.approx(TRUTH.scale, 1e-5)
    assert "heights are kept" in run(*files, crs="EPSG:32632+5773").result.warnings[0]
    assert "scales distances here by 1.48" in run(*files, crs="EPSG:3857").result.warnings[0]


@pytest.mark.parametrize(
    ("crs", "words"),
    [("EPSG:4326", "must name a projection"), ("EPSG:1", "no known"), ("EPSG:2065", "left-handed")],
)
def test_a_crs_that_cannot_hold_the_result(files, crs, words):
    with pytest.raises(InputError, match=words):
        run(*files, crs=crs)


def test_degrees_are_never_taken_for_lengths(files):
    bare, tum = files[0].with_name("bare.txt"), files[0].with_name("tum.txt")
    np.savetxt(tum, np.c_[np.loadtxt(bare), np.tile([0, 0, 0, 1], (29, 1))], "%.11f")
    for path in (bare, tum):
        with pytest.raises(InputError, match="look like latitude"):
            run(files[0], path)
        assert run(files[0], path, reference_format="gps").ate["translation"]["max"] < 0.001
    with pytest.raises(InputError, match="neither file has them"):
        run(files[0], files[0], crs="EPSG:32632")


def test_two_files_in_degrees_share_one_origin(files):
    lines = files[1].read_text().splitlines()
    (later := files[1].with_name("later.csv")).write_text("\n".join(lines[:1] + lines[9:]))
    assert run(later, files[1], no_align=True).ate["translation"]["max"] < 1e-6


@pytest.mark.parametrize("slow_estimate", [False, True])
def test_too_few_nearest_times_are_interpolated_with_a_note(slow_estimate):
    fast, slow = flight(), flight(np.arange(29) + 0.05)
    estimate, reference = (seen(slow), fast) if slow_estimate else (seen(fast), slow)
    found = compared(estimate, reference)
    assert found.pairs.interpolated == ("reference" if slow_estimate else "estimate")
    assert found.result.pairs == np.isfinite(found.result.point_residuals).sum() == 29
    assert miss(found.fit, TRUTH, estimate.positions) < 0.003
    assert found.rpe["rotation_degrees"]["max"] < 0.1 and "interpolated" in found.result.warnings[0]
    assert compared(estimate, reference, interpolate=True).result.warnings == []
    assert compared(estimate, reference, interpolate=False).result.code == "too_few_pairs"


def test_poses_keep_evos_nearest_times_and_interpolation_needs_times():
    reference = flight(np.arange(29) + 0.004)
    assert compared(seen(flight()), reference).pairs.interpolated is None
    assert compared(seen(flight()), located(reference)).pairs.interpolated == "estimate"
    with pytest.raises(InputError, match="--interpolate needs times"):
        compared(replace(reference, stamps=None), reference, interpolate=True)


def test_known_cameras_pair_by_name_in_any_order(tmp_path):
    images = tuple(Image(str(row + 1), "1", f"run/{row:04d}.jpg", "") for row in range(300))
    write_trajectory(model := tmp_path / "images.txt", replace(ESTIMATE, images=images), "colmap")
    rows = [f"{row:04d}.JPG {x} {y} {z}" for row, (x, y, z) in enumerate(drive().positions)]
    (known := tmp_path / "known.txt").write_text("\n".join([*rows[::-40], "other.jpg 1 2 3"]))
    found = run(model, known)
    assert (found.association, found.result.pairs) == ("name", 8)
    np.testing.assert_allclose(found.result.matrix, TRUTH.matrix, atol=1e-9)

    known.write_text("\n".join(f"dji_{row}" for row in rows))
    assert "'run/0000.jpg', and the reference such as 'dji_0000" in run(model, known).result.reason


def test_a_name_that_two_folders_share_pairs_with_neither():
    estimate = ["left/01.png", "right/01.png", "left/02.png", f"{START}.png"]
    rows = associate_by_name(estimate, [str(START), "2", "1"])
    assert (rows.estimate.tolist(), rows.reference.tolist()) == ([2, 3], [1, 0])
