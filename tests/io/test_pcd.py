"""PCD, against Open3D and against files built by hand."""

import io
import struct

import lzf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import open3d, scene
from regcli import InputError
from regcli.core.cloud import Cloud
from regcli.io import pcd
from regcli.io.clouds import read_cloud, write_cloud
from regcli.io.hints import Hints

ENCODINGS = ("ascii", "binary", "compressed")
RNG = np.random.default_rng(0)
POINTS = scene(RNG, 60).astype("f4")
COLOURS = RNG.integers(0, 256, (60, 3), "u1")
NORMALS = RNG.normal(size=(60, 3)).astype("f4")
RGB = dict(zip(("red", "green", "blue"), COLOURS.T, strict=True))
TEXT = b"""# .PCD v0.7 - Point Cloud Data file format
VERSION 0.7
FIELDS x y z label
SIZE 4 4 4 1
TYPE F F F U
COUNT 1 1 1 1
WIDTH 2
HEIGHT 1
VIEWPOINT 0 0 0 1 0 0 0
POINTS 2
DATA ascii
1.5 2 3 7
4 5 6 8
"""


def read(data):
    return pcd.read(data, Hints())


def written(cloud, encoding=None):
    file = io.BytesIO()
    lost = pcd.write(file, cloud, encoding)
    return file.getvalue(), lost


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_open3d_reads_what_is_written(tmp_path, encoding):
    o3d = open3d()
    others = {"intensity": POINTS[:, 0] / 7, "ring": np.arange(60, dtype="u2") // 20}
    cloud = Cloud(
        POINTS, RGB | dict(zip(("nx", "ny", "nz"), NORMALS.T, strict=True)) | others, single=True
    )
    file = str(tmp_path / "a.pcd")
    assert write_cloud(file, cloud, encoding=encoding) == []
    theirs = o3d.t.io.read_point_cloud(file).point
    for name, values in (
        {"positions": POINTS, "colors": COLOURS, "normals": NORMALS} | others
    ).items():
        np.testing.assert_array_equal(theirs[name].numpy().squeeze(), values, strict=True)
    np.testing.assert_allclose(np.asarray(o3d.io.read_point_cloud(file).colors) * 255, COLOURS)
    far = POINTS + np.array([5e5, 4e6, 0.1])
    write_cloud(file, Cloud(far), encoding=encoding)
    np.testing.assert_array_equal(o3d.t.io.read_point_cloud(file).point.positions.numpy(), far)


@pytest.mark.parametrize("options", [{"write_ascii": True}, {}, {"compressed": True}])
def test_what_open3d_writes_is_read(tmp_path, options):
    o3d = open3d()
    theirs = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(POINTS.round()))
    theirs.colors = o3d.utility.Vector3dVector(COLOURS / 255)
    theirs.normals = o3d.utility.Vector3dVector(NORMALS)
    file = str(tmp_path / "a.pcd")
    o3d.io.write_point_cloud(file, theirs, **options)
    cloud = read_cloud(file)
    np.testing.assert_array_equal(cloud.points, POINTS.round())
    assert list(cloud.fields) == ["nx", "ny", "nz", "red", "green", "blue"]
    np.testing.assert_array_equal(
        np.column_stack(list(cloud.fields.values())), np.c_[NORMALS, COLOURS]
    )


@given(
    st.sampled_from(ENCODINGS),
    st.lists(
        st.tuples(
            st.sampled_from(["i1", "u1", ">i2", "u4", "i8", "u8", "f4", ">f8"]), st.integers(1, 4)
        )
    ),
    st.sampled_from([(1, 6), (5, 1), (3, 4)]),
    st.booleans(),
)
def test_any_fields_come_back(encoding, kinds, grid, single):
    rng = np.random.default_rng(1)
    count = grid[0] * grid[1]
    fields = {}
    for index, (kind, length) in enumerate(kinds):
        values = np.frombuffer(rng.bytes(count * length * int(kind[-1])), kind).reshape(
            count, length
        )
        values = np.where(np.isnan(values), np.nan, values).astype(kind) if "f" in kind else values
        fields[f"field{index}"] = values[:, 0] if length == 1 else values
    points = scene(rng, count).astype("f4" if single else "f8")
    points[1:2] = np.nan
    data, lost = written(Cloud(points, fields, grid=grid, single=single), encoding)
    back = read(data)
    assert (lost, back.single, list(back.fields)) == ([], single, list(fields))
    assert back.grid == (grid if grid[0] > 1 else ())
    np.testing.assert_array_equal(back.points.astype(points.dtype), points)
    for name, values in fields.items():
        np.testing.assert_array_equal(
            back.fields[name], values.astype(values.dtype.newbyteorder("=")), strict=True
        )
    assert written(back)[0] == data


@pytest.mark.parametrize("form", ["binary", "compressed with padding", "compressed without"])
def test_padding_is_passed_over(form):
    head = (
        b"FIELDS x _ y z _ h\nSIZE 4 1 4 4 1 2\nTYPE F U F F U I\nCOUNT 1 3 1 1 2 2\n"
        b"POINTS 1\nDATA binary"
    )
    row = struct.pack("<fff2h" if "without" in form else "<f3xff2x2h", 1, 2, 3, -4, 5)
    body = struct.pack("<IIB", len(row) + 1, len(row), len(row) - 1) + row
    cloud = read(head + (b"\n" + row if form == "binary" else b"_compressed\n" + body) + bytes(9))
    assert cloud.points.tolist() == [[1, 2, 3]]
    assert {name: values.tolist() for name, values in cloud.fields.items()} == {"h": [[-4, 5]]}


@pytest.mark.parametrize(
    ("name", "kind", "word", "channels"),
    [
        ("rgb", "F", "4.2108e+06", [128, 128, 224]),
        ("rgb", "F", str(0xFF8001FE), [128, 1, 254]),
        ("rgb", "U", str(0xFF8001FE), [128, 1, 254]),
        ("RGB", "I", "-1", [255, 255, 255]),
        ("rgba", "U", str(0x07010203), [1, 2, 3, 7]),
    ],
)
def test_packed_colour(name, kind, word, channels):
    cloud = read(
        f"FIELDS x y z {name}\nTYPE F F F {kind}\nPOINTS 1\nDATA ascii\n1 2 3 {word}".encode()
    )
    for each in (cloud, *(read(written(cloud, encoding)[0]) for encoding in ENCODINGS)):
        assert [values[0] for values in each.fields.values()] == channels
        assert each.native.constant_alpha == cloud.native.constant_alpha


@pytest.mark.parametrize(
    ("fields", "lost"),
    [
        ({"colors": COLOURS / 255}, []),
        ({"rgb": COLOURS}, []),
        ({name.title(): values.astype("u2") * 257 for name, values in RGB.items()}, []),
        ({name: values.astype("u2") for name, values in RGB.items()}, []),
        (
            {name: values.astype("u2") * 256 + 3 for name, values in RGB.items()},
            ["colour finer than 8 bits"],
        ),
    ],
)
def test_colour_of_other_formats(fields, lost):
    data, said = written(Cloud(POINTS, fields))
    np.testing.assert_array_equal(np.column_stack(list(read(data).fields.values())), COLOURS)
    assert said == lost


def test_awkward_fields_are_renamed_or_reported():
    one = np.ones(60)
    fields = {
        "a b\nDATA": one,
        "_": one > 0,
        "#": one.astype("f2"),
        "x": one,
        "text": one.astype(str),
    }
    data, lost = written(Cloud(POINTS, fields, native_parts=("element face",)))
    assert list(read(data).fields) == ["a_b_DATA", "__", "_#"]
    assert lost == ["element face", "x", "text"]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace(b"\n", b"\r\n"),
        TEXT.replace(b"\n", b"\r"),
        TEXT.replace(b"\n", b" \n\n").replace(b" ", b"\t"),
        b"\xef\xbb\xbf" + TEXT.lower().rstrip(),
        TEXT.replace(b" 7\n", b" 7.0\n# second line\n") + b"\x1a",
        TEXT.replace(b"POINTS 2\n", b"")
        .replace(b"FIELDS", b"COLUMNS")
        .replace(b"WIDTH 2", b"WIDTH 2 # of them"),
    ],
)
def test_text_as_people_save_it(data):
    cloud = read(data)
    assert cloud.points.tolist() == [[1.5, 2, 3], [4, 5, 6]]
    assert cloud.fields["label"].tolist() == [7, 8]


@pytest.mark.parametrize("whole", [2**53 - 1, 2**53 + 1, 2**64 - 1])
def test_whole_numbers_in_text_keep_every_digit(whole):
    cloud = read(TEXT.replace(b"4 4 4 1", b"4 4 4 8").replace(b"3 7", b"3e0 %d" % whole))
    assert (cloud.fields["label"].tolist(), cloud.points[0].tolist()) == ([whole, 8], [1.5, 2, 3])


def test_windows_nan_and_a_stale_width():
    cloud = read(
        TEXT.replace(b"1.5 2 3", b"1.#QNAN -nan(ind) -1.#INF").replace(b"WIDTH 2", b"WIDTH 9")
    )
    np.testing.assert_array_equal(cloud.points[0], [np.nan, np.nan, -np.inf])
    assert "WIDTH 9" in cloud.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"1.5", b"1,5", "line 12.*decimal comma"),
        (b"4 5 6", b"4 six 6", "line 13.*not a number"),
        (b"3 7", b"3", "line 12 has 3 values"),
        (b"3 7", b"3 256", "uint8 cannot hold"),
        (b"3 7", b"3 7.5", "uint8 cannot hold"),
        (b"3 7", b"3 7" + b" " * (2 << 20), "longer than the limit"),
        (b"POINTS 2", b"POINTS 1", "more data"),
        (b"POINTS 2", b"POINTS 999999999999999", "truncated"),
        (b"POINTS 2", b"POINTS -2", "whole number"),
        (b"POINTS 2", b"POINTS 0", "no points"),
        (b"COUNT 1 1 1 1", b"COUNT 1 1 1 99999999999", "limit"),
        (b"COUNT 1", b"COUNT 2", "COUNT of 1"),
        (b"SIZE 4", b"SIZE 3", "no PCD type"),
        (b"SIZE 4", b"SIZE", "one for each field"),
        (b"label", b"y", "twice"),
        (b"x y z", b"u v z", "no x, y"),
        (b"0 0 0 1", b"0 0 1", "VIEWPOINT"),
        (b"ascii", b"zip", "expected ascii"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damage_is_named(old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(TEXT.replace(old, new))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_cut_is_refused_and_so_is_extra_data(encoding):
    data, _ = written(read(TEXT), encoding)
    for end in range(1, len(data) - (encoding == "ascii")):
        with pytest.raises(InputError, match="truncated"):
            read(data[:end])
    with pytest.raises(InputError, match="more data"):
        read(data + b"1 2 3 4\n")


def test_a_compressed_size_is_checked_before_it_is_allocated(monkeypatch):
    data = b"FIELDS x y z\nPOINTS 300000000\nDATA binary_compressed\n" + struct.pack(
        "<II2B", 2, 3_600_000_000, 0, 0
    )
    monkeypatch.setattr(lzf, "decompress", None)
    with pytest.raises(InputError, match="damaged"):
        read(data)
    monkeypatch.setenv("REGCLI_MAX_UNPACKED_GB", "1")
    with pytest.raises(InputError, match="limit of 1 GB"):
        read(data)


@given(
    st.lists(
        st.tuples(st.binary(min_size=1, max_size=70), st.sampled_from([1, 2, 9, 300])),
        min_size=1,
        max_size=6,
    )
)
def test_compressed_bytes_come_back(runs):
    raw = np.frombuffer(b"".join(run * times for run, times in runs), "u1")
    data, _ = written(Cloud(np.zeros((len(raw), 3)), {"raw": raw}), "compressed")
    assert read(data).fields["raw"].tobytes() == raw.tobytes()


@pytest.mark.parametrize("count", [1, 2, 3, 31, 32, 33, 64, 100_000])
def test_incompressible_data_is_written(count):
    noise = np.frombuffer(np.random.default_rng(2).bytes(count), "u1")
    data, _ = written(Cloud(np.zeros((count, 3)), {"noise": noise}), "compressed")
    np.testing.assert_array_equal(read(data).fields["noise"], noise)


@pytest.mark.parametrize(
    "packed",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"\x0a" + bytes(11), id="too short"),
        pytest.param(b"\x0c" + bytes(13), id="too long"),
        pytest.param(b"\x0b" + bytes(5), id="literals past the end"),
        pytest.param(b"\x00a\xe0\x02\x05", id="a copy from before the start"),
        pytest.param(b"\x00a\xe0", id="half a copy"),
    ],
)
def test_damaged_compressed_data_is_named(packed):
    head = b"FIELDS x y z\nPOINTS 1\nDATA binary_compressed\n"
    with pytest.raises(InputError, match="does not unpack to its 12 bytes"):
        read(head + struct.pack("<II", len(packed), 12) + packed)


def test_a_large_compressed_cloud_is_shared_with_open3d(tmp_path):
    o3d = open3d()
    points = scene(np.random.default_rng(3), 1_100_000).round(1).astype("f4")
    file = tmp_path / "a.pcd"
    write_cloud(file, Cloud(points, single=True), encoding="compressed")
    assert file.stat().st_size < 0.9 * points.nbytes
    theirs = o3d.t.io.read_point_cloud(str(file))
    assert np.array_equal(theirs.point.positions.numpy(), points)
    o3d.t.io.write_point_cloud(str(file), theirs, compressed=True)
    assert np.array_equal(read_cloud(file).points, points)
