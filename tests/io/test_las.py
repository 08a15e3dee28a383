"""LAS and LAZ, against laspy's own reader and writer and against bytes unpacked here."""

import gzip
import io
import struct

import laspy
import lazrs
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

from helpers import RIGID, TRUTH, cli, scene
from regcli import InputError, Sim3, read_cloud
from regcli.core.cloud import Cloud
from regcli.core.sim3 import rotation_about
from regcli.io.clouds import write_cloud

UTM = np.array([500_000.0, 4_100_000.0, 200.0])
DIRECTION = ("x_t", "y_t", "z_t")


def survey(path, point_format=7, count=300, scales=(0.001,) * 3, one_channel=True):
    """Random bytes in every dimension, with extra bytes, a VLR and, from LAS 1.4, an EVLR."""
    rng = np.random.default_rng(point_format)
    header = laspy.LasHeader(point_format=point_format)
    header.scales = np.array(scales)
    header.offsets = UTM
    header.system_identifier = "a scanner"
    header.add_extra_dims([laspy.ExtraBytesParams(f"Normal{axis}", "f4") for axis in "XYZ"])
    header.add_extra_dim(
        laspy.ExtraBytesParams("echo", "i2", "width", offsets=[5.0], scales=[0.25])
    )
    header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "WKT", b'LOCAL_CS["site"]\0'))
    header.vlrs.append(laspy.VLR("vendor", 7, "private", b"\xff\x00\x01"))
    dtype = header.point_format.dtype()
    records = rng.integers(0, 120, count * dtype.itemsize, "u1").view(dtype)
    las = laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))
    las.x, las.y, las.z = (scene(rng, count) + UTM).T
    las.NormalX, las.NormalY, las.NormalZ = rng.normal(size=(3, count))
    if point_format >= 9 and one_channel:
        las.scanner_channel[:] = 0
    if point_format >= 6:
        las.evlrs = VLRList([laspy.VLR("vendor", 8, "long", bytes(range(256)))])
    las.write(path)
    return laspy.read(path)


def records_of(las):
    return [
        (v.user_id, v.record_id, v.record_data_bytes())
        for v in [*las.vlrs, *(las.evlrs or [])]
        if v.record_id != 4
    ]


@pytest.mark.parametrize("point_format", range(11))
def test_a_move_keeps_everything_else(tmp_path, point_format):
    source = tmp_path / ("a.laz" if point_format % 2 else "a.las")
    out = tmp_path / ("b.las" if point_format % 2 else "b.laz")
    before = survey(source, point_format)
    cloud = read_cloud(source)
    np.testing.assert_array_equal(cloud.points, before.xyz)
    np.testing.assert_array_equal(cloud.fields["echo"], before.echo)
    assert write_cloud(out, cloud.moved(RIGID)) == []
    after = laspy.read(out)
    np.testing.assert_allclose(after.xyz, RIGID.apply(before.xyz), rtol=0, atol=0.000501)
    normals = [np.column_stack([las[f"Normal{axis}"] for axis in "XYZ"]) for las in (before, after)]
    np.testing.assert_allclose(normals[1], normals[0] @ RIGID.rotation.T, atol=1e-6)
    for name in before.points.array.dtype.names[3:]:
        if not name.startswith("Normal") and name not in DIRECTION:
            np.testing.assert_array_equal(after.points.array[name], before.points.array[name], name)
    assert records_of(after) == records_of(before)
    assert out.read_bytes()[:94] == source.read_bytes()[:94]
    assert after.header.are_points_compressed == (out.suffix == ".laz")
    np.testing.assert_array_equal(
        [after.header.mins, after.header.maxs], [after.xyz.min(0), after.xyz.max(0)]
    )


@pytest.mark.parametrize("point_format", [1, 7])
def test_through_laz_and_gzip_and_back_is_byte_for_byte(tmp_path, point_format):
    survey(tmp_path / "a.las", point_format, count=50_001)  # two chunks
    write_cloud(tmp_path / "b.laz.gz", read_cloud(tmp_path / "a.las"))
    write_cloud(tmp_path / "c.las.gz", read_cloud(tmp_path / "b.laz.gz"))
    assert (
        gzip.decompress((tmp_path / "c.las.gz").read_bytes()) == (tmp_path / "a.las").read_bytes()
    )


@pytest.mark.parametrize(
    ("motion", "scales", "same_offset", "warned"),
    [
        (Sim3(translation=np.array([3.0, 2, 1])), [0.01, 0.01, 0.001], True, False),
        (Sim3(translation=np.array([1e8, 0, 0])), [0.01, 0.01, 0.001], False, False),
        (Sim3.through(1, rotation_about([0, 0, 1]), UTM, UTM), [0.01, 0.01, 0.001], True, False),
        (Sim3.through(1, rotation_about([1, 0, 0]), UTM, UTM), [0.001] * 3, True, False),
        (Sim3(0.001), [1e-6] * 3, False, False),
        (Sim3(3e5), [0.01, 0.001, 0.001], False, True),
    ],
)
def test_scale_and_offset_change_only_when_needed(tmp_path, motion, scales, same_offset, warned):
    before = survey(tmp_path / "a.las", scales=(0.01, 0.01, 0.001))
    warnings = write_cloud(tmp_path / "b.las", read_cloud(tmp_path / "a.las").moved(motion))
    after = laspy.read(tmp_path / "b.las")
    np.testing.assert_allclose(after.header.scales, scales)
    assert (after.header.offsets == UTM).all() == same_offset
    assert any("detail finer" in w for w in warnings) == warned
    assert (np.abs(after.xyz - motion.apply(before.xyz)) <= 0.7 * after.header.scales).all()


@pytest.mark.parametrize("seed", range(20))
def test_any_size_and_place_is_stored_to_half_a_step(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size = 10 ** rng.uniform(-4, 7)
    points = rng.uniform(-size, size, (rng.integers(1, 50), 3))
    points += rng.normal(size=3) * size * 10 ** rng.uniform(0, 5)
    write_cloud(tmp_path / "a.las", Cloud(points))
    data = (tmp_path / "a.las").read_bytes()
    scales, offsets = np.frombuffer(data, "<f8", 6, 131).reshape(2, 3)
    stored = np.array(
        list(struct.iter_unpack("<3i18x", data[struct.unpack_from("<I", data, 96)[0] :]))
    )
    assert (np.abs(stored * scales + offsets - points) <= 0.51 * scales).all()
    assert len(points) == 1 or scales.max() <= 2e-7 * size


def test_fields_of_other_formats(tmp_path):
    rng = np.random.default_rng(0)
    points, colours = scene(rng, 50), rng.integers(0, 256, (50, 3), "u1")
    points[3] = np.nan
    fields = {
        "colors": colours,
        "Intensity": rng.random(50, "f4"),
        "normals": rng.normal(size=(50, 3)),
    }
    fields |= {
        "classification": np.arange(50.0),
        "user_data": np.arange(50) * 99,
        "mask": np.arange(50) > 9,
    }
    fields |= {"pair": rng.integers(0, 2**62, (50, 2)), "label": np.array(["a"] * 50)}
    (warning,) = write_cloud(tmp_path / "a.laz", Cloud(points, fields, native_parts=("faces",)))
    assert "1 of 50 rows" in warning
    assert warning.endswith("label, faces")
    las, kept = laspy.read(tmp_path / "a.laz"), np.arange(50) != 3
    expected = {
        "green": colours[:, 1].astype("u2") * 257,
        "Intensity_original": fields["Intensity"],
    }
    expected |= {
        "intensity": np.rint(fields["Intensity"].astype("f8") * 65535),
        "ny": fields["normals"][:, 1],
    }
    expected |= {
        "classification": np.arange(50),
        "user_data_original": fields["user_data"],
        "mask": fields["mask"],
    }
    for name, values in (
        expected | {"pair_1": fields["pair"][:, 1], "return_number": np.ones(50)}
    ).items():
        np.testing.assert_array_equal(las[name], values[kept], name)
    np.testing.assert_array_equal(
        read_cloud(tmp_path / "a.laz").fields["blue"], colours[kept, 2], strict=True
    )


def test_undescribed_bytes_and_waveforms_survive(tmp_path):
    header = bytearray(
        struct.pack("<4s2xH16xBB68xHIIBHI20x", b"LASF", 2, 1, 3, 235, 237, 0, 4, 60, 2)
    )
    header += struct.pack("<12dQ", *[0.01] * 3, *[0] * 9, 237 + 120) + b"\xdd\xcc"
    waveform = struct.pack("<2x16sHQ32x", b"LASF_Spec", 65535, 4) + b"wave"
    body = struct.pack("<3i45x3s", 1, 2, 3, b"abc") + struct.pack("<3i45x3s", 4, 5, 6, b"def")
    (tmp_path / "a.las").write_bytes(header + body + waveform)
    write_cloud(tmp_path / "b.laz", read_cloud(tmp_path / "a.las"))
    packed = (tmp_path / "b.laz").read_bytes()
    assert packed[struct.unpack_from("<Q", packed, 227)[0] :] == waveform
    write_cloud(tmp_path / "c.las", read_cloud(tmp_path / "b.laz"))
    assert (tmp_path / "c.las").read_bytes()[227:] == header[227:] + body + waveform


@pytest.mark.parametrize("point_format", [4, 10])
@pytest.mark.parametrize("slant", [0, 5e-5])
def test_a_waveform_still_starts_at_its_scanner(tmp_path, point_format, slant):
    def scanner(las):
        return las.xyz + np.column_stack(
            [las[name] * las.return_point_wave_location for name in DIRECTION]
        )

    before = survey(tmp_path / "a.las", point_format)
    before.x_t[:] = slant
    before.y_t[:] = 0
    before.z_t[:] = 1.4e-4
    before.return_point_wave_location[:] = 1e5
    before.write(tmp_path / "a.las")
    moved = read_cloud(tmp_path / "a.las").moved(TRUTH)
    assert write_cloud(tmp_path / "b.las", moved) == []
    after = laspy.read(tmp_path / "b.las")
    np.testing.assert_allclose(scanner(after), TRUTH.apply(scanner(before)), rtol=0, atol=0.001)
    np.testing.assert_array_equal(moved.fields["y_t"], after.y_t)


def with_extras(path, *extras):
    """Every value of the first is 1."""
    header = laspy.LasHeader(point_format=6)
    header.add_extra_dims(list(extras))
    las = laspy.LasData(header)
    las.x = las.y = las.z = np.arange(3.0)
    las[extras[0].name][:] = 1
    las.write(path)
    return read_cloud(path)


def test_normals_as_one_array_of_scaled_integers_turn(tmp_path):
    cloud = with_extras(
        tmp_path / "a.las", laspy.ExtraBytesParams("normal", "3i2", "", [0] * 3, [1e-4] * 3)
    )
    assert write_cloud(tmp_path / "b.las", cloud.moved(RIGID)) == []
    np.testing.assert_allclose(
        laspy.read(tmp_path / "b.las").normal, np.ones((3, 3)) @ RIGID.rotation.T, atol=5e-5
    )


def test_values_that_no_longer_fit_are_said_to_be_old(tmp_path):
    cloud = with_extras(tmp_path / "a.las", laspy.ExtraBytesParams("normal", "3u1"))
    assert (
        "the new normal (the old values stay)"
        in write_cloud(tmp_path / "b.las", cloud.moved(RIGID))[0]
    )
    assert (laspy.read(tmp_path / "b.las").normal == 1).all()


@pytest.mark.parametrize("size", [8, 16])
def test_a_count_of_raw_bytes_is_not_read_as_flags(tmp_path, size):
    cloud = with_extras(
        tmp_path / "a.las",
        laspy.ExtraBytesParams("gain", "f4"),
        laspy.ExtraBytesParams("raw", f"{size}u1"),
    )
    assert cloud.notes == ()
    assert cloud.fields["gain"].tolist() == [1, 1, 1]
    assert cloud.fields["raw"].shape == (3, size)


def test_waveform_packets_of_several_channels_are_exact_or_refused(tmp_path):
    before = survey(tmp_path / "a.las", 10, one_channel=False)
    try:
        write_cloud(tmp_path / "b.laz", read_cloud(tmp_path / "a.las"))
    except InputError as error:
        assert "write LAS" in str(error)
        assert not (tmp_path / "b.laz").exists()
    else:
        assert (
            laspy.read(tmp_path / "b.laz").points.array.tobytes() == before.points.array.tobytes()
        )


def test_other_formats_name_the_records_that_they_drop(tmp_path):
    survey(tmp_path / "a.laz")
    (warning,) = write_cloud(tmp_path / "a.ply", read_cloud(tmp_path / "a.laz"))
    assert "the coordinate reference system, the LAS record vendor 7" in warning


@pytest.mark.parametrize("point_format", [3, 7])
@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_a_cut_anywhere_is_called_truncated(tmp_path, name, point_format):
    survey(tmp_path / name, point_format, count=20)
    data = (tmp_path / name).read_bytes()
    for length in range(4, len(data) - 4, 37):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(InputError, match="truncated"):
            read_cloud(tmp_path / "cut")


@pytest.mark.parametrize("point_format", [3, 7])
def test_damaged_compressed_points_print_nothing(tmp_path, capfd, point_format):
    before = survey(tmp_path / "a.laz", point_format, count=20)
    data = (tmp_path / "a.laz").read_bytes()
    rng = np.random.default_rng(0)
    refused = 0
    start = before.header.offset_to_point_data
    for at in [*range(start, start + 170, 4), *rng.integers(start, len(data) - 4, 20)]:
        (tmp_path / "b.laz").write_bytes(data[:at] + b"\xff" * 4 + data[at + 4 :])
        try:
            read_cloud(tmp_path / "b.laz")
        except InputError:
            refused += 1
    assert refused > 0
    assert capfd.readouterr() == ("", "")


def test_chunks_of_varying_size_are_read_and_a_copc_index_is_dropped(tmp_path):
    las = survey(tmp_path / "a.las", 3)
    las.vlrs.append(laspy.VLR("xopc", 1, "", bytes(160)))  # laspy does not write COPC's records
    las.write(tmp_path / "a.laz")
    data = (tmp_path / "a.laz").read_bytes()
    extra = las.point_format.num_extra_bytes
    fixed, varying = (
        lazrs.LazVlr.new_for_compression(3, extra, choice) for choice in (False, True)
    )
    head = data[: struct.unpack_from("<I", data, 96)[0]].replace(
        fixed.record_data(), varying.record_data()
    )
    stream = io.BytesIO()
    stream.write(head.replace(b"xopc", b"copc"))
    compressor = lazrs.LasZipCompressor(stream, varying)
    compressor.compress_chunks([part.tobytes() for part in np.split(las.points.array, [7, 200])])
    compressor.done()
    (tmp_path / "b.laz").write_bytes(stream.getvalue())
    (warning,) = write_cloud(tmp_path / "c.las", read_cloud(tmp_path / "b.laz"))
    assert warning.endswith("the spatial index")
    assert (tmp_path / "c.las").read_bytes() == (tmp_path / "a.las").read_bytes()


def test_points_beyond_the_count_are_reported(tmp_path):
    survey(tmp_path / "a.las", 1)
    data = bytearray((tmp_path / "a.las").read_bytes())
    struct.pack_into("<I", data, 107, 200)
    (tmp_path / "a.las").write_bytes(data)
    assert "100 more points" in read_cloud(tmp_path / "a.las").notes[0]


def test_laz_goes_through_pipes(tmp_path):
    before = survey(tmp_path / "a.las")
    done = cli(
        "convert", "-", "-", "--format", "laz", text=False, input=(tmp_path / "a.las").read_bytes()
    )
    assert done.returncode == 0, done.stderr
    assert laspy.read(done.stdout).points.array.tobytes() == before.points.array.tobytes()


@pytest.mark.parametrize(
    ("point_format", "position", "patch"),
    [
        pytest.param(1, 25, b"\0", id="LAS 1.0"),
        pytest.param(1, 26, "Gerät".encode("latin-1").ljust(32, b"."), id="a full system name"),
        pytest.param(1, 90, struct.pack("<HH", 0, 1), id="day 0 of year 1"),
        pytest.param(1, 90, bytes(4), id="no date"),
        pytest.param(7, 6, b"\x10\x80", id="reserved encoding bits"),
    ],
)
def test_headers_that_laspy_would_change_are_kept(tmp_path, point_format, position, patch):
    survey(tmp_path / "a.las", point_format)
    data = bytearray((tmp_path / "a.las").read_bytes())
    data[position : position + len(patch)] = patch
    assert rewritten(tmp_path, data) == data


def test_records_with_full_length_names_are_kept(tmp_path):
    survey(tmp_path / "a.las")
    data = (tmp_path / "a.las").read_bytes()
    data = data.replace(b"vendor".ljust(16, b"\0"), b"\xe9" * 16)
    data = data.replace(b"private".ljust(32, b"\0"), b"d" * 32)
    assert rewritten(tmp_path, data) == data


def test_the_legacy_counts_of_las_1_4_are_kept(tmp_path):
    laspy.convert(survey(tmp_path / "a.las", 1), file_version="1.4").write(tmp_path / "a.las")
    data = bytearray(rewritten(tmp_path, (tmp_path / "a.las").read_bytes()))
    struct.pack_into("<6I", data, 107, *struct.unpack_from("<6Q", data, 247))
    assert rewritten(tmp_path, data) == data


def rewritten(folder, data):
    (folder / "in.las").write_bytes(data)
    assert write_cloud(folder / "out.las", read_cloud(folder / "in.las")) == []
    return (folder / "out.las").read_bytes()


def test_a_laz_is_held_to_the_size_limit(tmp_path, monkeypatch):
    survey(tmp_path / "a.laz")
    monkeypatch.setenv("REGCLI_MAX_UNPACKED_GB", "0.00001")
    with pytest.raises(InputError, match="REGCLI_MAX_UNPACKED_GB"):
        read_cloud(tmp_path / "a.laz")
