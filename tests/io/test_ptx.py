"""Leica's PTX."""

import gzip

import numpy as np
import pytest

from helpers import RIGID
from regcli import InputError, read_cloud
from regcli.io import ptx

POINTS = np.random.default_rng(0).uniform(-30, 30, (12, 3)).round(4)


def scan(points=POINTS, matrix=RIGID.matrix, rest=" 0.5 10 20 30"):
    """The scanner's own position is left at the origin, as under a user coordinate system."""
    head = ["4", "3", "0 0 0", "1 0 0", "0 1 0", "0 0 1"]
    head += [" ".join(map(repr, row)) for row in matrix.T.tolist()]
    return head + [" ".join(map(repr, row)) + rest for row in points.tolist()]


@pytest.fixture
def read(tmp_path):
    def read(lines, name="scan.ptx", key="", **hints):
        data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
        (tmp_path / name).write_bytes(data)
        return read_cloud(f"{tmp_path / name}{key}", **hints)

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_scan_is_known_by_its_content_and_posed(read, newline, encoding):
    cloud = read(newline.join([*scan(), ""]).encode(encoding), "scan.txt")
    np.testing.assert_allclose(cloud.points, RIGID.apply(POINTS), atol=1e-12)
    assert (cloud.format, cloud.grid, cloud.notes) == ("ptx", (4, 3), ())
    firsts = {name: values[0] for name, values in cloud.fields.items()}
    assert firsts == {"intensity": 0.5, "red": 10, "green": 20, "blue": 30}
    assert cloud.fields["red"].dtype == np.uint8


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("empty", ["0 0 0 0.5 0 0 0", "0 0 0 0.5"])
def test_a_cell_with_no_return_is_not_put_at_the_scanner(read, monkeypatch, empty, whole):
    monkeypatch.setattr(ptx, "_BLOCK_LINES", 2)
    lines, expected = scan(), RIGID.apply(POINTS)
    for row in (0, 1, 2, 6, 7, 11):
        lines[10 + row] = empty
        expected[row] = np.nan
    np.testing.assert_allclose(read(lines, whole=whole).points, expected, atol=1e-12)


def test_scans_are_joined_or_chosen(read):
    lines = scan() + scan(POINTS + 1, np.eye(4), " 0.25")
    cloud = read(gzip.compress("\n".join(lines).encode()))
    np.testing.assert_allclose(cloud.points, np.r_[RIGID.apply(POINTS), POINTS + 1], atol=1e-12)
    assert cloud.fields["scan"].tolist() == [0] * 12 + [1] * 12
    assert ["only some scans have red" in note for note in cloud.notes] == [True]
    np.testing.assert_array_equal(read(lines, key=":1").points, POINTS + 1)
    with pytest.raises(InputError, match="no scan '2'; it holds 2"):
        read(lines, key=":2")


def test_scans_without_poses_are_reported(read):
    assert ["no pose" in note for note in read(scan(matrix=np.eye(4)) * 2).notes] == [True]


def test_normals_turn_with_their_scan(read):
    fields = read(scan(rest=" 0.5 1 2 3 0 0 1")).fields
    np.testing.assert_allclose([fields[f"n{axis}"][0] for axis in "xyz"], RIGID.rotation[:, 2])


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (scan()[:-1], "truncated: scan 0 has 11 of its 12"),
        (scan()[:7], "truncated within"),
        (scan()[:-1] + scan(), "line 22 has 1 numbers"),
        ([*scan(), "1 2 3 0.5"], "line 23 has 4 numbers"),
        ([*scan()[:-1], "1 2 3 0.5"], "line 22 has 4 numbers, where a point has 7"),
        ([*scan()[:-1], "1 2 x 0.5 1 2 3"], "line 22: 'x' is not a number"),
        ([line.replace(".", ",") for line in scan()], "decimal comma"),
        (scan(matrix=RIGID.matrix.T), "line 10 is not a pose"),
        (scan(matrix=np.diag([0.0, 0, 0, 1])), "line 10 is not a pose"),
        (["-4", *scan()[1:]], "no count"),
    ],
)
def test_damage_is_named(read, lines, said):
    with pytest.raises(InputError, match=said):
        read(lines)
