"""Depth PNG, against Open3D's back-projection."""

import json

import numpy as np
import pytest
from PIL import Image

from helpers import open3d
from regcli import InputError, read_cloud

CAMERA = (50.0, 52.0, 15.5, 11.0)
MATRIX = np.array([[50, 0, 15.5], [0, 52, 11], [0, 0, 1]])


@pytest.fixture
def image(tmp_path):
    depth = np.random.default_rng(0).integers(1, 60000, (24, 32), "u2")
    depth[0, 1], depth[2, 3] = 0, 65535
    Image.fromarray(depth).save(tmp_path / "depth.png")
    return tmp_path / "depth.png"


@pytest.mark.parametrize("scale", [None, 5000])
def test_it_agrees_with_open3d(image, tmp_path, scale):
    o3d = open3d()
    camera = o3d.camera.PinholeCameraIntrinsic(32, 24, *CAMERA)
    o3d.io.write_pinhole_camera_intrinsic(str(tmp_path / "camera.json"), camera)
    theirs = o3d.geometry.PointCloud.create_from_depth_image(
        o3d.io.read_image(str(image)),
        camera,
        depth_scale=scale or 1000,
        depth_trunc=65000 / (scale or 1000),
    )
    cloud = read_cloud(image, intrinsics=str(tmp_path / "camera.json"), depth_scale=scale)
    missing = np.isnan(cloud.points).all(axis=1)
    assert (cloud.grid, np.flatnonzero(missing).tolist(), cloud.notes) == ((24, 32), [1, 67], ())
    np.testing.assert_allclose(cloud.points[~missing], theirs.points, rtol=1e-6)


def test_every_form_of_intrinsics_gives_the_same_points(image, tmp_path):
    np.savetxt(tmp_path / "k.txt", MATRIX, header="camera 1")
    np.save(tmp_path / "k.npy", MATRIX)
    (tmp_path / "k.json").write_text(
        json.dumps(dict(zip(("fx", "fy", "cx", "cy"), CAMERA, strict=True))), "utf-16"
    )
    expected = read_cloud(image, intrinsics=CAMERA).points
    for form in ("50,52,15.5,11", "50 52 15.5 11", MATRIX, *tmp_path.glob("k.*")):
        np.testing.assert_array_equal(read_cloud(image, intrinsics=form).points, expected)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (None, "needs its camera"),
        ("50,52,15", "3 numbers"),
        ("absent.json", "neither numbers nor a camera file"),
        ("0,52,15,11", "fx must be positive"),
        ("50,nan,15,11", "finite"),
        (np.ones((3, 3)), "not a pinhole"),
        ({"width": 640, "height": 480, "K": MATRIX.tolist()}, "is 32x24"),
    ],
)
def test_bad_intrinsics_name_the_cause_and_the_flag(image, given, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read_cloud(image, intrinsics=given)
    assert "--intrinsics" in str(caught.value)


def test_intrinsics_of_another_size_are_warned_of(image):
    assert "principal point" in read_cloud(image, intrinsics="585,585,320,240").notes[0]


@pytest.mark.parametrize(
    ("mode", "cause"), [("L", "8-bit grey"), ("RGB", "8-bit colour"), ("I;16", "no return")]
)
def test_images_without_depth_are_refused(tmp_path, mode, cause):
    Image.new(mode, (32, 24)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=cause):
        read_cloud(tmp_path / "a.png", intrinsics=CAMERA)


def test_damage_is_refused(image):
    data = image.read_bytes()
    for damaged in (data[:20], data[:700], data[:700] + bytes([data[700] ^ 1]) + data[701:]):
        image.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated"):
            read_cloud(image, intrinsics=CAMERA)
