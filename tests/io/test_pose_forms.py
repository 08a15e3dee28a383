"""Poses as people have them are poses in every command, and never coordinates."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import regcli
from helpers import RIGID, TRUTH, scene
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError
from regcli.core.quaternions import quaternions_of
from regcli.core.sim3 import Sim3, rotation_about
from regcli.io import graphs, transforms
from regcli.io.clouds import read_cloud
from regcli.io.hints import Hints
from regcli.io.scan_poses import read_scan_poses
from regcli.io.trajectories import read_either, read_trajectory
from surface import run_here

STEP = np.arange(40) / 2
PATH = np.c_[6 * np.cos(STEP / 3) + STEP / 4, 4 * np.sin(STEP / 2), np.sin(STEP / 5)]
TURNS = np.c_[0.2 * np.sin(STEP), 0.1 * np.cos(STEP / 2), 0.1 + STEP / 8]
SIM3S = [Sim3(1.0, rotation_about(turn), at) for turn, at in zip(TURNS, PATH, strict=True)]
POSES = np.array([pose.matrix for pose in SIM3S])
QUATS = quaternions_of(POSES[:, :3, :3])
KITTI = POSES[:, :3].reshape(-1, 12)
FRAMES = [
    {"file_path": f"images/{k}.png", "sharpness": k, "transform_matrix": pose.tolist()}
    for k, pose in enumerate(POSES)
]


def text(rows, separator=" "):
    return "".join(separator.join(map(repr, row)) + "\n" for row in np.array(rows).tolist())


FORMS = {
    "matrices.npy": POSES,
    "batch.npy": POSES[None],
    "short.npy": POSES[:, :3],
    "stacked.npy": POSES.reshape(-1, 4),
    "kitti.npy": KITTI,
    "stamped.npy": np.c_[STEP, KITTI],
    "tum.npy": np.c_[1.7e9 + STEP, PATH, QUATS],
    "seven.npy": np.c_[PATH, QUATS],
    "seven.txt": text(np.c_[PATH, QUATS]),
    "stacked.txt": text(POSES.reshape(-1, 4)),
    "spaced.txt": "My poses\n" + "\n".join(text(pose, ",") for pose in POSES),
    "short.txt": text(KITTI.reshape(-1, 4)),
    "labelled.txt": text(POSES.reshape(-1, 4)).replace("\n", " left\n"),
    "stamped.txt": text(np.c_[STEP, KITTI]),
    "numbered.txt": text(np.c_[range(40), STEP, POSES.reshape(-1, 16)]),
    "time_last.txt": text(np.c_[KITTI, STEP]),
    "titled.txt": "ty,tz,tx,time,r11,r12,r13,r21,r22,r23,r31,r32,r33\n"
    + text(np.c_[PATH[:, [1, 2, 0]], STEP, POSES[:, :3, :3].reshape(-1, 9)], ","),
    "named.txt": "".join(f"{k}.jpg " + text([row]) for k, row in enumerate(KITTI)),
    "poses.log": "".join(f"{k} {k} {k + 1}\n" + text(pose) for k, pose in enumerate(POSES)),
    "graph.g2o": graphs.encode_g2o(dict(enumerate(SIM3S)), [], False).decode(),
    "scaled.g2o": graphs.encode_g2o(
        {k: pose @ Sim3(1 + k / 1e5) for k, pose in enumerate(SIM3S)}, [], True
    ).decode(),
    "graph.json": graphs.encode_open3d(dict(enumerate(SIM3S)), []).decode(),
    "report.json": json.dumps({"poses": POSES.tolist()}),
    "list.json": json.dumps(POSES.tolist(), indent=1),
    "transforms.json": json.dumps({"fl_x": 500, "frames": FRAMES}),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("motion.txt").write_bytes(transforms.encode(TRUTH, "matrix"))


def put(name, content):
    if isinstance(content, str):
        Path(name).write_text(content)
    else:
        (np.save if name.endswith(".npy") else np.savetxt)(name, content)
    return name


def either(name, content):
    return read_either(put(name, content), None, Hints())


def assert_poses(found, motion=None):
    motion = motion or Sim3()
    np.testing.assert_allclose(found.positions, motion.apply(PATH), atol=1e-11)
    np.testing.assert_allclose(found.rotations, motion.rotation @ POSES[:, :3, :3], atol=1e-11)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_converts_and_moves(name):
    assert_poses(either(name, FORMS[name]))
    found = [pose.translation for pose in read_scan_poses(name, 40, False)]
    np.testing.assert_allclose(found, PATH, atol=1e-11)

    assert run_here("convert", name, "positions.npy").returncode == 0
    np.testing.assert_allclose(np.load("positions.npy"), PATH, atol=1e-11)

    out = "moved.txt" if name in ("graph.json", "report.json", "list.json") else f"moved_{name}"
    assert run_here("apply", "motion.txt", name, out).returncode == 0
    assert_poses(read_trajectory(out), TRUTH)
    if name.endswith(".npy"):
        assert np.load(out).shape == FORMS[name].shape


@pytest.mark.parametrize("name", FORMS)
def test_no_form_passes_for_a_cloud(name):
    put(name, FORMS[name])
    if name.startswith("seven"):  # which starts with the position
        np.testing.assert_array_equal(read_cloud(name).points, PATH)
        return
    run = run_here("align", name, name)
    assert run.returncode == 2 and "regcli traj" in run.stderr


def test_nor_do_poses_in_memory_or_in_an_npz():
    with pytest.raises(InputError, match="regcli traj"):
        regcli.align(POSES, POSES)
    inverses = np.linalg.inv(POSES)
    np.savez("scene.npz", c2w=POSES, extrinsics=inverses[:, :3], extrinsic=POSES)
    with pytest.raises(InputError, match="regcli traj"):
        read_cloud("scene.npz:c2w")
    assert_poses(read_either("scene.npz:c2w", None, Hints()))
    assert_poses(read_trajectory("scene.npz:extrinsics"))
    with pytest.raises(InputError, match="inverses"):
        read_trajectory("scene.npz:extrinsic")


@pytest.mark.parametrize("cell", ["", "n/a"])
def test_a_missing_cell_costs_one_rotation(cell):
    found = either("a.csv", cell + "," + text(POSES.reshape(-1, 4), ",").partition(",")[2])
    np.testing.assert_array_equal(found.positions, PATH)
    assert "1, the first on matrix 1" in found.notes[0]


def test_the_time_before_a_matrix_is_kept():
    for name in ("stamped.txt", "numbered.txt", "time_last.txt", "stamped.npy"):
        np.testing.assert_array_equal(either(name, FORMS[name]).stamps, STEP)


@pytest.mark.parametrize("format", transforms.FORMATS)
def test_a_transform_is_not_a_cloud(format):
    Path("second").write_bytes(transforms.encode(RIGID, format))
    for words in (["apply", "motion.txt", "second", "out.npy"], ["align", "second", "second"]):
        run = run_here(*words)
        assert run.returncode == 2 and "regcli transform" in run.stderr
    assert not Path("out.npy").exists()


def test_a_user_may_insist_on_a_cloud():
    put("axes.txt", np.eye(3, 4))
    assert len(read_either("axes.txt", "cloud", Hints())) == 3


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.npy", POSES.swapaxes(1, 2), "transposed"),
        ("a.txt", (POSES * [1, 1, -1, 1]).reshape(-1, 4), "mirror"),
        ("a.txt", POSES.reshape(-1, 4)[:-1], "matrix 40"),
        ("a.txt", np.c_[QUATS, PATH], "columns 1 to 4 are quaternions"),
        ("a.npy", np.c_[STEP, QUATS, PATH], "columns 2 to 5 are quaternions"),
        ("a.txt", np.c_[POSES[:, :3, :3].reshape(-1, 9), PATH], "columns 1 to 12 are matrices"),
        ("a.npy", POSES.swapaxes(1, 2).reshape(-1, 16), "columns 1 to 16 are matrices"),
        ("gt.log", "".join(f"0 {k} 9\n" + text(POSES[k]) for k in (1, 2, 5)), "pairs of scans"),
        ("a.g2o", FORMS["graph.g2o"] + "VERTEX_SE3:QUAT 50 1 2 3\n", "line 42"),
        (
            "a.csv",
            "#,x,y,z,range\n" + text(np.c_[PATH, STEP], ",").replace("\n", ",\n"),
            "one column",
        ),
        ("a.json", json.dumps({"frames": [{"transform_matrix": [1, 2]}]}), "frame 0"),
        ("a.json", FORMS["transforms.json"][:-9], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_is_neither_is_named(name, content, words):
    with pytest.raises(InputError, match=words):
        either(name, content)


@pytest.mark.parametrize("start", [0, 1.7e9])
def test_zero_quaternions_are_positions_without_rotations(start):
    found = either("prism.txt", np.c_[start + STEP, PATH, np.zeros((40, 4))])
    np.testing.assert_array_equal(found.positions, PATH)
    assert np.isnan(found.rotations).all() and found.notes == ()
    assert run_here("apply", "motion.txt", "prism.txt", "moved.txt").returncode == 0
    assert not np.loadtxt("moved.txt")[:, 4:].any()
    assert "needs rotations" in run_here("convert", "prism.txt", "out.kitti").stderr


def test_a_vertex_of_an_unknown_kind_is_named():
    found = either("a.g2o", FORMS["graph.g2o"].replace("QUAT 7 ", "QAT 7 "))
    assert len(found) == 39 and "'VERTEX_SE3:QAT' are not read" in found.notes[0]


def test_an_index_column_beside_an_empty_last_one_is_no_shift():
    rows = "".join(f"{k},{text([point], ',').strip()},\n" for k, point in enumerate(PATH))
    np.testing.assert_array_equal(either("a.csv", "#,x,y,z,remark\n" + rows).points, PATH)


def test_a_camera_that_hardly_turns():
    yaws = quaternions_of(np.array([rotation_about([0, t / 60, 0]) for t in STEP]))
    np.testing.assert_array_equal(either("a.txt", np.c_[STEP, PATH, yaws]).positions, PATH)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000), st.integers(4, 16), st.sampled_from([4, 12, 60]))
def test_clouds_stay_clouds(seed, width, count):
    rng = np.random.default_rng(seed)
    normals = rng.normal(size=(count, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    points = scene(rng, count)
    extras = [[normals, np.zeros((count, 10))], [np.ones((count, 13))], [rng.random((count, 13))]]
    rows = np.column_stack([points, *extras[seed % 3]])[:, :width]
    for name in ("cloud.npy", "cloud.txt"):
        found = either(name, rows)
        assert isinstance(found, Cloud) and np.array_equal(found.points, points)


def test_a_moved_transforms_json_keeps_its_other_keys():
    put("t.json", json.dumps({"fl_x": 500, "ply_file_path": "a.ply", "frames": FRAMES}))
    assert "ply_file_path" in run_here("apply", "motion.txt", "t.json", "moved.json").stderr
    moved = json.loads(Path("moved.json").read_text())
    assert (moved["fl_x"], moved["ply_file_path"]) == (500, "a.ply")
    assert [frame | {"transform_matrix": 0} for frame in moved["frames"]] == [
        frame | {"transform_matrix": 0} for frame in FRAMES
    ]


def test_a_graph_keeps_its_edges_while_they_hold():
    edge = graphs.Constraint(1, 0, SIM3S[0].inverse() @ SIM3S[1], np.eye(6), False)
    Path("a.g2o").write_bytes(graphs.encode_g2o(dict(enumerate(SIM3S)), [edge], False))
    put("rigid.txt", RIGID.matrix)
    assert run_here("apply", "rigid.txt", "a.g2o", "b.g2o").stderr == ""
    assert (
        Path("b.g2o").read_text().splitlines()[40:] == Path("a.g2o").read_text().splitlines()[40:]
    )
    assert "edges" in run_here("apply", "motion.txt", "a.g2o", "b.g2o").stderr
    assert "EDGE" not in Path("b.g2o").read_text()


TABLES = {
    "kitti": ("", KITTI),
    "tum": ("", np.c_[STEP, PATH, QUATS]),
    "titled": ("time,x,y,z,qx,qy,qz,qw\n", np.c_[STEP, PATH, QUATS]),
}


@pytest.mark.parametrize("form", TABLES)
@pytest.mark.parametrize("row, column", [(0, 0), (0, 5), (1, 7), (6, 4), (39, 5)])
@pytest.mark.parametrize("damage", ["#DIV/0!", "0.5x"])
def test_a_damaged_cell_is_named_and_makes_no_cloud_of_poses(tmp_path, form, row, column, damage):
    header, values = TABLES[form]
    cells = [list(map(repr, line)) for line in values.tolist()]
    cells[row][column] = damage
    path = tmp_path / "poses.csv"
    path.write_text(header + "".join(",".join(line) + "\n" for line in cells))
    place = f"line {row + 1 + bool(header)}, column"
    with pytest.raises(InputError, match=place):
        read_either(path, None, Hints())
    with pytest.raises(InputError, match=place):
        regcli.traj(path, POSES)


@pytest.mark.parametrize("row", [0, 5, 77])
def test_a_damaged_translation_makes_no_cloud_of_matrices(tmp_path, row):
    lines = text(POSES.reshape(-1, 4)).splitlines()
    lines[row] += "x"
    (tmp_path / "poses.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=f"line {row + 1}: .*x' is not a number"):
        read_either(tmp_path / "poses.txt", None, Hints())


def test_rows_that_end_in_a_comma_make_no_cloud_of_poses(tmp_path):
    (tmp_path / "poses.txt").write_text(text(KITTI).replace("\n", ",\n"))
    with pytest.raises(InputError, match="line 1, column 12"):
        read_either(tmp_path / "poses.txt", None, Hints())


def test_a_log_whose_lines_end_in_tabs(tmp_path):
    entries = (f"{k}\t{k}\t{k + 1}\n" + text(pose, "\t") for k, pose in enumerate(POSES))
    (tmp_path / "a.log").write_text("".join(entries).replace("\n", "\t\n"))
    found = read_trajectory(tmp_path / "a.log")
    assert np.array_equal(found.positions, PATH) and not found.notes


@pytest.mark.parametrize("separator, marks", [(";", ".,"), ("\t", ",."), ("\t", " ,")])
def test_matrices_with_thousands_in_groups(tmp_path, separator, marks):
    poses = POSES.copy()
    poses[:, :3, 3] += (691_000, 5_334_000, 500)
    spelling = str.maketrans(",.", marks)
    cells = [[f"{value:,.9f}".translate(spelling) for value in row] for row in poses.reshape(-1, 4)]
    lines = [separator.join(row) + "\n" for row in cells]
    (tmp_path / "all.csv").write_text("".join(lines))
    (tmp_path / "one.csv").write_text("".join(lines[:4]))
    found = read_either(tmp_path / "all.csv", None, Hints())
    np.testing.assert_allclose(found.positions, poses[:, :3, 3], rtol=0, atol=1e-8)
    one = regcli.read_transform(tmp_path / "one.csv")
    np.testing.assert_allclose(one.matrix, poses[0], rtol=0, atol=1e-8)
