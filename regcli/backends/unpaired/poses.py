"""Transforms as the kernels hold them: rows of `layout.POSE`, alone or in batches."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from regcli.core.arrays import Array
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli_kernels import layout

_TRANSPOSED = np.arange(9).reshape(3, 3).T.ravel()


class Pose:
    """One packed row: a transform, and the state in which ICP left it.

    It goes back to a backend unconverted, so no digit is lost between stages.
    """

    __slots__ = ("row",)

    def __init__(self, row: Array) -> None:
        self.row = row

    @classmethod
    def of(cls, transform: Sim3) -> Pose:
        return cls(of([transform])[0])

    @property
    def transform(self) -> Sim3:
        return sim3(self.row)

    @property
    def scale(self) -> float:
        return float(self.row[layout.POSE_SCALE])

    @property
    def loss_width(self) -> float:
        return float(self.row[layout.WIDTH])

    @property
    def steps(self) -> int:
        return int(self.row[layout.POSE_STEPS])

    @property
    def converged(self) -> bool:
        return bool(self.row[layout.POSE_STATUS] == layout.CONVERGED)

    @property
    def stalled(self) -> bool:
        """Whether ICP ran out of correspondences."""
        return bool(self.row[layout.POSE_STATUS] == layout.STALLED)

    def moved_to(self, transform: Sim3) -> Pose:
        """Another transform, with this pose's ICP state."""
        row = self.row.copy()
        row[: layout.WIDTH] = of([transform])[0, : layout.WIDTH]
        return Pose(row)


def stack(poses: Iterable[Pose]) -> Array:
    return np.array([pose.row for pose in poses]).reshape(-1, layout.POSE)


def unstack(poses: Array) -> list[Pose]:
    return [Pose(row) for row in poses]


def restarted(poses: Array, loss_width: float) -> Array:
    """A copy from which ICP can run again."""
    fresh = poses.copy()
    fresh[..., layout.WIDTH :] = loss_width, 0, layout.RUNNING
    return fresh


def any_running(poses: Array) -> bool:
    return layout.RUNNING in poses[:, layout.POSE_STATUS].tolist()


def unpack(poses: Array) -> tuple[Array, Array, Array]:
    """Scales, rotations and shifts."""
    scale = poses[:, layout.POSE_SCALE]
    rotation = (poses[:, : layout.SHIFT] / scale[:, None]).reshape(-1, 3, 3)
    return scale, rotation, poses[:, layout.SHIFT : layout.POSE_SCALE]


def of(transforms: Iterable[Sim3]) -> Array:
    rows = [
        [*t.linear.ravel().tolist(), *t.translation.tolist(), t.scale, 0, 0, 0] for t in transforms
    ]
    return np.array(rows, float).reshape(-1, layout.POSE)


def sim3(pose: Array) -> Sim3:
    scale = float(pose[layout.POSE_SCALE])
    rotation = pose[: layout.SHIFT].reshape(3, 3) / scale
    return Sim3(scale, rotation, pose[layout.SHIFT : layout.POSE_SCALE].copy())


def inverse(poses: Array) -> Array:
    columns = poses.T
    out = np.zeros((layout.POSE, len(poses)))
    per_scale = out[layout.POSE_SCALE] = 1 / columns[layout.POSE_SCALE]
    linear = out[: layout.SHIFT] = columns[_TRANSPOSED] * (per_scale * per_scale)
    terms = linear.reshape(3, 3, -1) * columns[layout.SHIFT : layout.POSE_SCALE]
    out[layout.SHIFT : layout.POSE_SCALE] -= terms.sum(axis=1)
    return out.T.copy()


def times(poses: Array, columns: Array) -> Array:
    """Each 3x4 transform times a 4x4 matrix whose last row is (0, 0, 0, 1), as 12 numbers."""
    product = poses[:, : layout.SHIFT].reshape(-1, 3) @ columns[:3]
    product[:, 3] += poses[:, layout.SHIFT : layout.POSE_SCALE].ravel()
    return product.reshape(len(poses), 12)


def free_unknowns(model: Model) -> Array:
    """Which of ICP's `layout.UNKNOWNS` a model may change."""
    turns = [model.up in (None, axis) for axis in range(3)]
    shifts = [not (model.planar and axis == model.up) for axis in range(3)]
    return np.array([*turns, *shifts, not model.holds_scale])


@functools.lru_cache(16)
def free_bits(model: Model) -> int:
    """The same, with a bit for each."""
    return int(free_unknowns(model) @ (1 << np.arange(layout.UNKNOWNS)))


def in_plane(poses: Array, model: Model) -> Array:
    """Without the shift that a planar model forbids."""
    if not model.planar or model.up is None:
        return poses
    level = poses.copy()
    level[..., layout.SHIFT + model.up] = 0
    return level


def normal_equations(sums: Array) -> Array:
    """The symmetric (..., 8, 8) matrices in rows of `layout.ICP_SUMS`."""
    return sums[..., _SYMMETRIC_INDEX]


def total_weight(sums: Array) -> float:
    """Of the correspondences in one row of `layout.ICP_SUMS`."""
    return float(sums[layout.ICP_WEIGHT])


def _symmetric_index() -> Array:
    index = np.zeros((8, 8), np.intp)
    index[np.triu_indices(8)] = np.arange(layout.ICP_WEIGHT)
    return np.maximum(index, index.T)


_SYMMETRIC_INDEX = _symmetric_index()
