"""Exact paths for the tests of `traj`, and what other sensors on the same rig would record."""

import numpy as np

from helpers import TRUTH
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Stages
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj.comparison import compare
from regcli.jobs.traj.options import FrameOptions, TimeOptions

START = 1.7e9
SECONDS = np.arange(300) / 10
MOUNT = Sim3(1.0, rotation_about([1.2, -1.2, 1.2]), np.array([0.4, -0.3, 0.8]))  # sensor to body


def flight(seconds=SECONDS):
    """It turns about every axis."""
    t = np.asarray(seconds)
    positions = np.c_[6 * np.cos(t / 3) + t / 4, 4 * np.sin(t / 2), np.sin(t / 5)]
    turns = np.c_[0.4 * np.sin(t), 0.3 * np.cos(t / 2), t / 8]
    return Trajectory(positions, np.array([rotation_about(turn) for turn in turns]), START + t)


def drive(seconds=SECONDS):
    """On level ground at about 10 m/s, facing where it goes."""
    t = np.asarray(seconds)
    positions = np.c_[8 * t + 20 * np.sin(t / 5), 40 * np.sin(t / 4), 0 * t]
    headings = np.arctan2(10 * np.cos(t / 4), 8 + 4 * np.cos(t / 5))
    rotations = np.array([rotation_about([0, 0, heading]) for heading in headings])
    return Trajectory(positions, rotations, START + t)


def seen(body, mount=None, world=TRUTH):
    """The estimate of a sensor on `body`, in a world of its own that `world` maps to the body's."""
    return body.mounted(mount or Sim3()).moved(world.inverse())


def drifted(poses, seed=0, turn=0.002, step=0.003):
    """As odometry gives them."""
    rng = np.random.default_rng(seed)
    drift = np.array([rotation_about(v) for v in rng.normal(0, turn, (len(poses), 3)).cumsum(0)])
    steps = np.diff(poses.positions, axis=0, prepend=poses.positions[:1])
    steps = np.einsum("nij,nj->ni", drift, steps) + rng.normal(0, step, steps.shape)
    return Trajectory(poses.positions[0] + steps.cumsum(0), drift @ poses.rotations, poses.stamps)


def located(poses):
    """Its positions alone."""
    return Trajectory(poses.positions, np.nan * poses.rotations, poses.stamps, "positions")


def compared(estimate, reference, extrinsic=None, no_align=False, model=None, **times):
    options = Options(loss="l2", scale_rule="umeyama", device="numpy", model=model)
    frames = FrameOptions(extrinsic, no_align)
    return compare(estimate, reference, options, TimeOptions(**times), Stages(), frames)
