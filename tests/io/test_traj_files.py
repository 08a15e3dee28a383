"""Trajectory files, and the line between them and text clouds."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import SAMPLES, TRUTH, cli
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of, rotations_of
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.trajectory import Image
from regcli.io import transforms
from regcli.io.clouds import read_cloud
from regcli.io.hints import Hints
from regcli.io.trajectories import (
    FORMATS,
    read_either,
    read_trajectory,
    write_trajectory,
)
from regcli.jobs.rewrite import rewrite_cloud

FILE = SAMPLES / "traj_estimate.txt"
TEXT = FILE.read_text()
ROWS = np.loadtxt(FILE)
POSES = read_trajectory(FILE)
BARE = TEXT.partition("\n")[2]
NAMED = replace(
    POSES,
    images=tuple(
        Image(str(200 - k), "1", f"my frame {k}.png", "1 2 -1" * (k % 2)) for k in range(110)
    ),
)


def same(found, due=POSES):
    np.testing.assert_allclose(found.positions, due.positions, atol=1e-12)
    np.testing.assert_allclose(found.rotations, due.rotations, atol=1e-12)


def either(folder, content, kind=None):
    if isinstance(content, str):
        (folder / "file.txt").write_text(content)
    else:
        np.savetxt(folder / "file.txt", content)
    return read_either(folder / "file.txt", kind, Hints())


@given(st.tuples(*[st.floats(-4, 4)] * 3))
def test_quaternions_are_those_of_sim3(vector):
    rotation = rotation_about(vector)
    np.testing.assert_allclose(
        quaternions_of(rotation[None])[0], Sim3(1, rotation).quaternion_xyzw, atol=1e-14
    )
    np.testing.assert_allclose(
        rotations_of(quaternions_of(rotation[None]))[0], rotation, atol=1e-14
    )


@pytest.mark.parametrize("format", [f for f in FORMATS if f not in ("xyzq", "nerf", "array")])
def test_each_format_is_known_by_content_and_moves(tmp_path, format):
    first, second, motion = (str(tmp_path / name) for name in ("a.gz", "b.txt", "motion.txt"))
    write_trajectory(first, NAMED, format)
    (tmp_path / "motion.txt").write_bytes(transforms.encode(TRUTH, "matrix"))
    assert rewrite_cloud(first, second, None, None, motion, False, print)["format"] == format
    found = read_trajectory(second)
    same(found, POSES.moved(TRUTH))
    assert found.images == (NAMED.images if format == "colmap" else ())
    if format in ("tum", "euroc", "stamped"):
        np.testing.assert_allclose(found.stamps, POSES.stamps, rtol=0, atol=1e-6)
    with pytest.raises(InputError, match="not a cloud"):
        read_cloud(second)


def test_evo_reads_ours(tmp_path):
    files = pytest.importorskip("evo.tools.file_interface")
    for format, read in (
        ("kitti", files.read_kitti_poses_file),
        ("euroc", files.read_euroc_csv_trajectory),
    ):
        write_trajectory(tmp_path / format, POSES, format)
        matrices = np.array(read(tmp_path / format).poses_se3)
        same(replace(POSES, positions=matrices[:, :3, 3], rotations=matrices[:, :3, :3]))


@pytest.mark.parametrize(
    "content",
    [
        BARE.replace(" ", " \t ").replace("\n", " \r\n"),
        BARE.replace(" ", ",").replace("\n", ",\n"),
        "My run\n\n" + TEXT[2:].replace(" ", ";").replace(".", ","),
        "qw,qx,qy,qz,x,y,z,time\n"
        + "\n".join(",".join(map(str, row[[7, 4, 5, 6, 1, 2, 3, 0]])) for row in ROWS),
        "# estimated by my tracker on the office sequence\n" + BARE,
        "# the format is: time x y z qw qx qy qz\n"
        + "\n".join(" ".join(map(str, row[[0, 1, 2, 3, 7, 4, 5, 6]])) for row in ROWS),
    ],
    ids=["spaces", "commas", "spreadsheet", "reordered", "eight words", "order in a comment"],
)
def test_spacing_and_headers(tmp_path, content):
    found = either(tmp_path, content)
    same(found)
    np.testing.assert_array_equal(found.stamps, POSES.stamps)


def test_nanoseconds_keep_every_digit(tmp_path):
    found = either(
        tmp_path, "1403715524907143169,1,2,3,0.5,0.5,-0.5,0.5\n1403715524912143101,1,2,4,1,0,0,0\n"
    )
    write_trajectory(tmp_path / "out.csv", found.moved(TRUTH))
    assert "\n1403715524912143101," in (tmp_path / "out.csv").read_text()
    np.testing.assert_array_equal(found.rotations[1], np.eye(3))


def test_clouds_stay_clouds_and_a_doubt_is_refused(tmp_path):
    rng = np.random.default_rng(0)
    for width in (3, 8, 10, 12, 16):
        assert isinstance(either(tmp_path, rng.normal(size=(50, width))), Cloud)
    normals = rng.normal(size=(50, 3))
    rows = np.column_stack(
        [rng.random((50, 4)), normals / np.linalg.norm(normals, axis=1)[:, None], np.zeros(50)]
    )
    assert isinstance(either(tmp_path, rows), Cloud)
    rows = rows[rows[:, 0].argsort()]
    with pytest.raises(InputError, match="normals"):
        either(tmp_path, rows + 1.7e9 * np.eye(8)[0])
    with pytest.raises(InputError, match="--as tum or --as cloud"):
        either(tmp_path, rows)
    assert "might be a cloud" in read_trajectory(tmp_path / "file.txt").notes[0]
    assert isinstance(either(tmp_path, rows, "cloud"), Cloud)
    assert either(tmp_path, rows, "tum").format == "tum"
    with pytest.raises(InputError, match="regcli align"):
        read_trajectory(SAMPLES / "src.ply")


def test_damage_is_named_by_line(tmp_path):
    with pytest.raises(InputError, match="line 111"):
        either(tmp_path, TEXT[:-30])
    assert "line 112" in either(tmp_path, TEXT + "1700000020 0 0 0 0 0 0 0\n").notes[0]


def test_pipes_and_positions(tmp_path):
    assert json.loads(cli("info", "-", "--json", input=TEXT).stdout)["poses"] == 110
    assert "rotations, times" in cli("convert", FILE, tmp_path / "out.npy").stderr
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), ROWS[:, 1:4])
