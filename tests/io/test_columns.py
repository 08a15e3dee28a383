"""Names, point numbers, missing rows and 2D scans in tables of points."""

import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regcli import Cloud, InputError, Sim3, read_cloud
from regcli.io.clouds import write_cloud
from regcli.io.values import read_values

# More rows than the head from which the reader works out the form.
POINTS = np.random.default_rng(0).uniform(-30, 30, (4000, 3)).round(4)


def rows(*columns, separator=","):
    cells = zip(*(np.asarray(column).tolist() for column in columns), strict=False)
    return [separator.join(map(str, row)) for row in cells]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.fixture(scope="module")
def read(folder):
    def read(lines, name="cloud.csv", **hints):
        (folder / name).write_text("\n".join(lines))
        return read_cloud(folder / name, **hints)

    return read


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("header", [["name x y z"], ["#name x y z"], []])
@pytest.mark.parametrize("names", ["A1 #2 A3", "#1 B C", "#1 #2 #3"])
def test_a_name_may_start_with_a_hash(read, names, header, separator):
    lines = [line.replace(" ", separator) for line in header]
    cloud = read(["# site 4", *lines, *rows(names.split(), *POINTS.T, separator=separator)])
    np.testing.assert_array_equal(cloud.points, POINTS[:3])
    assert [values.tolist() for values in cloud.fields.values()] == [names.split()]
    assert cloud.native.comments == ["site 4"]


@pytest.mark.parametrize(
    ("lines", "count", "notes"),
    [
        (["name,x,y,z", "A,1,2,3", "# B,4,5,6"], 1, ["line 3 is taken for a comment"]),
        (["name,x,y,z", "A,1,2,3", "#B,4,5,6"], 2, ["line 3 is read as a point"]),
        (["Bez,x,y,z", "1,1,2,3", "#2,4,5,6"], 1, ["line 3 is taken for a comment"]),
        (["#origin,1,2,3", "name,x,y,z", "A,1,2,3", "#checked"], 1, []),
        (["1.5,2,3", "#4.5,5,6"], 1, []),
        (["x,y,z", "1.5,2,3", "#4.5,5,6", "NA,5,6", "7.5,8,9"], 3, []),
    ],
)
def test_a_row_that_may_be_commented_out_is_reported(read, lines, count, notes):
    cloud = read(lines)
    assert len(cloud) == count
    assert all(note in said for note, said in zip(notes, cloud.notes, strict=True))


@pytest.mark.parametrize("word", ["#N/A", "#NV", "NA"])
@pytest.mark.parametrize("header", [[], ["x;y;z"]])
@pytest.mark.parametrize("row", [0, 1, 3])
def test_a_row_without_values_keeps_its_place(read, row, header, word):
    lines = rows(*POINTS[:3].T, separator=";")
    lines.insert(row, ";".join([word] * 3))
    cloud = read([*header, *lines])
    np.testing.assert_array_equal(cloud.points, np.insert(POINTS[:3], row, np.nan, axis=0))
    assert (cloud.notes, cloud.native.comments) == ((), [])


@pytest.mark.parametrize("text", ["#N/A\n1\n2\n", "1\n#N/A\n2\n", "weight\n1\n#DIV/0!\n2\n"])
def test_a_missing_weight_is_no_comment(tmp_path, text):
    (tmp_path / "w.txt").write_text(text)
    with pytest.raises(InputError, match=r"line \d: '#\S+' is not a number"):
        read_values(tmp_path / "w.txt")


@pytest.mark.parametrize("count", [3, 4000])
@pytest.mark.parametrize(
    ("title", "last"),
    [("id", "007"), ("id", "1.10"), ("Point ID", "9007199254740993"), ("code", "12E3")],
)
def test_ids_keep_their_text(read, folder, title, last, count):
    ids = [*map(str, range(1, count)), last]
    cloud = read([f"{title},x,y,z", *rows(ids, *POINTS.T)])
    write_cloud(folder / "out.csv", cloud)
    written = (folder / "out.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in written] == [title, *ids]


def test_plain_ids_and_padded_colours_stay_numbers(read):
    cloud = read(["id,x,y,z,r,g,b", "1.000000,1,2,3,007,010,255", "2.000000,4,5,6,000,001,002"])
    assert [values.tolist() for values in cloud.fields.values()] == [
        [1, 2],
        [7, 0],
        [10, 1],
        [255, 2],
    ]


def test_names_are_kept_where_only_the_points_are_wanted(read):
    cloud = read(["x,y,z,Name", "1,2,3,007"], whole=False)
    assert {name: values.tolist() for name, values in cloud.fields.items()} == {"Name": ["007"]}


@settings(max_examples=40, derandomize=True)
@given(
    st.lists(st.text("#01E.A ,;/", min_size=1, max_size=5).map("{}1".format), min_size=1),
    st.sampled_from(["csv", "xyz", "npz"]),
)
def test_written_names_come_back(folder, names, format):
    names = [" ".join(name.split()) for name in names]
    write_cloud(folder / f"n.{format}", Cloud(POINTS[: len(names)], {"name": np.array(names)}))
    cloud = read_cloud(folder / f"n.{format}")
    np.testing.assert_array_equal(cloud.points, POINTS[: len(names)])
    assert cloud.fields["name"].astype(str).tolist() == names


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_cell_of_a_comment_or_title_is_a_formula(read, folder, delimiter):
    head = ['# a,=1+1;@SUM(A1)\t+cmd,"-x"', "# origin,-1.5,+2e3", "Site,=A1"]
    write_cloud(folder / "out.csv", read([*head, "x,y,z,note", '1,2,3,"a;=1"']))
    lines = (folder / "out.csv").read_text().splitlines()
    assert lines.pop(1) == head[1]
    cells = [cell for row in csv.reader(lines, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=@+-"))]


SHUFFLED = np.random.default_rng(1).permutation(4000)


@pytest.mark.parametrize(
    ("numbers", "points"),
    [
        ([101, 205, 103], POINTS[:3]),
        ([1, 2, 3], np.eye(3)),
        ([7, 7, 3, 3, 9], POINTS[:5]),
        ([101, 205, 103], [[5000, 2000, 1.5], [5010, 2000, 1.2], [5010, 2020, 1.4]]),
        ([1, 2, "CP1", 4], POINTS[:4]),
        (SHUFFLED, POINTS),
        (SHUFFLED, (POINTS * 1000).round()),
    ],
)
def test_point_numbers_in_any_order_are_not_x(read, numbers, points):
    lines = rows(np.array(numbers, object), *np.transpose(points))
    with pytest.raises(InputError, match="--columns 2,3,4"):
        read(lines)
    np.testing.assert_array_equal(read(lines, columns="2,3,4").points, points)


@pytest.mark.parametrize(
    "points",
    [np.c_[np.indices((40, 100)).reshape(2, -1).T, POINTS[:, 2]], (POINTS * 1000).round()],
    ids=["a grid", "millimetres"],
)
def test_whole_coordinates_are_not_point_numbers(read, points):
    cloud = read(rows(*points.T, POINTS[:, 0]))
    np.testing.assert_array_equal(cloud.points, points)
    assert cloud.notes == ()


def test_numbered_points_of_a_plan(read):
    lines = rows([101, 205, 103], *POINTS.T[:2])
    assert ["--columns 2,3 " in note for note in read(lines).notes] == [True]
    np.testing.assert_array_equal(read(lines, columns="2,3").points, POINTS[:3] * [1, 1, 0])


@pytest.mark.parametrize("count", [5, 4000])
@pytest.mark.parametrize("header", [[], ["x,y"], ["Easting (m),Northing (m)"]])
def test_two_columns_are_a_2d_scan(read, header, count):
    cloud = read([*header, *rows(*POINTS[:count].T[:2])])
    np.testing.assert_array_equal(cloud.points, POINTS[:count] * [1, 1, 0])
    assert ["z = 0" in note for note in cloud.notes] == [True]


def test_a_2d_scan_may_have_a_title_remarks_and_gaps(read):
    assert read(["x,y,Remarks", "1.5,2,wall"]).points.tolist() == [[1.5, 2, 0]]
    assert read(["Hall B,", "1.5,2", "3,4.5"]).points.tolist() == [[1.5, 2, 0], [3, 4.5, 0]]
    np.testing.assert_array_equal(read([",2.5", "3,4.5", "5,6.5"]).points[:, 0], [np.nan, 3, 5])
    with pytest.raises(InputError, match="line 1, column 1"):
        read(["about 1,2.5", "3,4.5", "5,6.5"])


def test_a_2d_scan_is_written_with_z_after_y(read, folder):
    write_cloud(folder / "out.csv", read(["X,Y,name", "1.5,2,A"]))
    assert (folder / "out.csv").read_text() == "X,Y,z,name\n1.5,2.0,0.0,A\n"


@pytest.mark.parametrize(
    ("lines", "name", "said"),
    [
        (rows(*POINTS.T[:2]), "scan.xyz", "2 columns.*--columns 1,2"),
        (rows(np.linspace(-3, 3, 90).round(3), abs(POINTS[:, 0])), "scan.csv", "an angle"),
        (["angle,range", "0.5,2"], "scan.csv", "no x, y, z"),
        (["lat,lon", "47.5,11.2"], "scan.csv", "angles"),
        (["x,y,depth", "1,2,3"], "scan.csv", "two for a 2D scan"),
        (["id,a,b", "1,2,3"], "scan.csv", "two for a 2D scan"),
        (["0,5", "1,25"], "weights.csv", "decimal commas"),
    ],
)
def test_what_may_be_no_2d_scan_is_refused(read, lines, name, said):
    with pytest.raises(InputError, match=said):
        read(lines, name)
    assert not read(lines, name, columns="1,2").points[:, 2].any()


@pytest.mark.parametrize(("scale", "header"), [(1, "X (ft),Y (ft),Z (ft)"), (0.3048, "x,y,z")])
def test_a_unit_in_the_titles_does_not_outlive_a_change_of_scale(read, folder, scale, header):
    write_cloud(folder / "out.csv", read(["X (ft),Y (ft),Z (ft)", "1,2,3"]).moved(Sim3(scale)))
    assert (folder / "out.csv").read_text().splitlines()[0] == header
