"""Moved meshes keep their faces, as regcli and trimesh read them back."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh

from helpers import TRUTH, scene
from regcli import Cloud, InputError, Sim3, read_cloud
from regcli.io.clouds import write_cloud

FORMATS = ("ply", "obj", "off", "stl", "glb", "gltf")
BALL = trimesh.creation.icosphere(1)
COLOURS = np.random.default_rng(0).integers(0, 256, (len(BALL.vertices), 3), "u1")
FIELDS = dict(zip(("red", "green", "blue"), COLOURS.T, strict=True))
FIELDS |= dict(zip(("nx", "ny", "nz"), BALL.vertices.astype("f4").T, strict=True))
MESH = Cloud(BALL.vertices.astype("f4"), single=True, faces=np.array(BALL.faces))
TO_MAP = Sim3(1.0, TRUTH.rotation, np.array([5e5, 54e5, 300.25]))
POINTS = scene(np.random.default_rng(0), 100).astype("f4")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def move(source, out, transform=TRUTH):
    return write_cloud(out, read_cloud(source).moved(transform))


@pytest.mark.parametrize("transform", [TRUTH, TO_MAP], ids=["near", "far"])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMATS, repeat=2)))
def test_any_mesh_moves_into_any_mesh_format(first, second, transform):
    assert write_cloud(f"a.{first}", MESH) == []
    assert move(f"a.{first}", f"b.{second}", transform) == []
    expected = transform.apply(BALL.triangles)
    ours = read_cloud(f"b.{second}")
    np.testing.assert_allclose(ours.points[ours.faces], expected, rtol=0, atol=2e-6)
    theirs = trimesh.load(f"b.{second}", force="mesh", process=False)
    np.testing.assert_allclose(theirs.triangles, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("format", ["ply", "obj", "off", "glb"])
def test_colours_and_normals_follow_and_other_fields_are_named(format):
    cloud = replace(MESH, fields=FIELDS | {"ring": np.arange(len(MESH))})
    warnings = write_cloud(f"a.{format}", cloud.moved(TRUTH))
    assert [text.split(": ")[-1] for text in warnings] == ([] if format == "ply" else ["ring"])
    fields = read_cloud(f"a.{format}").fields
    np.testing.assert_array_equal(fields["green"], COLOURS[:, 1])
    np.testing.assert_allclose(fields["nz"], BALL.vertices @ TRUTH.rotation[2], atol=1e-6)


@pytest.mark.parametrize("format", ["ply", "obj", "off"])
def test_polygons_stay_whole(format):
    Path("a.obj").write_text("v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nv 2 2 2\nf 1 2 3 4\nf -1 -2 -3\n")
    assert move("a.obj", f"b.{format}") == move(f"b.{format}", "c.off") == []
    assert Path("c.off").read_text().splitlines()[-2:] == ["4 0 1 2 3", "3 4 3 2"]


def test_an_obj_keeps_its_text():
    lines = [
        "mtllib a.mtl",
        "v 1 0 0 1 0 0 # red",
        "v 0 1 0 0 1 0",
        "\tv 0 0 1 0 0 1",
        "vt 0.5 0.5",
    ]
    lines += ["vn 0 0 1", "g lid", "usemtl paint", "f 1/1/1 2/1/1 3/1/1"]
    Path("a.obj").write_text("\r\n".join(lines))
    assert move("a.obj", "b.obj") == []
    after = Path("b.obj").read_text().splitlines()
    assert [after[row] for row in (0, 4, 6, 7, 8)] == [lines[row] for row in (0, 4, 6, 7, 8)]
    assert after[1].endswith(" 1 0 0 # red")
    vectors = np.array([after[row].split()[1:4] for row in (1, 2, 3, 5)], float)
    np.testing.assert_allclose(vectors, [*TRUTH.apply(np.eye(3)), TRUTH.rotation[:, 2]], atol=1e-7)
    assert move("a.obj", "b.ply")[0].endswith("texture coordinates, normals, materials")


def test_the_colours_of_faces_are_kept_or_named():
    Path("a.off").write_text("OFF\n3 1 0\n1 0 0\n0 1 0\n0 0 1\n3 0 1 2 255 0 0\n")
    assert move("a.off", "b.off") == []
    assert Path("b.off").read_text().endswith("\n3 0 1 2 255 0 0\n")
    assert move("a.off", "a.stl")[0].endswith(": further values of faces")
    Path("a.stl").write_bytes(Path("a.stl").read_bytes()[:-2] + b"\x1f\x80")
    assert move("a.stl", "b.stl") == []
    assert Path("b.stl").read_bytes()[-2:] == b"\x1f\x80"


def test_an_stl_is_binary_with_outward_normals_and_needs_faces():
    write_cloud("a.stl", MESH.moved(TRUTH))
    normals = np.fromfile("a.stl", [("n", "<f4", 3), ("", "V38")], offset=84)["n"]
    np.testing.assert_allclose(normals, BALL.face_normals @ TRUTH.rotation.T, atol=1e-6)
    with pytest.raises(InputError, match="only faces"):
        write_cloud("b.stl", Cloud(POINTS))
    assert not Path("b.stl").exists()
    (warning,) = write_cloud("b.stl", Cloud(POINTS, faces=np.array([[0, 1, 2]])))
    assert warning.endswith("points that are in no face")


@pytest.mark.parametrize("format", ["pcd", "xyz", "npy", "npz", "las", "bin"])
def test_a_format_without_faces_warns(format):
    write_cloud("a.stl", MESH)
    assert any(text.endswith("faces") for text in move("a.stl", f"b.{format}"))


@pytest.mark.parametrize("format", ["obj", "off", "glb"])
def test_points_alone_are_written(format):
    points = np.vstack([POINTS, np.full((1, 3), np.nan, "f4")])
    warnings = write_cloud(f"a.{format}", Cloud(points, single=True))
    assert bool(warnings) == (format == "glb")
    back = read_cloud(f"a.{format}").points.astype("f4")
    np.testing.assert_array_equal(back, POINTS if format == "glb" else points)


def pyramid():
    """A camera as DUSt3R and VGGT draw it: 48 triangles, each in both windings."""
    rng = np.random.default_rng(1)
    one_side = np.array(list(itertools.combinations(range(18), 3))[:24])
    both_sides = np.vstack([one_side, one_side[:, ::-1]])
    return trimesh.Trimesh(rng.normal(size=(18, 3)), both_sides, process=False)


def photo():
    triangles = [[0, 1, 2], [0, 2, 3], [2, 1, 0], [3, 2, 0]]
    return trimesh.Trimesh(np.eye(4, 3), triangles, process=False)


def wires():
    return trimesh.load_path(np.random.default_rng(2).normal(size=(8, 2, 3)))


@pytest.mark.parametrize("surface", [trimesh.PointCloud(POINTS), BALL], ids=["points", "mesh"])
@pytest.mark.parametrize("camera", [[wires], [pyramid], [pyramid, photo]])
def test_cameras_in_a_glb_are_not_points_but_move_with_them(surface, camera):
    parts = [part() for part in 2 * camera]
    trimesh.Scene([*parts, surface.copy()]).export("a.glb")
    cloud = read_cloud("a.glb", whole=False)
    np.testing.assert_allclose(cloud.points, surface.vertices, atol=1e-6)
    assert (cloud.faces is None) == (surface is not BALL)
    assert "camera wireframes" in cloud.notes[0]

    assert move("a.glb", "b.glb") == []
    before, after = (trimesh.load(name).dump() for name in ("a.glb", "b.glb"))
    np.testing.assert_allclose(
        np.sort(np.vstack([each.vertices for each in after]), axis=0),
        np.sort(TRUTH.apply(np.vstack([each.vertices for each in before])), axis=0),
        atol=1e-5,
    )


def test_small_meshes_are_markers_only_beside_a_large_cloud():
    box = trimesh.creation.box()
    for others, count in (([trimesh.PointCloud(np.tile(POINTS, (2, 1)))], 200), ([photo()], 12)):
        trimesh.Scene([box.copy(), *others]).export("a.glb")
        assert len(read_cloud("a.glb")) == count


def test_a_scene_whose_points_were_edited_is_written_from_them():
    trimesh.Scene([wires(), trimesh.PointCloud(POINTS)]).export("a.glb")
    cloud = read_cloud("a.glb")
    assert "lines" in write_cloud("b.glb", replace(cloud, points=2 * cloud.points))[0]
    np.testing.assert_array_equal(read_cloud("b.glb").points, 2 * POINTS)


def test_a_mirrored_node_keeps_its_faces_outward():
    write_cloud("a.gltf", MESH)
    document = json.loads(Path("a.gltf").read_text())
    (node,) = (node for node in document["nodes"] if "mesh" in node)
    node.pop("matrix", None)
    node["scale"] = [-1, 1, 1]
    Path("a.gltf").write_text(json.dumps(document))
    write_cloud("b.stl", read_cloud("a.gltf"))
    assert trimesh.load("b.stl").volume == pytest.approx(BALL.volume)
