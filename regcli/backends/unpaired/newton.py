"""ICP's update on the host: the twin of `gpu/newton.py`."""

from __future__ import annotations

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import IcpSettings
from regcli.core.arrays import Array
from regcli_kernels import layout


@np.errstate(all="ignore")
def update(poses: Array, sums: Array, descent: IcpSettings) -> Array:
    """One damped Gauss-Newton step for each pose, and the next width of its loss."""
    system, weight, free = (
        pose_rows.normal_equations(sums),
        sums[:, layout.ICP_WEIGHT],
        descent.model,
    )
    mask, diagonal = pose_rows.free_unknowns(free), np.arange(layout.UNKNOWNS)
    shifts = system[:, diagonal[3:6], diagonal[3:6]].sum(axis=1)
    turns = system[:, diagonal[:3], diagonal[:3]].sum(axis=1)
    stalled = ~((weight >= 3) & (turns > 0))
    h = np.where(stalled[:, None, None], 0, system[:, :7, :7] * np.outer(mask, mask))
    damping = layout.DAMPING * np.column_stack([turns] * 3 + [shifts] * 3 + [turns])
    h[:, diagonal, diagonal] += np.where(stalled[:, None], 1, damping)
    step = np.linalg.solve(h, (system[:, :7, 7] * mask * ~stalled[:, None])[..., None])[..., 0]

    scale, rotation, shift = pose_rows.unpack(poses)
    grown = np.clip(scale * (1 + np.clip(step[:, 6], -0.1, 0.1)), free.scale_low, free.scale_high)
    new = pose_rows.pack(grown, _cayley(step[:, :3] / 2) @ rotation, shift + step[:, 3:6])
    width = poses[:, layout.WIDTH]
    wanted = np.clip(layout.WIDTH_PER_RMS * np.sqrt(system[:, 7, 7] / weight), *descent.widths)
    new[:, layout.WIDTH] = np.minimum(np.maximum(wanted, layout.WIDTH_DECAY * width), width)
    new[:, layout.POSE_STEPS] = poses[:, layout.POSE_STEPS] + 1
    turned = (step[:, :3] ** 2).sum(axis=1) + (grown / scale - 1) ** 2
    moved = turned * turns / shifts + (step[:, 3:6] ** 2).sum(axis=1)
    gain = (step * system[:, :7, 7]).sum(
        axis=1
    ) * weight  # as partners change, steps this small can go on for ever
    lost_in_noise = (
        (gain < system[:, 7, 7])
        & (new[:, layout.POSE_STEPS] > layout.PATIENCE)
        & (descent.tolerance > 0)
    )
    settled = ((moved < descent.tolerance**2) | lost_in_noise) & (
        new[:, layout.WIDTH] > 0.9 * width
    )
    new[:, layout.POSE_STATUS] = np.where(settled, layout.CONVERGED, layout.RUNNING)
    new[stalled] = poses[stalled]
    new[stalled, layout.POSE_STATUS] = layout.STALLED
    return new


def _cayley(v: Array) -> Array:
    """The rotations of the quaternions (v, 1)."""
    k = np.zeros((len(v), 3, 3))
    k[:, [2, 0, 1], [1, 2, 0]], k[:, [1, 2, 0], [2, 0, 1]] = v, -v
    return np.eye(3) + (k + k @ k) * (2 / (1 + (v * v).sum(axis=1)))[:, None, None]
