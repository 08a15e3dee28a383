"""E57, against pye57's own writer and reader."""

import gzip
import sys

import numpy as np
import pytest

from helpers import RIGID, scene
from regcli import InputError, read_cloud

pye57 = pytest.importorskip("pye57", reason="the e57 extra is not installed")
XYZ = ("cartesianX", "cartesianY", "cartesianZ")


@pytest.fixture
def site(tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "site.e57"
    with pye57.E57(str(path), "w") as file:
        first = dict(zip(XYZ, scene(rng, 200).T, strict=True)) | {"intensity": rng.random(200)}
        first |= {f"color{name}": np.arange(200, dtype="u1") for name in ("Red", "Green", "Blue")}
        file.write_scan_raw(
            first | {"cartesianInvalidState": 2 * (np.arange(200) == 7)}, name="hall"
        )
        pose = {
            "rotation": np.roll(RIGID.quaternion_xyzw, 1),
            "translation": RIGID.translation + 4e6,
        }
        file.write_scan_raw(dict(zip(XYZ, scene(rng, 100).T, strict=True)), name="yard", **pose)
    return path


def test_scans_are_posed_and_joined(site):
    with pye57.E57(str(site)) as file:
        scans = [file.read_scan(i, intensity=True, ignore_missing_fields=True) for i in range(2)]
    cloud = read_cloud(site)
    assert np.isnan(cloud.points[7]).all()
    expected = np.concatenate([np.column_stack([scan[axis] for axis in XYZ]) for scan in scans])
    np.testing.assert_allclose(np.delete(cloud.points, 7, 0), expected, rtol=0, atol=1e-8)
    np.testing.assert_array_equal(
        np.delete(cloud.fields["intensity"], 7)[:199], scans[0]["intensity"]
    )
    np.testing.assert_array_equal(
        cloud.fields["red"][:200], np.arange(200, dtype="u1"), strict=True
    )
    assert cloud.fields["scan"].tolist() == [0] * 200 + [1] * 100
    assert "only some scans have intensity, red" in cloud.notes[0]
    assert read_cloud(f"{site}:1").storage_type() == "f8"


def test_a_scan_is_chosen_by_number_or_name_and_through_gzip(site, tmp_path):
    (tmp_path / "site.gz").write_bytes(gzip.compress(site.read_bytes()))
    for name in (f"{site}:1", f"{site}:yard", f"{tmp_path}/site.gz:1"):
        np.testing.assert_array_equal(read_cloud(name).points, read_cloud(site).points[200:])
    with pytest.raises(InputError, match="0 'hall', 1 'yard'"):
        read_cloud(f"{site}:roof")


def test_spherical_scans_with_scaled_integers_and_wide_fields(tmp_path, monkeypatch):
    monkeypatch.setattr("regcli.io.e57._BLOCK", 2)
    lib = pye57.libe57
    columns = {"sphericalRange": [2, 3.5, 1], "sphericalAzimuth": [0, np.pi / 2, 0]}
    columns |= {
        "sphericalElevation": [0, 0, np.pi / 2],
        "colorRed": [0, 300, 65535],
        "rowIndex": [0, 70000, 2**40],
    }
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        image = file.image_file
        buffers = lib.VectorSourceDestBuffer()
        prototype, scan = lib.StructureNode(image), lib.StructureNode(image)
        prototype.set("sphericalRange", lib.ScaledIntegerNode(image, 0, 0, 10000, 0.001, 0.0))
        prototype.set("sphericalAzimuth", lib.FloatNode(image, 0.0))
        prototype.set("sphericalElevation", lib.FloatNode(image, 0.0))
        prototype.set("colorRed", lib.IntegerNode(image, 0, 0, 65535))
        prototype.set("rowIndex", lib.IntegerNode(image, 0, 0, 2**40))
        points = lib.CompressedVectorNode(image, prototype, lib.VectorNode(image, True))
        scan.set("points", points)
        file.data3d.append(scan)
        arrays = {name: np.array(values, "d") for name, values in columns.items()}
        for name, array in arrays.items():
            buffers.append(lib.SourceDestBuffer(image, name, array, 3, True, True))
        writer = points.writer(buffers)
        writer.write(3)
        writer.close()
    cloud = read_cloud(tmp_path / "a.e57")
    np.testing.assert_allclose(cloud.points, np.diag([2, 3.5, 1]), atol=1e-12)
    assert [cloud.fields[name].tolist() for name in ("red", "rowIndex")] == [
        columns["colorRed"],
        columns["rowIndex"],
    ]


def test_damage_is_refused_quietly(site, capfd):
    data = site.read_bytes()
    for damaged, cause in (
        (data[:30], "truncated"),
        (data[:-1024], "truncated"),
        (data[:2000] + b"???" + data[2003:], "damaged"),
    ):
        site.write_bytes(damaged)
        with pytest.raises(InputError, match=cause):
            read_cloud(site)
    assert capfd.readouterr().out == ""


def test_the_missing_extra_is_named(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "pye57", None)
    with pytest.raises(InputError, match=r"regcli\[e57\]"):
        read_cloud(site)
