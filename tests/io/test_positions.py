"""Tables of positions, as receivers, EXIF tools, ROS and spreadsheets save them."""

import io

import numpy as np
import pytest

from regcli.core.errors import InputError
from regcli.io.positions import may_be_degrees, parse
from rigs import drive, flight

NOON = 1717156800.0  # 2024-05-31T12:00:00Z


def read(content, in_degrees=None):
    return parse(content.replace("|", "\n").encode(), in_degrees, None)


@pytest.mark.parametrize(
    "content",
    [
        "1717156800.5 1.5 2 3|1717156801.5 4 5 6",
        "1717156800500,1.5,2,3,|1717156801500,4,5,6,",
        "2024-05-31T12:00:00.5Z,1.5,2,3|2024-05-31T14:00:01.5+02:00,4,5,6",
        "My run||z;Time [ms];y;x;quality|3;1717156800500;2;1,5;good|6;1717156801500;5;4;bad",
        "# t northing easting height|1717156800.5 2 1.5 3|1717156801.5 5 4 6",
        "sec,nanosec,x (m),y (m),z (mm)|1717156800,5e8,1.5,2,3000|1717156801,5e8,4,5,6000",
        "%time,field.header.stamp,field.point.x,field.point.y,field.point.z"
        "|1717156900e9,1717156800.5e9,1.5,2,3|1717156901e9,1717156801.5e9,4,5,6",
        "date,time,x,y,z|2024/05/31,12:00:00.5,1.5,2,3|2024/05/31,12:00:01.5,4,5,6",
    ],
)
def test_positions_by_time(content):
    found = read(content)
    np.testing.assert_allclose(found.positions, [[1.5, 2, 3], [4, 5, 6]])
    np.testing.assert_allclose(found.stamps - NOON, [0.5, 1.5], atol=1e-6)
    assert found.format == "positions" and not found.has_rotation.any()


@pytest.mark.parametrize(
    ("content", "in_degrees"),
    [
        ("name lat lon alt|a.jpg -33.5 -70.25 30.48|b.jpg -33.6 -70.5 0", None),
        ("a.jpg -33.5 -70.25 30.48 0.02|b.jpg -33.6 -70.5 0 0.02", True),
        ("image,x,y,z|a.jpg,-70.25,-33.5,30.48|b.jpg,-70.5,-33.6,0", True),
        ("Longitude,Latitude,Alt (ft),File|-70.25,-33.5,100,a.jpg|-70.5,-33.6,0,b.jpg", None),
        (
            "#Label,X/Longitude,Y/Latitude,Z/Altitude|a.jpg,-70.25,-33.5,30.48|b.jpg,-70.5,-33.6,0",
            None,
        ),
        (
            "SourceFile,GPSLatitude,GPSLatitudeRef,GPSLongitude,GPSLongitudeRef,GPSAltitude"
            "|a.jpg,33.5,S,70.25,W,30.48|b.jpg,-33.6,S,70.5,West,0",
            None,
        ),
    ],
)
def test_degrees_by_name(content, in_degrees):
    found = read(content, in_degrees)
    np.testing.assert_allclose(found.positions, [[-70.25, -33.5, 30.48], [-70.5, -33.6, 0]])
    assert (found.format, found.names, found.stamps) == ("gps", ("a.jpg", "b.jpg"), None)


def test_what_was_assumed_is_noted():
    found = read("time,lat,lon|2024-05-31 12:00:00,0,0|2024-05-31 12:00:01,47.5,11.25")
    np.testing.assert_array_equal(found.positions, [[np.nan] * 3, [11.25, 47.5, 0]])
    assert found.stamps[0] == NOON
    assert all(words in " ".join(found.notes) for words in ("UTC", "taken as 0", "on line 2"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("time lat lon alt|1 4730.5 1115.2 600|2 4730.6 1115.3 600", "4730.5 is no latitude"),
        ("5 1 2 3|2 4 5 6|7 7 8 9|1 1 1 1", "does not rise"),
        ("1 2 3 1717156800|4 5 6 1717156801", "does not rise"),
        ("1717156800 47.5 11.25|1717156801 47.6 11.3", "not x, y and z"),
        ("1 1 2 3 9 9|2 4 5 6 9 9", "6 columns"),
        ("time,x,y|1,2,3|2,3,4", "neither poses nor positions"),
        ("time,x,y,z|1,1,2,3|,4,5,6", "line 3 has no time"),
        ("time,x,y,z|01/02/2024 12:00,1,2,3|01/02/2024 12:01,4,5,6", "line 2: .* is no time"),
        ("t,lat,latitude,lon|1,2,3,4|2,3,4,5", "mean the same"),
    ],
)
def test_what_is_in_doubt_is_refused(content, words):
    with pytest.raises(InputError, match=words):
        read(content)


def test_an_array_of_times_and_positions():
    np.save(file := io.BytesIO(), np.c_[flight().stamps, flight().positions])
    found = parse(file.getvalue(), None, None)
    assert (found.stamps == flight().stamps).all() and (found.positions == flight().positions).all()


def test_degrees_are_told_from_lengths():
    for poses in (flight(), drive()):
        assert may_be_degrees(poses.positions / [111e3, 75e3, 1] + [47.5, 11.25, 600])
        for shift in (0, [47.5, 11.25, 600], [5e5, 5e6, 0]):
            assert not may_be_degrees(poses.positions / 10 + shift)


@pytest.mark.parametrize("more", ["", " 90 0 0 0.02 0.05"])
@pytest.mark.parametrize(
    "system, in_degrees, format",
    [
        ("EPSG:4326", None, "gps"),
        ("EPSG:4326", True, "gps"),
        ("+proj=longlat +datum=WGS84 +no_defs", None, "gps"),
        ("WGS84 UTM 32N", None, "positions"),
        ("EPSG:32632", None, "positions"),
    ],
)
def test_opendronemaps_geotags_have_the_longitude_first(system, in_degrees, format, more):
    found = read(f"{system}|a.jpg 11.5 48.25 500{more}|b.jpg 11.75 48.5 501{more}", in_degrees)
    assert found.positions.tolist() == [[11.5, 48.25, 500], [11.75, 48.5, 501]]
    assert (found.format, found.names, found.notes) == (format, ("a.jpg", "b.jpg"), ())


@pytest.mark.parametrize("angle", ['"48 deg 8\' 12.30"" N"', "48°08'12.3"])
def test_minutes_and_seconds_are_named(angle):
    with pytest.raises(InputError, match="degrees, minutes and seconds"):
        read(f"SourceFile,GPSLatitude,GPSLongitude|a.jpg,{angle},{angle}|b.jpg,{angle},{angle}")


@pytest.mark.parametrize(
    "title, value",
    [("AltFt", 100), ("altitudeFeet", 100), ("alt_mm", 30480), ("HeightCm", 3048), ("alt", 30.48)],
)
def test_a_height_is_in_the_unit_of_its_title(title, value):
    found = read(f"name,lat,lon,{title}|a.jpg,1.25,1.5,{value}")
    np.testing.assert_allclose(found.positions, [[1.5, 1.25, 30.48]])


@pytest.mark.parametrize("unit, factor", [(" (Grad)", 1), (" [grados]", 1), ("_rad", 180 / np.pi)])
def test_only_radians_are_taken_for_radians(unit, factor):
    found = read(f"name,lat{unit},lon{unit},alt|a.jpg,1.25,1.5,9")
    np.testing.assert_allclose(found.positions, [[1.5 * factor, 1.25 * factor, 9]])


@pytest.mark.parametrize(
    "titles, expected",
    [("north,east,up", [2, 1, 3]), ("E,N,U", [1, 2, 3]), ("east_m,north_m,down_m", [2, 1, 3])],
)
def test_local_frames_are_right_handed(titles, expected):
    assert read(f"time,{titles}|0.5,1,2,3|1.5,4,5,6").positions[0].tolist() == expected
