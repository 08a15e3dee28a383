"""The faces of meshes, as triangles."""

import base64
import json

import numpy as np
import pytest

from helpers import open3d
from regcli import read_cloud
from regcli.registration.inputs import load_cloud

# A U of area 7, which no fan covers; a dart of area 3; and a triangle of area 4.5.
CORNERS = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]
POLYGONS = [[0, 1, 2, 3, 4, 5, 6, 7], [1, 5, 7, 0], [0, 1, 2]]
AREA = 7 + 3 + 4.5
ROWS = [f"{x} 5 {y}" for x, y in CORNERS]
COUNTED = [" ".join(map(str, [len(polygon), *polygon])) for polygon in POLYGONS]
PLY = ["ply", "format ascii 1.0", "element vertex 8", *(f"property float {a}" for a in "xyz")]
INDICES = ["property list uchar int vertex_indices", "end_header"]
VERTICES = [f"v {row}" for row in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(name, lines):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return read_cloud(tmp_path / name, whole=False)

    return read


def area(cloud):
    a, b, c = cloud.points[cloud.faces].swapaxes(0, 1)
    return np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2


def obj_faces(form, offset):
    return ["f " + " ".join(form.format(k + offset) for k in polygon) for polygon in POLYGONS]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.obj", VERTICES + obj_faces("{}", 1)),
        ("a.obj", VERTICES + obj_faces("{}/1/1", 1)),
        ("a.obj", [*VERTICES, *obj_faces("{}//1", -8), "v 9 9 9"]),
        ("a.off", ["OFF", "8 3 0", *ROWS, *(f"{line} 0.5 0.5 1" for line in COUNTED)]),
        ("a.ply", [*PLY, "element face 3", *INDICES, *ROWS, *COUNTED]),
    ],
)
def test_concave_polygons_keep_their_area(read, name, lines):
    cloud = read(name, lines)
    assert (len(cloud.faces), cloud.notes) == (9, ())
    assert area(cloud) == pytest.approx(AREA)


def test_ply_strips(read):
    cloud = read("a.ply", [*PLY, "element tristrips 1", *INDICES, *ROWS, "8 0 1 7 2 -1 3 4 5"])
    assert cloud.faces.tolist() == [[0, 1, 7], [7, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.obj", [*VERTICES, "f 1 2 9"]),
        ("a.obj", [*VERTICES, "f 1 2 x"]),
        ("a.off", ["OFF", "8 1 0", *ROWS, "4 0 1 2"]),
        ("a.ply", [*PLY, "element face 1", *INDICES, *ROWS, "3 0 1 -2"]),
    ],
)
def test_damaged_faces_leave_the_vertices_and_a_warning(read, name, lines):
    cloud = read(name, lines)
    assert (len(cloud), cloud.faces) == (8, None)
    assert "the faces are damaged" in cloud.notes[0]


@pytest.mark.parametrize(("mode", "second"), [(5, [2, 1, 3]), (6, [0, 2, 3])])
def test_gltf_strips_and_fans_in_two_nodes(read, mode, second):
    data = np.eye(4, 3, dtype="<f4").tobytes()
    document = {
        "asset": {"version": "2.0"},
        "nodes": [{"mesh": 0}, {"mesh": 0, "translation": [5, 0, 0]}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": mode}]}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": 4, "type": "VEC3"}],
        "bufferViews": [{"buffer": 0, "byteLength": 48}],
        "buffers": [{"uri": "data:;base64," + base64.b64encode(data).decode(), "byteLength": 48}],
    }
    own = np.array([[0, 1, 2], second])
    np.testing.assert_array_equal(read("a.gltf", [json.dumps(document)]).faces, [*own, *own + 4])


@pytest.mark.parametrize("form", ["obj", "off", "stl", "glb", "ply", "legacy", "tensor"])
def test_meshes_from_open3d(tmp_path, form):
    o3d = open3d()
    mesh = o3d.geometry.TriangleMesh.create_cone(resolution=7).compute_vertex_normals()
    given = {"legacy": mesh, "tensor": o3d.t.geometry.TriangleMesh.from_legacy(mesh)}.get(form)
    if given is None:
        given = str(tmp_path / f"cone.{form}")
        assert o3d.io.write_triangle_mesh(given, mesh)
    cloud = load_cloud(given, "source")
    expected = np.asarray(mesh.vertices)[np.asarray(mesh.triangles)]
    np.testing.assert_allclose(cloud.points[cloud.faces], expected, atol=1e-5)
