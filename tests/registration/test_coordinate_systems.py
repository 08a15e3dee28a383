"""Degrees, units, and the coordinate system of what is written, as laspy reads it."""

import json
from pathlib import Path

import laspy
import numpy as np
import pytest
from pyproj import CRS

import regcli
from helpers import RIGID, miss, scene
from regcli import InputError, Sim3
from regcli.bench import scenes
from surface import run_here

POINTS = scene(np.random.default_rng(0))
DEGREES = POINTS / [75200, 111200, 1] + [11.25, 47.5, 600]
US_FOOT = 1200 / 3937
UTM = Sim3(translation=np.array([5e5, 5.4e6, 300]))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def room():
    """Two scans of one room, in one frame."""
    world = scenes.World.random(0)
    eyes = (2.0, 3.0, 2.1), (2.2, 2.8, 2.1)
    scans = [world.scan(eye, scenes.camera(110, 80), 0.1 * k, seed=k) for k, eye in enumerate(eyes)]
    return [pose.apply(points[np.isfinite(points).all(axis=1)]) for points, pose in scans]


def las(path, points, system, point_format=1, standard_time=True):
    """Point format 1 gets GeoTIFF keys, and 6 WKT."""
    file = laspy.create(point_format=point_format)
    if system:
        file.header.add_crs(CRS(system))
    file.header.global_encoding.gps_time_type = laspy.header.GpsTimeType(standard_time)
    file.header.offsets = points[0]
    file.header.scales = np.ptp(points, axis=0) * 1e-8
    file.x, file.y, file.z = points.T
    file.gps_time = 3e8 + np.arange(len(points))
    file.write(path)
    return path


def code_of(path):
    system = laspy.read(path).header.parse_crs()
    return system and system.to_epsg()


@pytest.mark.parametrize(("system", "point_format"), [("EPSG:4326", 1), ("EPSG:4258+7837", 6)])
def test_degrees_are_refused_by_every_command_that_aligns(system, point_format):
    files = las("a.las", POINTS, None), las("b.las", DEGREES, system, point_format)
    Path("list.txt").write_text("a.las b.las\n")
    for words in (("align", *files), ("merge", *files, "-o", "out"), ("batch", "list.txt")):
        run = run_here(*words)
        assert run.returncode == 2
        assert "b.las: the coordinates are longitude and latitude" in run.stdout + run.stderr
        assert "EPSG:32632" in run.stdout + run.stderr
    assert run_here("convert", "b.las", "b.ply").returncode == 0
    assert "look like longitude" in regcli.align("b.ply", "b.ply", force=True).warnings[0]


def test_columns_in_degrees_are_refused_even_if_chosen():
    np.savetxt("a.csv", DEGREES, delimiter=",", header="lng,lat,alt", comments="")
    with pytest.raises(InputError, match="are longitude and latitude"):
        regcli.align("a.csv", "a.csv", columns="1,2,3")


def test_a_declaration_that_the_coordinates_disprove_is_ignored():
    files = las("a.las", POINTS, None), las("b.las", UTM.apply(POINTS), "EPSG:4326")
    result = regcli.align(*files, aligned="moved.las")
    assert "too large to be angles" in result.warnings[0] and code_of("moved.las") is None


@pytest.mark.parametrize("formats", [(1, 6), (6, 1)])
@pytest.mark.parametrize("codes", [(32633, 25832), (None, 25832), (32633, None)])
def test_outputs_carry_the_targets_system(formats, codes):
    clouds = POINTS, (UTM @ RIGID).apply(POINTS)
    files = map(las, ("a.las", "b.laz"), clouds, codes, formats)
    result = regcli.align(*files, aligned="moved.laz", residuals="residuals.las")
    for path in ("moved.laz", "residuals.las"):
        written = laspy.read(path)
        assert code_of(path) == codes[1]
        assert written.header.global_encoding.gps_time_type == 1
        np.testing.assert_allclose(written.xyz, clouds[1], rtol=0, atol=1e-5)
    np.testing.assert_array_equal(written.residual, result.point_residuals)
    expected = {25832: ["reproject one first"] * bool(codes[0]), None: ["target declares none"]}
    for words, warning in zip(expected[codes[1]], result.warnings, strict=True):
        assert words in warning


def test_other_formats_on_either_side_and_a_batch():
    np.save("a.npy", POINTS)
    las("b.las", UTM.apply(POINTS), 25832)
    line = {"source": "a.npy", "target": "b.las", "aligned": "moved.las", "residuals": "moved.ply"}
    Path("list.txt").write_text(json.dumps(line) + "\n")
    report = json.loads(run_here("batch", "list.txt").stdout)
    assert code_of("moved.las") == CRS(report["target_crs"]["wkt"]).to_epsg() == 25832
    assert report["source_crs"] is None
    (warning,) = report["warnings"]
    assert warning.startswith("moved.ply") and "coordinate reference system" in warning


def test_apply_doubts_the_system_after_a_move_and_convert_does_not():
    las("a.las", UTM.apply(POINTS), 25832)
    np.savetxt("shift.txt", Sim3(translation=np.ones(3)).matrix)
    warning = "coordinate system (ETRS89 / UTM zone 32N) may no longer hold"
    assert warning in run_here("apply", "shift.txt", "a.las", "b.las").stderr
    assert "warning" not in run_here("convert", "a.las", "c.laz").stderr
    assert code_of("b.las") == code_of("c.laz") == 25832


def test_units_are_named_with_their_scale():
    files = las("feet.las", POINTS / US_FOOT, 2263), las("metres.las", POINTS, 32118)
    result = regcli.align(*files)
    assert result.scale == pytest.approx(US_FOOT)
    assert result.warnings[0] == (
        "feet.las is in US survey feet and metres.las in metres, "
        "which implies a scale of 0.3048006096"
    )
    mislabelled = regcli.align(las("wrong.las", POINTS, 2263), files[1])
    assert "a scale of 1, against the declared units" in mislabelled.warnings[-1]


def test_shapes_are_aligned_at_the_scale_of_their_units(room):
    truth = UTM @ Sim3(US_FOOT, RIGID.rotation)
    source = truth.inverse().apply(UTM.apply(room[0]))
    result = regcli.align(las("a.las", source, 2263), las("b.las", UTM.apply(room[1]), 32118))
    assert result.scale == pytest.approx(US_FOOT, rel=1e-12)
    assert miss(result.transform, truth, source) < 0.03


def test_heights_in_another_unit():
    mixed = las("mixed.las", POINTS / [1, 1, US_FOOT], "EPSG:26918+6360", 6)
    with pytest.raises(InputError, match=r"metres with heights in US survey feet.*no one scale"):
        regcli.align(mixed, las("metres.las", POINTS, "EPSG:26918+5703", 6))
    (warning,) = regcli.align(mixed, mixed).warnings
    assert "any tilt distorts it" in warning


@pytest.mark.parametrize("second_is_standard", [True, False])
def test_a_merge_keeps_the_first_system_and_the_kind_of_time(room, second_is_standard):
    first = las("a.las", UTM.apply(room[0]), 25832)
    second = las("b.laz", RIGID.apply(room[1]), 32633, 6, second_is_standard)
    report = json.loads(
        run_here("merge", first, second, "-o", ".", "--format=laz", "--json").stdout
    )
    merged = laspy.read("merged.laz")
    assert code_of("merged.laz") == 25832 and report["crs"]["name"] == "ETRS89 / UTM zone 32N"
    assert merged.header.global_encoding.gps_time_type == 1
    assert merged.gps_time.min() == (3e8 if second_is_standard else 0)
    assert "b.laz is in WGS 84 / UTM zone 33N" in report["warnings"][0]
    assert any("GPS week" in warning for warning in report["warnings"]) != second_is_standard
