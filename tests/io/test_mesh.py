"""Mesh vertices, against files that Open3D writes and files written here."""

import json
import struct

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


class Gltf:
    """Builds a GLB."""

    def __init__(self):
        self.binary = b""
        self.document = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": []}

    def view(self, array):
        views = self.document["bufferViews"]
        views.append({"buffer": 0, "byteOffset": len(self.binary), "byteLength": array.nbytes})
        self.binary += array.tobytes() + bytes(-array.nbytes % 4)
        return len(views) - 1

    def accessor(self, rows, dtype="<f4", **more):
        array = np.array(rows, dtype)
        accessor = {
            "bufferView": self.view(array),
            "componentType": {"u1": 5121, "<i2": 5122, "<f4": 5126}[dtype],
            "count": len(array),
            "type": "SCALAR" if array.ndim == 1 else f"VEC{array.shape[1]}",
        }
        self.document["accessors"].append(accessor | more)
        return len(self.document["accessors"]) - 1

    def mesh(self, *primitives):
        self.document.setdefault("meshes", []).append({"primitives": primitives})

    def glb(self, **more):
        buffers = {"buffers": [{"byteLength": len(self.binary)}]}
        text = json.dumps(self.document | buffers | more).encode()
        text += b" " * (-len(text) % 4)
        chunks = struct.pack("<I4s", len(text), b"JSON") + text
        chunks += struct.pack("<I4s", len(self.binary), b"BIN") + self.binary
        return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


@pytest.mark.parametrize("mode", range(7))
def test_gltf_keeps_the_attributes_of_every_kind_of_primitive(read, mode):
    points = np.arange(12).reshape(4, 3)
    gltf = Gltf()
    attributes = {
        "POSITION": gltf.accessor(points),
        "NORMAL": gltf.accessor([[0, 0, 1]] * 4),
        "COLOR_0": gltf.accessor(points, "u1", normalized=True),
        "TEXCOORD_0": gltf.accessor(points[:, :2]),
        "_INTENSITY": gltf.accessor([5, 6, 7, 8]),
    }
    gltf.mesh({"attributes": attributes, "mode": mode})
    cloud = read("a.glb", gltf.glb())
    np.testing.assert_array_equal(cloud.points, points)
    np.testing.assert_array_equal(cloud.fields["texcoord_0"], points[:, :2])
    assert cloud.fields["nz"].tolist() == [1] * 4
    assert cloud.fields["green"].tolist() == [1, 4, 7, 10]
    assert cloud.fields["_intensity"].tolist() == [5, 6, 7, 8]


def test_gltf_positions_may_be_quantised_and_sparse(read):
    gltf = Gltf()
    sparse = {
        "count": 1,
        "indices": {"bufferView": gltf.view(np.array([1], "u1")), "componentType": 5121},
        "values": {"bufferView": gltf.view(np.array([[0, -32767, 0]], "<i2"))},
    }
    position = gltf.accessor([[32767, 0, 0]] * 2, "<i2", normalized=True, sparse=sparse)
    gltf.mesh({"attributes": {"POSITION": position}})
    assert read("a.glb", gltf.glb()).points.tolist() == [[1, 0, 0], [0, -1, 0]]


@pytest.mark.parametrize("scenes", [[{"nodes": [0, 3]}], []])
def test_gltf_nodes_come_depth_first_and_shared_vertices_once(read, scenes):
    gltf = Gltf()
    first = {"attributes": {"POSITION": gltf.accessor([[0, 0, 1]])}}
    second = {"attributes": {"POSITION": gltf.accessor([[0, 0, 2]])}}
    gltf.mesh(first, second, first)
    gltf.mesh(second)
    nodes = [
        {"mesh": 0, "children": [2, 1], "camera": 0, "name": "world"},
        {"mesh": 1, "translation": [1, 0, 0]},
        {"mesh": 0, "translation": [2, 0, 0]},
        {"mesh": 1, "scale": [1, 1, 1.000001]},
    ]
    cloud = read("a.glb", gltf.glb(nodes=nodes, scenes=scenes))
    expected = [[0, 0, 1], [0, 0, 2], [2, 0, 1], [2, 0, 2], [1, 0, 2], [0, 0, 2.000002]]
    assert cloud.points.tolist() == expected


def test_gltf_needs_only_the_files_that_hold_vertices(read):
    gltf = Gltf()
    gltf.mesh({"attributes": {"POSITION": gltf.accessor([[1, 2, 3]])}, "material": 0})
    buffers = [{"byteLength": 12}, {"byteLength": 4, "uri": "animation.bin"}]
    cloud = read("a.glb", gltf.glb(buffers=buffers, images=[{"uri": "absent.png"}]))
    assert cloud.points.tolist() == [[1, 2, 3]]
    assert cloud.native_parts == ("faces", "textures")


def test_binary_stl_may_start_with_solid_and_end_with_padding(read):
    corners = np.array([[1, 0, 0], [0, 2, 0], [1, -0.0, 0]], "<f4")
    triangle = bytes(12) + corners.tobytes() + bytes(2)
    cloud = read("a.stl", b"solid".ljust(80) + struct.pack("<I", 1) + triangle + b"\r\n")
    assert cloud.points.tolist() == [[1, 0, 0], [0, 2, 0]]
    assert cloud.points.dtype == np.float32
