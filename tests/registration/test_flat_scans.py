"""Scans of a 2D laser, and other outlines."""

import numpy as np
import pytest
from scipy.spatial import cKDTree

import regcli
from regcli.bench import scenes
from regcli.core.sim3 import Sim3, rotation_about

STEP = Sim3(1.0, rotation_about([0, 0, 0.05]), np.array([0.4, 0.1, 0]))


def error(result, truth, points):
    return np.abs(truth.inverse().apply(result.transform.apply(points)) - points).max()


@pytest.mark.parametrize("seed", [0, 1])
def test_the_motion_is_in_the_plane_and_the_residuals_are_the_points(seed):
    source, target, truth = scenes.laser_pair(seed)
    result = regcli.align(source, target[::2], residuals=True)
    assert error(result, truth, source) < 0.03
    np.testing.assert_allclose(result.matrix[2], [0, 0, 1, 0], atol=1e-12)
    distances, _ = cKDTree(target[::2]).query(result.transform.apply(source))
    near = distances < result.settings["max_distance"]
    np.testing.assert_allclose(result.point_residuals, np.where(near, distances, np.nan), atol=1e-5)
    assert result.fitness == pytest.approx(near.mean())


def test_a_start_off_the_plane():
    source, target, truth = scenes.laser_pair(0)
    start = Sim3(1.0, rotation_about([0.03, 0, 0.05]), np.array([0.2, 0, 0.5])) @ truth
    assert error(regcli.align(source, target, init=start), truth, source) < 0.03


def test_a_free_scale_between_planes_at_two_heights_along_y():
    source, target, truth = scenes.laser_pair(0)
    upright = Sim3(rotation=np.eye(3)[[1, 2, 0]])
    far = Sim3(40.0, translation=np.array([5e5, 30, 4e6])) @ upright
    source = upright.apply(source)
    result = regcli.align(source, far.apply(target), model="sim3")
    assert error(result, far @ truth @ upright.inverse(), source) < 0.03


@pytest.mark.parametrize("seed", [0, 1])
def test_outlines_in_unrelated_planes(seed):
    source, target, truth = scenes.laser_pair(0)
    one, other = scenes.random_pose(seed), scenes.random_pose(5)
    result = regcli.align(one.apply(source), other.apply(target))
    assert error(result, other @ truth @ one.inverse(), one.apply(source)) < 0.03


def test_a_laser_upside_down_needs_a_start():
    source, target, truth = scenes.laser_pair(0)
    flip = Sim3(rotation=np.diag([1.0, -1, -1]))
    result = regcli.align(flip.apply(source), target, init=truth @ flip)
    assert error(result, truth @ flip, flip.apply(source)) < 0.03


def test_consecutive_scans_share_their_rays_and_are_no_pairs():
    world = scenes.World.random(4, things=12)
    rays = scenes.lidar(1, 720) * (1, 1, 0)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    (source, moved), (target, still) = (
        world.scan(eye, rays, yaw, seed=k)
        for k, (eye, yaw) in enumerate([((4.65, 3.05, 0.2), 0.02), ((4.5, 3, 0.2), 0)])
    )
    assert error(regcli.align(source, target), still.inverse() @ moved, source) < 0.02


def bare(kind, count, rng):
    """In the frame of a sensor that has moved along the corridor, or turned within the circle."""
    angles = rng.uniform(-np.pi, np.pi, count)
    rays = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(count)])
    ranges = np.full(count, 3.0)
    if kind == "corridor":
        ranges = np.where(rays[:, 1] > 0, 1.4, -0.8) / rays[:, 1]
    return (rays * (ranges + rng.normal(0, 0.005, count))[:, None])[ranges < 15]


@pytest.mark.parametrize("kind", ["corridor", "circle"])
@pytest.mark.parametrize("pose", [Sim3(), STEP], ids=["same frame", "moved"])
def test_an_outline_that_slides_along_itself_is_refused(kind, pose):
    rng = np.random.default_rng(0)
    source, target = bare(kind, 700, rng), pose.apply(bare(kind, 900, rng))
    assert not regcli.align(source, target, force=True).ok


def test_unrelated_outlines_are_refused():
    assert not regcli.align(scenes.laser_pair(0)[0], scenes.laser_pair(1)[1], force=True).ok
