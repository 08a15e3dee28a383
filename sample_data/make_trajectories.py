"""Write the samples for `regcli traj`: a simulated flight, and an estimate of it at 0.4 scale."""

from pathlib import Path

import numpy as np

from regcli.core.quaternions import quaternions_of
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.trajectory import Trajectory

TRUTH = Sim3(2.5, rotation_about([0.2, -0.4, 0.6]), np.array([4.0, -7.0, 1.5]))


def flight(t: np.ndarray) -> Trajectory:
    positions = np.column_stack(
        [3 * np.sin(0.9 * t) + 0.2 * t, 2 * np.sin(1.4 * t + 0.03 * t**2), np.cos(0.5 * t)]
    )
    rotations = np.array(
        [rotation_about([0.2 * np.sin(each), 0.1 * np.cos(each), 0.5 * each]) for each in t]
    )
    return Trajectory(positions, rotations, 1.7e9 + t)


def save(name: str, poses: Trajectory, noise: float) -> None:
    positions = poses.positions + np.random.default_rng(0).normal(0, noise, poses.positions.shape)
    rows = np.column_stack([poses.stamps, positions, quaternions_of(poses.rotations)])
    np.savetxt(
        Path(__file__).parent / name,
        rows,
        ["%.3f"] + ["%.5f"] * 7,
        header="timestamp tx ty tz qx qy qz qw",
    )


if __name__ == "__main__":
    save("traj_reference.txt", flight(np.arange(600) / 50), 0)
    save("traj_estimate.txt", flight(0.5 + np.arange(110) / 10).moved(TRUTH.inverse()), 0.004)
