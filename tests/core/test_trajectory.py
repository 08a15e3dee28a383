"""Poses at given times, and on another frame of the same rig."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from helpers import RIGID
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.trajectory import Trajectory

START = 1.7e9


def steady(seconds, rate=(0.3, -0.2, 0.9)):
    """Constant speed and rate of turn, which the interpolation must give exactly."""
    seconds = np.asarray(seconds, float)
    rotations = [RIGID.rotation @ rotation_about(np.multiply(rate, second)) for second in seconds]
    return Trajectory(np.outer(seconds, [1, 2, -3]), np.array(rotations), START + seconds)


@given(st.tuples(*[st.floats(-1.7, 1.7)] * 3), st.permutations(range(8)))
def test_steady_motion_is_interpolated_exactly_in_any_order_of_rows(rate, seconds):
    due = steady(np.arange(0, 7.1, 0.375), rate)
    found = steady(seconds, rate).at(due.stamps)
    np.testing.assert_allclose(found.positions, due.positions, atol=1e-12)
    np.testing.assert_allclose(found.rotations, due.rotations, atol=1e-7)


def test_nothing_is_made_up_beyond_the_ends_or_in_a_gap():
    poses = steady([0, 1, 2, 3, 50, 100, 101])
    found = poses.at(START + np.array([-0.1, -3e-7, 2.5, 20, 50, 70, 101, 101.1]))
    due = [False, True, True, False, True, False, True, False]
    assert np.isfinite(found.positions[:, 0]).tolist() == found.has_rotation.tolist() == due


def test_lost_poses_are_bridged_and_lost_rotations_stay_lost():
    poses = steady(range(5))
    poses.positions[1] = poses.rotations[4] = np.nan
    found = poses.at(START + np.array([1, 3, 3.5]))
    np.testing.assert_allclose(found.positions, steady([1, 3, 3.5]).positions)
    assert found.has_rotation.tolist() == [True, True, False]
    nowhere = replace(poses, positions=np.nan * poses.positions)
    assert np.isnan(nowhere.at(poses.stamps).positions).all()


def test_mounting_multiplies_each_pose_on_the_right():
    poses = steady([0, 1])
    due = Sim3(1.0, poses.rotations[1], poses.positions[1]) @ RIGID
    found = poses.mounted(RIGID)
    np.testing.assert_allclose(found.positions[1], due.translation)
    np.testing.assert_allclose(found.rotations[1], due.rotation)
