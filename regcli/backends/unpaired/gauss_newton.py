"""ICP's update on the host: the twin of `update_kernel` in `regcli_kernels.gpu.icp`."""

from __future__ import annotations

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import IcpSettings
from regcli.core.arrays import Array
from regcli_kernels import layout

# The rows and columns of the normal equations: the unknowns, and then the error.
_ROTATION = np.arange(3)
_TRANSLATION = np.arange(3, 6)
_SCALE = 6
_ERROR = layout.UNKNOWNS


@np.errstate(all="ignore")
def update(poses: Array, sums: Array, settings: IcpSettings) -> Array:
    """One damped Gauss-Newton step for each pose, with its loss's next width and its status."""
    model = settings.model
    system = pose_rows.normal_equations(sums)
    gradient = system[:, :_ERROR, _ERROR]
    cost = system[:, _ERROR, _ERROR]
    weight = sums[:, layout.ICP_WEIGHT]
    rotation_trace = system[:, _ROTATION, _ROTATION].sum(axis=1)
    shift_trace = system[:, _TRANSLATION, _TRANSLATION].sum(axis=1)
    stalled = ~((weight >= 3) & (rotation_trace > 0))

    # A held unknown keeps only its damping. A stalled pose gets the identity, which can be solved.
    free = pose_rows.free_unknowns(model)
    hessian = system[:, :_ERROR, :_ERROR] * np.outer(free, free)
    traces = np.column_stack([rotation_trace] * 3 + [shift_trace] * 3 + [rotation_trace])
    diagonal = np.arange(layout.UNKNOWNS)
    hessian[:, diagonal, diagonal] += layout.DAMPING * traces
    hessian[stalled] = np.eye(layout.UNKNOWNS)
    step = np.linalg.solve(hessian, (gradient * free)[..., None])[..., 0]
    rotation_step = step[:, :3]
    shift_step = step[:, 3:6]

    scale, rotation, shift = pose_rows.unpack(poses)
    new_scale = scale * (1 + np.clip(step[:, _SCALE], -0.1, 0.1))
    new_scale = np.clip(new_scale, model.scale_low, model.scale_high)
    new = pose_rows.pack(new_scale, _cayley(rotation_step / 2) @ rotation, shift + shift_step)

    width = poses[:, layout.WIDTH]
    wanted_width = np.clip(layout.WIDTH_PER_RMS * np.sqrt(cost / weight), *settings.widths)
    new_width = np.minimum(np.maximum(wanted_width, layout.WIDTH_DECAY * width), width)
    steps = poses[:, layout.POSE_STEPS] + 1

    # The ratio of the traces is about the points' mean squared distance from the centre.
    squared_angle = (rotation_step**2).sum(axis=1) + (new_scale / scale - 1) ** 2
    squared_motion = squared_angle * rotation_trace / shift_trace + (shift_step**2).sum(axis=1)
    # As correspondences change, steps within the pose's standard error can go on for ever.
    gain = (step * gradient).sum(axis=1) * weight
    within_noise = (gain < cost) & (steps > layout.PATIENCE) & (settings.tolerance > 0)
    small_step = (squared_motion < settings.tolerance**2) | within_noise
    converged = small_step & (new_width > 0.9 * width)

    new[:, layout.WIDTH] = new_width
    new[:, layout.POSE_STEPS] = steps
    new[:, layout.POSE_STATUS] = np.where(converged, layout.CONVERGED, layout.RUNNING)
    new[stalled] = poses[stalled]
    new[stalled, layout.POSE_STATUS] = layout.STALLED
    return new


def _cayley(v: Array) -> Array:
    """The rotations of the quaternions (v, 1)."""
    skew = np.zeros((len(v), 3, 3))
    skew[:, [2, 0, 1], [1, 2, 0]] = v
    skew[:, [1, 2, 0], [2, 0, 1]] = -v
    factor = 2 / (1 + (v * v).sum(axis=1))
    return np.eye(3) + (skew + skew @ skew) * factor[:, None, None]
