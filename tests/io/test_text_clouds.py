"""XYZ, CSV, TXT and PTS; gzip; and finding the format from the content."""

import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import regcli
from helpers import RIGID, cli, open3d
from regcli import Cloud, InputError, read_cloud
from regcli.io.clouds import write_cloud
from regcli.io.formats import WRITABLE
from regcli.io.values import read_values

# More rows than the head from which the reader works out the form.
POINTS = np.random.default_rng(0).uniform(-30, 30, (4000, 3)).round(4)
ROWS = [" ".join(map(str, point)) for point in POINTS.tolist()]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(content, name="cloud.txt", **hints):
        path = tmp_path_factory.mktemp("text") / name
        path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        return read_cloud(path, **hints)

    return read


@given(
    st.sampled_from(
        [
            (" ", "."),
            (",", "."),
            ("\t", "."),
            (";", "."),
            (";", ","),
            ("\t", ","),
            (" ", ","),
            (", ", "."),
        ]
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    st.sampled_from(
        [[], ["x y z"], ["# X Y Z"], ["Gel\xe4nde, station 4 of 2021"], ["Survey", "", "X Y Z"]]
    ),
    st.sampled_from([7, 4000]),
    st.booleans(),
)
def test_every_way_of_saving_gives_the_same_points(
    read, marks, newline, encoding, head, count, gaps
):
    head = [
        line.replace("x y z", marks[0].join("xyz")).replace("X Y Z", marks[0].join("XYZ"))
        for line in head
    ]
    lines = [row.replace(" ", marks[0]).replace(".", marks[1]) for row in ROWS[:count]]
    lines[-2:-2] = ["", "# second part"] * gaps
    np.testing.assert_array_equal(
        read(newline.join([*head, *lines, ""]).encode(encoding)).points, POINTS[:count]
    )


@pytest.mark.parametrize(
    "header",
    ["Z (m),id,Y (m),X (m)", '"elevation","id","Northing","Easting"', "pos_z,,pos_y,pos_x"],
)
def test_columns_are_found_by_name(read, header):
    cloud = read([header, *(f"{z},{k},{y},{x}" for k, (x, y, z) in enumerate(POINTS.tolist()))])
    np.testing.assert_array_equal(cloud.points, POINTS)
    assert [values.tolist() for values in cloud.fields.values()] == [list(range(4000))]


@pytest.mark.parametrize("line", [1, 100, 3999])
@pytest.mark.parametrize("damage", ["1.5 2.5", "1.5 2.5 3.5 4.5", "1.5 2.x 3.5"])
def test_a_damaged_row_is_never_skipped(read, line, damage):
    with pytest.raises(InputError, match=rf"line ({line}|2)\b|2 columns"):
        read([*ROWS[: line - 1], damage, *ROWS[line:]])


@pytest.mark.parametrize(
    ("lines", "said", "settled"),
    [
        (
            [f"{k + 1} {row}" for k, row in enumerate(ROWS)],
            "point number.*--columns 2,3,4",
            {"columns": "2,3,4"},
        ),
        (["a b c d", *(f"0 {row}" for row in ROWS)], "no x, y, z.*--columns", {"columns": "b,c,d"}),
        (["lon lat alt", *ROWS], "angles.*--columns", {"columns": "1,2,3"}),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(read, lines, said, settled):
    with pytest.raises(InputError, match=said):
        read(lines)
    np.testing.assert_array_equal(read(lines, **settled).points, POINTS)


def test_a_comma_that_may_group_thousands(read):
    with pytest.raises(InputError, match="--decimal"):
        read(["1,234;2,345;3,456"] * 3)
    assert read(["1,234;2,345;3,456"] * 3, decimal=",").points[0, 0] == 1.234


@pytest.mark.parametrize("units", ["-,-,-", "(m),(m),(m)", "mm,mm,mm"])
def test_a_row_of_units_is_no_point(read, units):
    cloud = read(["x,y,z", units, *(row.replace(" ", ",") for row in ROWS)])
    np.testing.assert_array_equal(cloud.points, POINTS)
    assert ["line 2 is taken for units" in note for note in cloud.notes] == [True]


def test_pts_counts_are_checked(read):
    cloud = read(
        [
            "100",
            *(row + " -5 1 2 3" for row in ROWS[:100]),
            "3900",
            *(row + " 7 1 2 3" for row in ROWS[100:]),
        ]
    )
    assert len(cloud) == 4000 and list(cloud.fields) == ["intensity", "red", "green", "blue"]
    with pytest.raises(InputError, match="truncated"):
        read(["4001", *ROWS])


def test_apply_keeps_order_titles_text_and_comments_and_turns_normals(tmp_path):
    lines = ["# site 4", "Name,X,Y,Z,Nx,Ny,Nz", '"oak, old",1,2,3,0,0,1', "=1+1,4,5,6.5,1,0,0"]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    np.save(tmp_path / "t.npy", RIGID.matrix)
    assert cli("apply", tmp_path / "t.npy", tmp_path / "in.csv", tmp_path / "out.csv").stderr == ""
    comment, header, *rows = csv.reader(io.StringIO((tmp_path / "out.csv").read_text()))
    assert comment == ["# site 4"]
    assert header == lines[1].split(",")
    assert [row[0] for row in rows] == ["oak, old", "'=1+1"]
    expected = np.hstack([RIGID.apply([[1, 2, 3], [4, 5, 6.5]]), RIGID.rotation.T[[2, 0]]])
    np.testing.assert_allclose(np.array([row[1:] for row in rows], float), expected, atol=1e-7)


def test_unnamed_normals_are_recognised(read):
    cloud = read([row + " 0.6 0 -0.8 9 8 7" for row in ROWS])
    assert list(cloud.fields) == ["nx", "ny", "nz", "red", "green", "blue"]


@pytest.mark.parametrize("format", ["xyz", "txt", "csv", "pts"])
def test_other_readers_get_back_what_was_written(tmp_path, format):
    points = POINTS / 7 + (4e5, 5e6, 0)
    path = tmp_path / f"out.{format}"
    colours = {name: np.arange(4000).astype("u1") for name in ("red", "green", "blue")}
    warnings = write_cloud(path, Cloud(points, colours | {"time": points[:, 0]}))
    table = np.loadtxt(path, delimiter="," if format == "csv" else None, skiprows=1)
    np.testing.assert_array_equal(table[:, :3], points)
    np.testing.assert_array_equal(read_cloud(path).fields["green"], colours["green"])
    assert ["time" in warning for warning in warnings] == [True] * (format == "pts")
    if format in ("xyz", "pts"):
        np.testing.assert_array_equal(open3d().io.read_point_cloud(str(path)).points, points)


@pytest.mark.parametrize("format", [name for name in WRITABLE if name != "stl"])
@pytest.mark.parametrize("packed", ["", ".gz"])
def test_content_decides_the_format(tmp_path, read, format, packed):
    path = tmp_path / f"out.{format}{packed}"
    write_cloud(path, Cloud(POINTS, single=True))
    assert not packed or gzip.decompress(path.read_bytes())
    for name in ("no_extension", "wrong.txt", "wrong.ply"):
        np.testing.assert_allclose(read(path.read_bytes(), name).points, POINTS, atol=1e-4)


def test_gzip_on_standard_input(tmp_path):
    data = b"".join(gzip.compress("\n".join([*part, ""]).encode()) for part in (ROWS[:9], ROWS[9:]))
    output = cli("convert", "-", "-", "--format", "npy", input=data, text=False).stdout
    np.testing.assert_array_equal(np.load(io.BytesIO(output)), POINTS)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (gzip.compress("\n".join(ROWS).encode())[:-99], "truncated"),
        (gzip.compress(b"1 2 3\n")[:-8] + bytes(8), "damaged"),
        (gzip.compress(b"1 2 3\n" * 400_000), "REGCLI_MAX_UNPACKED_GB"),
        (b"1.5 " * 600_000, "a line is over the limit"),
        ((b"1.5 " * 5000 + b"\n") * 2, "columns, over the limit"),
        (b"1 2 3\n" * 999 + b"1\0 2 3", "line 1000 holds a NUL"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "JPEG"),
        (bytes(range(256)), "none of PLY"),
    ],
    ids=range(8),
)
def test_limits_and_strangers(read, monkeypatch, data, said):
    monkeypatch.setenv("REGCLI_MAX_UNPACKED_GB", "0.002")
    with pytest.raises(InputError, match=said):
        read(data)


def test_align_reports_a_title_and_takes_the_readers_flags(tmp_path):
    (tmp_path / "a.txt").write_text(
        "\n".join(["Station four", *(f"{k} {row}" for k, row in enumerate(ROWS))])
    )
    result = regcli.align(tmp_path / "a.txt", RIGID.apply(POINTS), columns="2,3,4")
    np.testing.assert_allclose(result.matrix, RIGID.matrix, atol=1e-9)
    assert ["Station four" in warning for warning in result.warnings] == [True]


def test_weights_from_a_table(tmp_path):
    path = tmp_path / "w.csv"
    path.write_text("id;Weight;other\n1;0,5;7\n2;2;8\n")
    assert read_values(path).tolist() == [0.5, 2]
    assert read_values(f"{path}:other").tolist() == [7, 8]
    path.write_text("NA\n1\n2\n")
    with pytest.raises(InputError, match="line 1"):
        read_values(path)


def test_a_pose_file_is_not_taken_for_a_cloud(read):
    poses = [
        " ".join(map(str, np.c_[RIGID.rotation, point].ravel().tolist())) for point in POINTS[:50]
    ]
    with pytest.raises(InputError, match="trajectory"):
        read(poses)
    np.testing.assert_array_equal(read(poses, columns="4,8,12").points, POINTS[:50])
