"""NPY and NPZ clouds."""

import io

import numpy as np
import pytest

from helpers import RIGID, TRUTH
from regcli import Cloud, InputError, Sim3, read_cloud
from regcli.io.clouds import write_cloud
from regcli.jobs.batch.clouds import CloudCache
from regcli.jobs.batch.lines import Line

POINTS = np.random.default_rng(0).integers(-99, 99, (40, 3)).astype(float)
RECORDS = np.rec.fromarrays([np.arange(40), *POINTS.T[::-1]], names="ring,Z,Y,X")


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data, key=""):
        (tmp_path / "cloud").write_bytes(data)
        return read_cloud(f"{tmp_path}/cloud{key}")

    return read


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "array",
    [
        *(POINTS.astype(dtype) for dtype in ("f2", "f4", ">f8", "i2")),
        np.asfortranarray(POINTS),
        POINTS.T.copy(),
        np.c_[POINTS, POINTS],
        POINTS.reshape(5, 8, 3),
        np.asfortranarray(POINTS.reshape(2, 4, 5, 3)),
        POINTS.reshape(2, 4, 5, 3).transpose(0, 3, 1, 2).copy(),
        RECORDS,
    ],
)
def test_layouts(read, save, array):
    np.testing.assert_array_equal(read(saved(save, array)).points, POINTS)


def test_the_array_is_chosen_by_name_or_asked_for(read):
    for named in (
        {"colors": POINTS + 1, "points": POINTS},
        {"K": np.eye(3), "world_points": POINTS},
    ):
        np.testing.assert_array_equal(read(saved(np.savez, **named)).points, POINTS)
    two = saved(np.savez, a=POINTS + 1, b=POINTS)
    np.testing.assert_array_equal(read(two, ":b").points, POINTS)
    with pytest.raises(InputError, match=r"several arrays.*a \(40, 3\), b \(40, 3\)"):
        read(two)
    with pytest.raises(InputError, match="no array 'c'"):
        read(two, ":c")


def test_npz_keeps_the_rest_and_npy_says_what_it_drops(read, tmp_path):
    arrays = {
        "world_points": POINTS.reshape(5, 8, 3),
        "conf": np.ones((5, 8), "f2"),
        "K": np.eye(3),
        "name": np.array("é"),
    }
    cloud = read(saved(np.savez, **arrays))
    assert write_cloud(tmp_path / "out.npz", cloud) == []
    with np.load(tmp_path / "out.npz") as archive:
        assert set(archive) == set(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(archive[name], array, strict=True)
    assert "conf, K, name" in write_cloud(tmp_path / "out.npy", cloud)[0]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), POINTS)


def test_a_move_names_the_arrays_that_it_outdates(read, tmp_path):
    grid = POINTS.reshape(2, 4, 5, 3)
    eye = np.eye(4)
    stale = {
        "points_from_depth_head": grid,
        "depth": grid[..., 0],
        "other_points": grid,
        "extrinsic": [eye[:3]] * 2,
        "T": eye,
    }
    fine = {
        "depth_conf": grid[..., 0],
        "intrinsics": eye,
        "normals": grid,
        "point_colors": grid,
        "exposure": [1, 2],
    }
    cloud = read(saved(np.savez, world_points=grid, **stale, **fine))
    assert cloud.moved(Sim3()).notes == ()
    assert cloud.moved(TRUTH).notes[0].endswith(f"unit: {', '.join(stale)}")
    rigid_note = cloud.moved(RIGID).notes[0]
    assert rigid_note.endswith("unit: points_from_depth_head, other_points, extrinsic, T")
    paths = dict.fromkeys(("source", "target", "aligned"), str(tmp_path / "cloud"))
    assert (
        CloudCache(0).fill_in(Line(1, "", paths)).keywords["source"].moved(TRUTH).notes
        == cloud.moved(TRUTH).notes
    )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (saved(np.save, np.array({"a": 1})), "pickle"),
        (saved(np.savez, np.array({"a": 1})), "pickle"),
        (saved(np.save, POINTS)[:-1], "truncated"),
        (
            saved(np.save, POINTS).replace(b"(40, 3), }" + b" " * 10, b"(400000000000, 3), }"),
            "truncated",
        ),
        (saved(np.save, POINTS)[:30], "header is damaged"),
        (saved(np.save, POINTS) * 2, "more data"),
        (saved(np.savez, POINTS)[:-30], "truncated"),
        (saved(np.savez, POINTS).replace(POINTS[5].tobytes(), bytes(24)), "checksum"),
        (saved(np.save, POINTS[:0]), "no points"),
        (saved(np.save, np.ones((48, 64))), "shape"),
        (saved(np.save, POINTS.astype(complex)), "complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(read, data, words):
    with pytest.raises(InputError, match=words):
        read(data)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_mutated_files_are_read_or_refused(read, save):
    rng = np.random.default_rng(0)
    clean = saved(save, POINTS[:4])
    refused = 0
    for _ in range(500):
        data = bytearray(clean)
        data[rng.integers(len(data))] = rng.choice([0, 255, ord("9"), ord("("), rng.integers(256)])
        try:
            assert read(bytes(data)).points.shape[1] == 3
        except InputError:
            refused += 1
    assert refused > 50


def test_an_npz_is_whole_in_a_file_that_only_appends(tmp_path):
    points = np.random.default_rng(0).random((40, 3))
    with open(tmp_path / "out", "ab") as file:  # as the shell opens it for >>
        write_cloud(f"/dev/fd/{file.fileno()}", Cloud(points, {"conf": points[:, 0]}), "npz")
    with np.load(tmp_path / "out") as written:
        np.testing.assert_array_equal(written["points"], points)
        np.testing.assert_array_equal(written["conf"], points[:, 0])
    np.testing.assert_array_equal(read_cloud(tmp_path / "out").points, points)


def test_point_numbers_in_an_array_are_reported(tmp_path):
    points = np.random.default_rng(0).random((40, 3))
    for table, warnings in ((np.c_[np.arange(40)[::-1], points], 1), (np.c_[points, range(40)], 0)):
        np.save(tmp_path / "a.npy", table)
        notes = read_cloud(tmp_path / "a.npy").notes
        assert ["point number" in note for note in notes] == [True] * warnings


def test_an_npy_of_records_keeps_the_fields(tmp_path):
    points = np.random.default_rng(0).random((5, 3)) + 5e6
    fields = {
        "H\N{GREEK SMALL LETTER PHI}": np.arange(5, dtype="u2"),
        "pair": np.ones((5, 2), "f4"),
    }
    path = tmp_path / "a.npy"
    (warning,) = write_cloud(path, Cloud(points, fields | {"X": points[:, 0]}), encoding="records")
    assert warning.endswith("cannot hold them: X")
    assert np.load(path).dtype.names == ("x", "y", "z", *fields)
    written = read_cloud(path)
    np.testing.assert_equal([written.points, written.fields], [points, fields])
