"""Batches of transforms as the kernels hold them: rows of `layout.POSE`."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from regcli.core.arrays import Array
from regcli.core.procrustes import Fits, Model
from regcli.core.sim3 import Sim3
from regcli_kernels import layout


def pack(scale: Array, rotation: Array, shift: Array) -> Array:
    poses = np.zeros((len(scale), layout.POSE))
    poses[:, : layout.SHIFT] = scale[:, None] * rotation.reshape(-1, 9)
    poses[:, layout.SHIFT : layout.POSE_SCALE], poses[:, layout.POSE_SCALE] = shift, scale
    return poses


def unpack(poses: Array) -> tuple[Array, Array, Array]:
    """Scales, rotations and shifts."""
    scale = poses[:, layout.POSE_SCALE]
    return (
        scale,
        (poses[:, :9] / scale[:, None]).reshape(-1, 3, 3),
        poses[:, layout.SHIFT : layout.POSE_SCALE],
    )


def of(transforms: Iterable[Sim3]) -> Array:
    rows = [[*t.linear.flat, *t.translation, t.scale, 0, 0, 0] for t in transforms]
    return np.array(rows, float).reshape(-1, layout.POSE)


def of_fits(fits: Fits) -> Array:
    """An undetermined fit becomes NaN."""
    shift = fits.target_centre - fits.scale[:, None] * np.einsum(
        "hij,hj->hi", fits.rotation, fits.source_centre
    )
    return np.where(fits.determined[:, None], pack(fits.scale, fits.rotation, shift), np.nan)


def sim3(pose: Array) -> Sim3:
    scale, rotation, shift = unpack(pose[None])
    return Sim3(float(scale[0]), rotation[0], shift[0].copy())


def inverse(poses: Array) -> Array:
    scale, rotation, shift = unpack(poses)
    return pack(
        1 / scale,
        rotation.swapaxes(1, 2),
        -np.einsum("hji,hj->hi", rotation, shift) / scale[:, None],
    )


def free_unknowns(model: Model) -> Array:
    """Which of ICP's `layout.UNKNOWNS` a model may change."""
    return np.array(
        [*(model.up in (None, axis) for axis in range(3)), True, True, True, not model.holds_scale]
    )


def normal_equations(sums: Array) -> Array:
    """The symmetric (..., 8, 8) matrices in rows of `layout.ICP_SUMS`."""
    return sums[..., _SQUARE]


def _square() -> Array:
    index = np.zeros((8, 8), np.intp)
    index[np.triu_indices(8)] = np.arange(layout.ICP_WEIGHT)
    return np.maximum(index, index.T)


_SQUARE = _square()
