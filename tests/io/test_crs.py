"""Coordinate systems as files declare them, against pyproj and laspy."""

import struct

import laspy
import numpy as np
import pytest
from pyproj import CRS

from helpers import scene
from regcli import read_cloud
from regcli.core.crs import GeoKeys
from regcli.io.clouds import write_cloud
from regcli.io.crs import from_columns, from_definition, same_projection

US_FOOT = 1200 / 3937
CUSTOM = CRS("+proj=tmerc +lon_0=11.3 +ellps=bessel +towgs84=598,73,418 +units=ft")


def keys(values):
    entries = b"".join(struct.pack("<4H", key, 0, 1, value) for key, value in values.items())
    return GeoKeys(struct.pack("<4H", 1, 1, 0, len(values)) + entries)


def facts(crs):
    return crs.geographic, *(unit and unit.metres for unit in (crs.unit, crs.height_unit))


@pytest.mark.parametrize("version", ["WKT1_GDAL", "WKT1_ESRI", "WKT2_2019"])
@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("EPSG:4326", (True, None, None)),
        ("EPSG:4269+5703", (True, None, 1)),
        ("EPSG:2263", (False, US_FOOT, None)),
        ("EPSG:26918+6360", (False, 1, US_FOOT)),
        (CUSTOM, (False, 0.3048, None)),
    ],
)
def test_wkt(system, expected, version):
    assert facts(from_definition(CRS(system).to_wkt(version))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({1024: 2, 2048: 4326}, (True, None, None)),
        ({2048: 4326, 4096: 5703}, (True, None, 1)),
        ({1024: 2, 2048: 32767}, (True, None, None)),
        ({1024: 2, 2048: 4326, 3072: 32632}, (False, 1, None)),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9003}, (False, US_FOOT, None)),
        ({1024: 1, 3072: 32118, 3076: 9003}, (False, US_FOOT, None)),
        ({1024: 1, 3072: 2263, 4096: 5703, 4099: 9003}, (False, US_FOOT, US_FOOT)),
        ({1024: 1, 3072: 2263, 4096: 5105, 4099: 9001}, (False, US_FOOT, 1)),
        ({1024: 3, 2048: 4978}, (False, 1, 1)),
    ],
)
def test_geotiff_keys_and_the_wkt_made_from_them(values, expected):
    crs = from_definition("", keys(values))
    assert facts(crs) == pytest.approx(expected)
    assert bool(crs.wkt) == (32767 not in values.values())
    assert not crs.wkt or facts(from_definition(crs.wkt)) == pytest.approx(expected)


def test_a_unit_key_keeps_the_projection():
    in_feet = CRS(from_definition("", keys({1024: 1, 3072: 32118, 3076: 9003})).wkt)
    assert in_feet.equals(CRS("EPSG:2263"))


def test_damaged_definitions_never_raise():
    rng = np.random.default_rng(0)
    wkt = CRS("EPSG:26918+6360").to_wkt("WKT1_GDAL")
    for _ in range(40):
        start, stop = sorted(rng.integers(30, len(wkt), 2))
        assert from_definition(wkt[:start] + wkt[stop:]).wkt
        codes = rng.choice([0, 1, 2, 4326, 4978, 4979, 5703, 7415, 9003, 9102, 32632, 32767], 6)
        values = dict(zip((1024, 2048, 3072, 3076, 4096, 4099), codes, strict=True))
        crs = from_definition("", keys(values))
        assert crs is None or crs.keys == keys(values)
    assert from_definition("unknown") is from_definition("", GeoKeys(b"\1")) is None
    assert from_definition('GEOGCS["cut off",').geographic


def test_projections_are_compared_without_heights_or_dialect():
    systems = ("EPSG:32632", CRS("EPSG:32632+5773").to_wkt("WKT1_ESRI"), "EPSG:32633")
    utm, with_heights, next_zone = map(from_definition, systems)
    assert (same_projection(utm, with_heights), same_projection(utm, next_zone)) == (True, False)


def test_column_names():
    for titles in ("lon,lat,alt", "Latitude (deg),Longitude (deg),h", "GPS_LAT,GPS_LNG"):
        assert from_columns(titles.split(",")).geographic
    assert facts(from_columns(["X (ft)", "Y [ft]", "z_m"])) == (False, 0.3048, 1)
    assert from_columns(["along", "lateral", "up"]) is from_columns(list("xyz")) is None


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 1), ("1.4", 1), ("1.4", 6)])
@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        (("EPSG:25832+7837",), CRS("EPSG:25832+7837")),
        ((CUSTOM.to_wkt("WKT1_GDAL"),), CRS(CUSTOM.to_wkt("WKT1_GDAL"))),
        (("", keys({1024: 1, 3072: 2263})), CRS("EPSG:2263")),
        (("",), None),
    ],
)
def test_laspy_reads_the_system_that_replaced_a_files_own(
    tmp_path, version, point_format, definition, expected
):
    las = laspy.create(file_version=version, point_format=point_format)
    las.header.add_crs(CRS("EPSG:32633"))
    las.x, las.y, las.z = scene(np.random.default_rng(0), 20).T
    las.write(tmp_path / "a.las")
    cloud = read_cloud(tmp_path / "a.las").with_crs(from_definition(*definition))
    assert write_cloud(tmp_path / "b.laz", cloud) == []
    after = laspy.read(tmp_path / "b.laz")
    np.testing.assert_array_equal(after.xyz, las.xyz)
    found = after.header.parse_crs()
    assert found == expected or found.to_epsg() == expected.to_epsg() is not None
    uses_wkt = point_format == 6 or (version == "1.4" and expected is not None)
    assert after.header.global_encoding.wkt == uses_wkt
    if version == "1.2" and definition[0].startswith("EPSG"):
        stored = {
            key.id: key.value_offset for key in after.vlrs.get("GeoKeyDirectoryVlr")[0].geo_keys
        }
        assert stored == {1024: 1, 3072: 25832, 3076: 9001, 4096: 7837, 4099: 9001}


def test_a_record_that_is_not_understood_stays_until_the_system_is_replaced(tmp_path):
    las = laspy.create(point_format=1)
    las.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", b"the site's own grid\0"))
    las.x, las.y, las.z = np.eye(3)
    las.write(tmp_path / "a.las")
    cloud = read_cloud(tmp_path / "a.las")
    for written, records in ((cloud, 1), (cloud.with_crs(None), 0)):
        write_cloud(tmp_path / "b.las", written)
        assert len(laspy.read(tmp_path / "b.las").vlrs) == records


def test_e57_metadata_reaches_las(tmp_path):
    pye57 = pytest.importorskip("pye57", reason="the e57 extra is not installed")
    libe57 = pye57.libe57
    image = libe57.ImageFile(str(tmp_path / "a.e57"), "w")
    image.root().set("coordinateMetadata", libe57.StringNode(image, "EPSG:25832"))
    image.root().set("data3D", scans := libe57.VectorNode(image, True))
    prototype, buffers = libe57.StructureNode(image), libe57.VectorSourceDestBuffer()
    values = np.arange(5.0)
    for axis in "XYZ":
        prototype.set(f"cartesian{axis}", libe57.FloatNode(image))
        buffers.append(libe57.SourceDestBuffer(image, f"cartesian{axis}", values, 5, True, True))
    points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
    scan = libe57.StructureNode(image)
    scan.set("points", points)
    scans.append(scan)
    writer = points.writer(buffers)
    writer.write(5)
    writer.close()
    image.close()

    (warning,) = write_cloud(tmp_path / "a.las", read_cloud(tmp_path / "a.e57"))
    assert "coordinate" not in warning.rpartition(":")[2]
    assert laspy.read(tmp_path / "a.las").header.parse_crs().to_epsg() == 25832
