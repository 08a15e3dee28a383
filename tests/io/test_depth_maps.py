"""Depth maps with their cameras in an NPZ, as Depth-Anything-3 exports them."""

import numpy as np
import pytest

from helpers import RIGID
from regcli import InputError, read_cloud
from regcli.core.sim3 import Sim3
from regcli.io.clouds import write_cloud

RNG = np.random.default_rng(0)
DEPTH = RNG.uniform(1, 5, (3, 6, 8)).astype("f4")
INTRINSICS = np.array([[[9 + k, 0, 4], [0, 8, 3], [0, 0, 1]] for k in range(3)], "f4")
POSES = np.array([np.linalg.matrix_power(RIGID.matrix, k + 1) for k in range(3)])
EXPORT = {
    "image": RNG.integers(0, 256, (3, 6, 8, 3), dtype="u1"),
    "depth": DEPTH,
    "conf": DEPTH + 1,
    "extrinsics": np.linalg.inv(POSES)[:, :3],
    "intrinsics": INTRINSICS,
}
FRAME = {key: EXPORT[key][0] for key in ("image", "depth", "conf", "intrinsics")}
PIXELS = np.array([(u, v, 1) for v in range(6) for u in range(8)])
LOCAL = DEPTH.reshape(3, -1, 1) * (PIXELS @ np.linalg.inv(INTRINSICS.astype(float)).swapaxes(1, 2))
WORLD = (LOCAL @ POSES[:, :3, :3].swapaxes(1, 2) + POSES[:, None, :3, 3]).reshape(-1, 3)


@pytest.fixture
def read(tmp_path):
    def read(arrays, key="", **hints):
        kept = {name: array for name, array in arrays.items() if array is not None}
        np.savez_compressed(tmp_path / "results.npz", **kept)
        return read_cloud(f"{tmp_path / 'results.npz'}{key}", **hints)

    return read


@pytest.mark.parametrize("changes", [{}, {"image": None}, {"extrinsics": np.linalg.inv(POSES)}])
def test_an_export_gives_world_points(read, changes):
    cloud = read(EXPORT | changes)
    np.testing.assert_allclose(cloud.points, WORLD, atol=1e-9)
    np.testing.assert_array_equal(cloud.fields["conf"], EXPORT["conf"].ravel())
    assert (cloud.grid, cloud.notes) == ((3, 6, 8), ())


def test_a_streamed_frame_is_in_its_camera_unless_it_has_its_chunks_transform(read):
    np.testing.assert_allclose(read(FRAME).points, LOCAL[0], atol=1e-9)
    chunk = Sim3(2.0, RIGID.rotation, RIGID.translation)
    debug = {"s": 2.0, "R": chunk.rotation, "T": chunk.translation, "depth": 2 * DEPTH[0]}
    cloud = read(FRAME | debug | {"extrinsics": EXPORT["extrinsics"][0]})
    np.testing.assert_allclose(cloud.points, chunk.apply(WORLD[:48]), atol=1e-9)


def test_pixels_without_depth_keep_their_rows(read):
    depth = DEPTH[0].copy()
    depth[0, :4] = 0, -1, np.inf, np.nan
    points = read(FRAME | {"depth": depth}).points
    assert np.isnan(points).any(axis=1).tolist() == [True] * 4 + [False] * 44


def test_depth_alone_takes_the_flags_of_a_depth_image(read):
    cloud = read({"depth": np.full((6, 8), 5000, "u2")}, intrinsics="9,8,4,3", depth_scale=5000)
    np.testing.assert_allclose(cloud.points, LOCAL[0] / LOCAL[0, :, 2:])


def test_points_come_before_depth_unless_the_key_asks(read):
    arrays = EXPORT | {"mine": WORLD[:5]}
    np.testing.assert_array_equal(read(arrays).points, WORLD[:5])
    np.testing.assert_allclose(read(arrays, ":depth").points, WORLD, atol=1e-9)


def test_a_pose_under_another_name_is_reported(read):
    assert ["pose is not applied" in n for n in read(FRAME | {"pose": POSES[0]}).notes] == [True]


def test_a_moved_export_reads_back_moved_and_keeps_its_colours(read, tmp_path):
    moved = read(EXPORT).moved(RIGID)
    assert ["extrinsics" in note for note in moved.notes] == [True]
    for name in ("out.npz", "out.ply"):
        write_cloud(tmp_path / name, moved)
        np.testing.assert_allclose(read_cloud(tmp_path / name).points, moved.points, atol=1e-5)
    with np.load(tmp_path / "out.npz") as written:
        assert set(written) == {*EXPORT, "points"}
    red = read_cloud(tmp_path / "out.ply").fields["red"]
    np.testing.assert_array_equal(red, EXPORT["image"][..., 0].ravel())


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"extrinsics": None}, "3 depth maps and no `extrinsics`"),
        ({"intrinsics": None}, "--intrinsics"),
        ({"extrinsics": POSES[:2]}, r"extrinsics has shape \(2, 4, 4\)"),
        ({"extrinsics": POSES * 0}, "not a pose"),
        ({"intrinsics": INTRINSICS * np.nan}, "finite"),
        ({"intrinsics": INTRINSICS * 2}, "intrinsics: .*pinhole"),
    ],
)
def test_what_is_missing_is_named(read, changes, said):
    with pytest.raises(InputError, match=said):
        read(EXPORT | changes)
