"""PLY in all three encodings, against bytes packed here by hand and against Open3D."""

import struct

import numpy as np
import pytest

from helpers import TRUTH, open3d
from regcli import InputError, Sim3, read_cloud
from regcli.io.clouds import write_cloud

POINTS = [(1.5, -2.25, 3.0), (4.0, 5.5, -6.0), (7.0, 8.0, 9.125), (0.5, 0.25, 2.0)]
FORMS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
XYZ = ["property float x", "property float y", "property float z"]


def ply(form, header, rows):
    """Each row is a struct format and its values."""
    text = "\n".join(["ply", f"format {form} 1.0", *header, "end_header\n"]).encode("latin-1")
    if form == "ascii":
        return text + "".join(" ".join(map(str, values)) + "\n" for _, values in rows).encode()
    return text + b"".join(struct.pack(FORMS[form] + code, *values) for code, values in rows)


def plain(form, count=4):
    return ply(form, [f"element vertex {count}", *XYZ], [("3f", point) for point in POINTS])


def mesh(form, ragged=True):
    header = [
        "comment Größe end_header",
        "element face 2",
        "property list uchar int vertex_indices",
        "element vertex 4",
    ]
    header += [
        "property uchar red",
        "property list uchar short views",
        *XYZ[::-1],
        "element empty 0",
    ]
    faces = [("B3i", (3, 0, 1, 2)), ("B4i", (4, 0, 1, 2, 3)) if ragged else ("B3i", (3, 1, 2, 3))]
    lengths = range(4) if ragged else [2] * 4
    vertices = [
        (f"BB{n}h3f", (200 + n, n, *range(n), *p[::-1]))
        for n, p in zip(lengths, POINTS, strict=True)
    ]
    return ply(form, header, faces + vertices)


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "in.ply").write_bytes(data)
        return read_cloud(tmp_path / "in.ply")

    return read


@pytest.mark.parametrize("ragged", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_a_mesh_converts_to_every_encoding_byte_for_byte(read, tmp_path, form, ragged):
    cloud = read(mesh(form, ragged))
    np.testing.assert_array_equal(cloud.points, POINTS)
    for encoding, other in zip(("ascii", "binary", "big-endian"), FORMS, strict=True):
        assert write_cloud(tmp_path / "out.ply", cloud, encoding=encoding) == []
        assert (tmp_path / "out.ply").read_bytes() == mesh(other, ragged)


def test_binary_points_are_not_copied(read):
    data = ply(
        "binary_little_endian",
        ["element vertex 4", *XYZ, "property uchar red"],
        [("3fB", (*p, 9)) for p in POINTS],
    )
    assert read(data).points.strides == (13, 4)


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.replace(b"\n", b" \n\n"),
        lambda data: data.replace(b" ", b" \t"),
        lambda data: data[:-1],
        lambda data: data.upper(),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
    ],
)
def test_text_as_editors_save_it(read, resave):
    np.testing.assert_array_equal(read(resave(plain("ascii"))).points, POINTS)


def test_text_keeps_digits_that_its_declared_type_cannot(read, tmp_path):
    cloud = read(
        plain("ascii")
        .replace(b"1.5 ", b"5412000.123 ")
        .replace(b"4.0 ", b"-1.#IND ")
        .replace(b"\n7.0", b"\n5412001")
        .replace(b"\n0.5", b"\n5412002")
    )
    write_cloud(tmp_path / "out.ply", cloud, encoding="binary")
    np.testing.assert_array_equal(
        read_cloud(tmp_path / "out.ply").points[:2, 0], [5412000.123, np.nan]
    )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "HTML"),
        (plain("ascii")[:50], "end_header"),
        (plain("ascii", 5), "truncated"),
        (plain("ascii", 10**15), "truncated"),
        (plain("ascii", 3), "more data"),
        (plain("ascii", 0), "no points"),
        (plain("ascii").replace(b"5.5", b"5,5"), "line 9: '5,5' has a decimal comma"),
        (plain("ascii").replace(b"5.5 ", b""), "line 9 has 2 numbers"),
        (plain("ascii").replace(b"5.5", b"five"), "line 9: 'five' is not a number"),
        (plain("ascii").replace(b"float z", b"float w"), "no z"),
        (plain("ascii").replace(b"float z", b"float x"), "twice"),
        (plain("ascii").replace(b"float z", b"real z"), "line 6 of the header"),
        (mesh("ascii").replace(b"\n203", b"\n303"), "red is 303"),
        (plain("binary_little_endian")[:-1], "truncated"),
        (plain("binary_little_endian", 10**15), "truncated"),
        (plain("binary_little_endian", 2), "more data"),
        (mesh("binary_big_endian")[:-3], "truncated"),
        (ply("ascii", ["element vertex 1", *XYZ], [("", ["nan"] * 3)]), "no finite points"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(read, data, words):
    with pytest.raises(InputError, match=f"in.ply: .*{words}"):
        read(data)


def test_moving_turns_normals_and_widens_only_when_needed(read, tmp_path):
    normals = [line.replace("float ", "float n") for line in XYZ]
    cloud = read(
        ply(
            "binary_little_endian",
            ["element vertex 4", *XYZ, *normals],
            [("6f", (*p, 0, 0, 1)) for p in POINTS],
        )
    )
    for move, dtype in ((TRUTH, "f4"), (Sim3(translation=np.full(3, 5e6)) @ TRUTH, "f8")):
        write_cloud(tmp_path / "out.ply", cloud.moved(move))
        moved = read_cloud(tmp_path / "out.ply")
        assert moved.points.dtype == dtype
        np.testing.assert_allclose(moved.points, move.apply(POINTS), atol=1e-6, rtol=0)
        np.testing.assert_allclose(
            [moved.fields[n][0] for n in ("nx", "ny", "nz")], TRUTH.rotation[:, 2], atol=1e-7
        )


@pytest.mark.parametrize("encoding", ["ascii", "binary", "big-endian"])
def test_open3d_reads_what_we_write(tmp_path, encoding):
    points = np.random.default_rng(0).normal(size=(50, 3))
    colours = np.arange(150, dtype="u1").reshape(50, 3)
    np.savez(tmp_path / "in.npz", points=points, colors=colours)
    write_cloud(tmp_path / "out.ply", read_cloud(tmp_path / "in.npz"), encoding=encoding)
    theirs = open3d().io.read_point_cloud(str(tmp_path / "out.ply"))
    np.testing.assert_array_equal(theirs.points, points)
    np.testing.assert_allclose(theirs.colors, colours / 255)


@pytest.mark.parametrize("form", FORMS)
def test_mutated_files_are_read_or_refused(read, form):
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(400):
        data = bytearray(mesh(form))
        at = rng.integers(len(data))
        data[at : at + rng.integers(3)] = rng.choice(
            [b"", b"9", b"\xff", b"-", b" ", b"\n", b"99999999999"]
        )
        try:
            outcomes.add(read(bytes(data)).points.shape[1])
        except InputError:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}


def test_face_normals_and_the_camera_follow_the_vertices(tmp_path):
    def floats(element, names):
        return [f"element {element} 1", *(f"property float {name}" for name in names.split())]

    head = [
        *floats("vertex", "x y z"),
        *floats("face", "nx ny nz"),
        *floats("camera", "view_px view_py view_pz focal"),
    ]
    lines = [
        "ply",
        "format ascii 1.0",
        "comment mine",
        *head,
        "end_header",
        "1 2 3",
        "0 0 1",
        "1 2 3 50",
        "",
    ]
    (tmp_path / "in.ply").write_text("\n".join(lines))
    moved = read_cloud(tmp_path / "in.ply").moved(TRUTH)
    assert write_cloud(tmp_path / "out.ply", moved) == []
    vertex, face, camera = (
        np.array(row.split(), float) for row in (tmp_path / "out.ply").read_text().splitlines()[-3:]
    )
    np.testing.assert_allclose([*face, *camera], [*TRUTH.rotation[:, 2], *vertex, 50], atol=1e-5)
    assert "comments" in "".join(write_cloud(tmp_path / "out.pcd", moved))


def test_compressed_splats_are_named(tmp_path):
    names = ("position", "rotation", "scale", "color")
    head = ["element vertex 1", *(f"property uint packed_{name}" for name in names)]
    (tmp_path / "a.ply").write_bytes(ply("binary_little_endian", head, [("4I", [1, 2, 3, 4])]))
    with pytest.raises(InputError, match=r"compressed PLY of Gaussian splats.*splat-transform"):
        read_cloud(tmp_path / "a.ply")
