"""Iterative closest points, for a batch of poses at once."""

from __future__ import annotations

from regcli.backends.scans import Descent, ScanBackend
from regcli.core.arrays import Array
from regcli_kernels import layout


def icp(backend: ScanBackend, descent: Descent, starts: Array, width: float, most_steps: int) -> Array:
    """Refine each start, with the loss `width` wide at first, until all have stopped or taken `most_steps`."""
    poses = starts.copy()
    poses[:, layout.WIDTH :] = width, 0, layout.RUNNING
    backend.begin(descent, poses)
    while most_steps and (poses[:, layout.POSE_STATUS] == layout.RUNNING).any():
        for _ in range(min(most_steps, backend.steps_per_look)):
            backend.step()
            most_steps -= 1
        poses = backend.poses()
    return poses
