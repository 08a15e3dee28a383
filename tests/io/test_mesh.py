"""Mesh vertices, against files that Open3D writes and files written here."""

import json

import numpy as np
import pytest

from helpers import open3d
from regcli import InputError, read_cloud

FAR = [[500000.123, 4000000.456, 1.0], [1, 0, 0], [9, 9, 9], [0, 1, 0], [1, 0, 0]]
ROWS = [" ".join(map(str, row)) for row in FAR]


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cloud(tmp_path / name)

    return read


@pytest.mark.parametrize("extension", ["obj", "off", "stl", "glb", "gltf"])
def test_meshes_written_by_open3d(tmp_path, read, capfd, extension):
    o3d = open3d()
    mesh = o3d.geometry.TriangleMesh.create_sphere(resolution=5).compute_vertex_normals()
    colours = np.random.default_rng(0).integers(0, 256, (len(mesh.vertices), 3), "u1")
    mesh.vertex_colors = o3d.utility.Vector3dVector(colours / 255)
    path = tmp_path / f"ball.{extension}"
    assert o3d.io.write_triangle_mesh(str(path), mesh)
    capfd.readouterr()
    cloud = read("unnamed", path.read_bytes())
    assert (cloud.format, cloud.native_parts[0], capfd.readouterr().out) == (extension, "faces", "")
    order = list(dict.fromkeys(np.ravel(mesh.triangles))) if extension == "stl" else slice(None)
    np.testing.assert_allclose(cloud.points, np.asarray(mesh.vertices)[order], atol=1e-5)
    if extension != "stl":
        np.testing.assert_array_equal(cloud.fields["green"], colours[:, 1])
        np.testing.assert_allclose(
            cloud.fields["nz"], np.asarray(mesh.vertex_normals)[:, 2], atol=1e-5
        )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "a.obj",
            ["\ufeff# made here", *(f" v\t{row} # note" for row in ROWS), "vt 0 0", "f 4 2 1"],
        ),
        ("a.off", ["OFF", "# made here", "5 1 0", "", *ROWS, "3 3 1 0"]),
        ("a.off", ["OFF5 1 0", *ROWS, "3 3 1 0"]),  # as in ModelNet
    ],
)
def test_order_precision_and_unused_vertices_are_kept(read, name, lines, newline):
    assert read(name, newline.join(lines)).points.tolist() == FAR


def test_obj_normals_of_corners_are_not_given_to_vertices(read):
    cloud = read(
        "a.obj", "v 0 0 1\nv 1 0 0\nv 0 1 0\nvn 0 0 1\nvn 1 0 0\nvn 0 1 0\nf 1//2 2//1 3//3\n"
    )
    assert (cloud.fields, cloud.native_parts) == ({}, ("faces", "normals"))


def test_text_stl_merges_shared_corners(read):
    facets = [
        "".join(f"  VERTEX {ROWS[i]}\n" for i in corners) for corners in ((0, 1, 2), (2, 4, 3))
    ]
    text = "".join(
        f"facet normal 0 0 1\nouter loop\n{facet}endloop\nendfacet\n" for facet in facets
    )
    assert read("a.stl", f"solid part\n{text}endsolid part\n").points.tolist() == FAR[:4]


def scene_file(folder, uri="my%20data.bin", count=3, children=(1,)):
    (folder / "my data.bin").write_bytes(
        np.array([[1, 0, 0, 7], [0, 2, 0, 7], [0, 0, 3, 7]], "<f4").tobytes()
    )
    turned = {"mesh": 0, "rotation": [0, 0, 0.5**0.5, 0.5**0.5], "scale": [2, 1, 1]}
    shift = [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 4000000.125, 0, 0, 1]
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "matrix": shift, "children": children}, turned],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 0}]}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": count, "type": "VEC3"}],
        "bufferViews": [{"buffer": 0, "byteLength": 48, "byteStride": 16}],
        "buffers": [{"byteLength": 48, "uri": uri}],
    }
    return json.dumps(document)


def test_gltf_nodes_place_points_in_double_precision(read, tmp_path):
    cloud = read("a.gltf", scene_file(tmp_path))
    expected = [[1, 0, 0], [0, 2, 0], [0, 0, 3], [0, 2, 0], [-2, 0, 0], [0, 0, 3]]
    np.testing.assert_allclose(cloud.points - [4000000.125, 0, 0], expected, atol=1e-9)
    assert (cloud.storage_type(), cloud.native_parts) == ("f8", ())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"uri": "absent.bin"}, "no such file"),
        ({"uri": "../my data.bin"}, "outside"),
        ({"count": 4}, "truncated"),
        ({"children": [0]}, "two parents"),
    ],
)
def test_broken_scenes_are_refused(read, tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        read("a.gltf", scene_file(tmp_path, **change))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.obj", "v 1 2 3\nv 1 2", "vertex 2 is not three numbers"),
        ("a.obj", "v 1 2 3\nv\nv 1 2 3", "vertex 2 is not three numbers"),
        ("a.obj", "# nothing\n", "no points"),
        ("a.off", "OFF\n99999999999 0 0\n1 2 3\n", "truncated"),
        ("a.stl", "solid a\nfacet normal 0 0 1\nouter loop\nvertex 1 2 3\n", "truncated"),
        ("a.stl", b"solid".ljust(80) + b"\x09\0\0\0" + bytes(120), "truncated"),
        ("a.glb", b"glTF\2\0\0\0\xff\xff\0\0" + bytes(20), "truncated"),
        (
            "a.gltf",
            '{"asset": {}, "extensionsRequired": ["KHR_draco_mesh_compression"]}',
            "without compression",
        ),
    ],
)
def test_damage_is_named(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)
