"""What follows a transform besides the points, and that `apply` loses nothing."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from helpers import TRUTH, cli, open3d, scene
from regcli.core.cloud import Cloud
from regcli.core.sim3 import Sim3
from regcli.io import transforms
from regcli.io.clouds import read_cloud, write_cloud

RNG = np.random.default_rng(0)
POINTS = scene(RNG, 12).astype("f4")
NORMALS = Rotation.random(12, RNG).apply([0, 0, 1]).astype("f4")
TURNED = NORMALS @ TRUTH.rotation.T


def numbered(stem, count):
    values = np.random.default_rng(count).normal(size=(count, 12)).astype("f4")
    return {f"{stem}_{index}": column for index, column in enumerate(values)}


def table(cloud, stem):
    return np.column_stack(
        [values for name, values in cloud.fields.items() if name.startswith(stem)]
    )


def covariances(cloud):
    axes = (
        Rotation.from_quat(table(cloud, "rot_")[:, [1, 2, 3, 0]]).as_matrix()
        * np.exp(table(cloud, "scale_"))[:, None]
    )
    return axes @ axes.transpose(0, 2, 1)


def colours(cloud, directions):
    """As splat renderers evaluate them, with the polynomials written out."""
    x, y, z = directions.T
    basis = [
        *(0.4886025 * np.array([-y, z, -x])),
        *(1.0925484 * x * y, -1.0925484 * y * z, 0.3153916 * (3 * z * z - 1), -1.0925484 * x * z),
        *(0.5462742 * (x * x - y * y), -0.5900436 * y * (3 * x * x - y * y), 2.8906114 * x * y * z),
        *(
            -0.4570458 * y * (5 * z * z - 1),
            0.3731763 * z * (5 * z * z - 3),
            -0.4570458 * x * (5 * z * z - 1),
        ),
        *(1.4453057 * z * (x * x - y * y), -0.5900436 * x * (x * x - 3 * y * y)),
    ]
    coefficients = table(cloud, "f_rest_").reshape(len(cloud), 3, -1)
    return coefficients @ np.array(basis[: coefficients.shape[2]])


def apply(folder, source, out, *options, transform=TRUTH):
    (folder / "T.txt").write_bytes(transforms.encode(transform, "matrix"))
    done = cli("apply", folder / "T.txt", folder / source, folder / out, *options)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "names",
    [
        "nx,ny,nz",
        "NX,NY,NZ",
        "normal_x,normal_y,normal_z",
        "NormalX,NormalY,NormalZ",
        "normal x,normal y,normal z",
        "scalar_Nx,scalar_Ny,scalar_Nz",
        "normal_0,normal_1,normal_2",
        "normals",
        "Normal",
        "vertex_normals",
    ],
)
def test_normals_turn_once_and_keep_their_length(names):
    fields = dict(zip(names.split(","), NORMALS.T if "," in names else [NORMALS], strict=True))
    moved = Cloud(POINTS, fields).moved(TRUTH)
    assert list(moved.fields) == list(fields)
    assert table(moved, "").dtype == np.float32
    assert moved.notes == ()
    np.testing.assert_allclose(table(moved, ""), TURNED, atol=1e-6)


def test_viewpoints_of_points_move_and_lookalikes_stay():
    fields = (
        dict(zip(("vp_x", "vp_y", "vp_z"), NORMALS.T, strict=True))
        | numbered("scale", 3)
        | {"nx": NORMALS[:, 0]}
    )
    moved = Cloud(POINTS, fields).moved(TRUTH)
    np.testing.assert_allclose(table(moved, "vp_"), TRUTH.apply(NORMALS), atol=1e-6)
    assert all(moved.fields[name] is fields[name] for name in fields if not name.startswith("vp_"))


@pytest.mark.parametrize("count", [9, 24, 45])
def test_splats_look_the_same_from_the_moved_camera(count):
    cloud = Cloud(POINTS, numbered("f_rest", count) | numbered("scale", 3) | numbered("rot", 4))
    moved = cloud.moved(TRUTH)
    np.testing.assert_allclose(
        covariances(moved), TRUTH.linear @ covariances(cloud) @ TRUTH.linear.T, atol=1e-4
    )
    np.testing.assert_allclose(colours(moved, TURNED), colours(cloud, NORMALS), atol=1e-5)
    assert moved.notes == ()


def test_flat_splats_of_degree_four_come_back():
    cloud = Cloud(POINTS, numbered("f_rest", 72) | numbered("scale", 2) | numbered("rot", 4))
    moved = cloud.moved(TRUTH)
    np.testing.assert_allclose(
        np.exp(table(moved, "scale_") - table(cloud, "scale_")), TRUTH.scale, rtol=1e-6
    )
    np.testing.assert_allclose(
        *(np.linalg.norm(table(each, "f_rest"), axis=1) for each in (cloud, moved)), rtol=1e-6
    )
    np.testing.assert_allclose(table(moved.moved(TRUTH.inverse()), ""), table(cloud, ""), atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        (numbered("f_rest", 10), "view-dependent colour"),
        ({"quats": np.ones((12, 4))}, "quats: left unchanged"),
        ({f"column_{3 + axis}": NORMALS[:, axis] for axis in range(3)}, "look like normals"),
    ],
)
def test_what_cannot_follow_is_kept_with_a_warning(fields, warning):
    cloud = Cloud(POINTS, fields)
    moved = cloud.moved(TRUTH)
    (note,) = moved.notes
    assert warning in note
    np.testing.assert_array_equal(table(moved, ""), table(cloud, ""))
    assert cloud.moved(Sim3(translation=np.ones(3))).notes == ()


def test_apply_keeps_all_of_a_ply(tmp_path):
    head = (
        "ply\nformat ascii 1.0\ncomment by the river\nelement vertex 12\n"
        + "".join(f"property float {name}\n" for name in ("x", "y", "z", "nx", "ny", "nz"))
        + "".join(f"property uchar {name}\n" for name in ("red", "green", "blue", "mystery"))
        + "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
    )
    rows = np.c_[POINTS, NORMALS, np.arange(48).reshape(12, 4)]
    faces = "3 0 1 2\n4 3 4 5 6\n"
    (tmp_path / "a.ply").write_text(
        head + "".join(" ".join(f"{v:.9g}" for v in row) + "\n" for row in rows) + faces
    )
    assert apply(tmp_path, "a.ply", "b.ply") == ""
    text = (tmp_path / "b.ply").read_text()
    assert text.startswith(head) and text.endswith(faces)
    expected = np.c_[TRUTH.apply(POINTS), TURNED, rows[:, 6:]]
    np.testing.assert_allclose(np.loadtxt(text[len(head) :].splitlines()[:12]), expected, atol=2e-6)
    assert "element face" in apply(tmp_path, "a.ply", "b.pcd")
    np.testing.assert_allclose(table(read_cloud(tmp_path / "b.pcd"), "n"), TURNED, atol=1e-6)


def test_apply_keeps_all_of_a_pcd(tmp_path):
    head = (
        b"# .PCD v0.7 - Point Cloud Data file format\n# by the river\nVERSION 0.7\n"
        b"FIELDS rgb x y z normal_x normal_y normal_z stamp histogram\n"
        b"SIZE 4 4 4 4 4 4 4 8 2\nTYPE F F F F F F F U I\n"
        b"COUNT 1 1 1 1 1 1 1 1 5\nWIDTH 4\nHEIGHT 3\n"
        b"VIEWPOINT 1 2 3 0.5 0.5 -0.5 0.5\nPOINTS 12\nDATA binary\n"
    )
    dtype = np.dtype(
        [
            ("rgb", "<u4"),
            ("xyz", "<f4", 3),
            ("normal", "<f4", 3),
            ("stamp", "<u8"),
            ("bins", "<i2", 5),
        ]
    )
    rows = np.frombuffer(np.random.default_rng(1).bytes(12 * dtype.itemsize), dtype).copy()
    rows["rgb"] |= 0xFF800000  # NaN, as a float
    rows["xyz"] = POINTS
    rows["xyz"][5] = np.nan
    rows["normal"] = NORMALS
    (tmp_path / "a.pcd").write_bytes(head + rows.tobytes())
    assert apply(tmp_path, "a.pcd", "b.pcd") == ""
    data = (tmp_path / "b.pcd").read_bytes()
    lines = data[: -rows.nbytes].splitlines()
    after = np.frombuffer(data[-rows.nbytes :], dtype)
    view = np.array(lines.pop(9).split()[1:], float)
    assert lines == [line for line in head.splitlines() if not line.startswith(b"VIEWPOINT")]
    np.testing.assert_allclose(view[:3], TRUTH.apply([1, 2, 3]))
    facing = TRUTH.rotation @ Rotation.from_quat([0.5, -0.5, 0.5, 0.5]).as_matrix()
    np.testing.assert_allclose(
        Rotation.from_quat(view[[4, 5, 6, 3]]).as_matrix(), facing, atol=1e-12
    )
    np.testing.assert_allclose(after["xyz"], TRUTH.apply(rows["xyz"]), atol=2e-6)
    np.testing.assert_allclose(after["normal"], TURNED, atol=1e-6)
    assert all(np.array_equal(after[name], rows[name]) for name in ("rgb", "stamp", "bins"))
    assert "viewpoint, comments" in apply(tmp_path, "a.pcd", "b.ply")


@pytest.mark.parametrize("format", ["ply", "pcd"])
def test_apply_widens_coordinates_and_passes_warnings_on(tmp_path, format):
    write_cloud(
        tmp_path / f"a.{format}",
        Cloud(POINTS, {f"column_{3 + i}": NORMALS[:, i] for i in range(3)}, single=True),
    )
    far = Sim3(1.0, TRUTH.rotation, np.array([5e5, 4e6, 0]))
    assert "not rotated" in apply(tmp_path, f"a.{format}", f"b.{format}", transform=far)
    theirs = open3d().t.io.read_point_cloud(str(tmp_path / f"b.{format}"))
    np.testing.assert_allclose(theirs.point.positions.numpy(), far.apply(POINTS), rtol=0, atol=1e-8)


def test_coordinates_beyond_float32_are_widened():
    assert Cloud(POINTS, single=True).moved(Sim3(1e39)).storage_type() == np.float64
