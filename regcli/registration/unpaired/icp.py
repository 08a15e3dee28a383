"""Iterative closest points, for a batch of poses at once."""

from __future__ import annotations

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import IcpSettings, ScanBackend
from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3
from regcli_kernels import layout


def icp(
    backend: ScanBackend,
    descent: IcpSettings,
    starts: Array,
    width: float,
    most_steps: int,
    path: list[Sim3] | None = None,
) -> Array:
    """Refine each start, with the loss `width` wide at first, until all have stopped or taken `most_steps`.

    `path` is given the first start and its pose after each step, at the cost of reading the poses after every step.
    """
    poses = starts.copy()
    poses[:, layout.WIDTH :] = width, 0, layout.RUNNING
    backend.begin(descent, poses)
    if path is not None:
        path.append(pose_rows.sim3(poses[0]))
    while most_steps and (poses[:, layout.POSE_STATUS] == layout.RUNNING).any():
        for _ in range(min(most_steps, backend.steps_per_readback if path is None else 1)):
            backend.step()
            most_steps -= 1
        poses = backend.poses()
        if path is not None and poses[0, layout.POSE_STEPS] >= len(path):
            path.append(pose_rows.sim3(poses[0]))
    return poses
