"""Which clouds are curves in one plane."""

import numpy as np
import pytest

from regcli.bench import scenes
from regcli.registration.outlines import find_outline


@pytest.mark.parametrize("rays", [120, 1000])
def test_a_laser_scan_is_an_outline_in_any_plane(rays):
    scan, _, _ = scenes.laser_pair(1, rays)
    assert find_outline(scan + np.array([0, 0, 7]), rays).axis == 2
    assert find_outline(scan[:, [0, 2, 1]], rays).axis == 1
    assert (
        find_outline(scan + np.random.default_rng(0).normal(0, 0.003, scan.shape), rays).axis == 2
    )
    pose = scenes.random_pose(0, scale=1000)
    tilted = find_outline(pose.apply(scan), rays)
    assert tilted.axis is None
    assert abs(tilted.normal @ pose.rotation[:, 2]) == pytest.approx(1)


@pytest.mark.parametrize("count", [100, 1000])
def test_a_filled_patch_is_no_outline(count):
    patch = np.random.default_rng(0).random((count, 3)) * (3, 1, 0)
    assert find_outline(patch, count) is None


def test_low_walls_are_no_outline_if_the_cloud_resolves_their_height():
    scan, _, _ = scenes.laser_pair(1, 1000)
    scan[:, 2] = np.random.default_rng(0).uniform(0, 0.05, len(scan))
    assert find_outline(scan, 1e6) is None
