"""Whether rows of numbers are poses, and the poses that they are."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array
from regcli.core.quaternions import rotations_of

_ROUNDING = 0.02  # how far from a rotation two decimals can leave one
MIN_VALID_FRACTION = 0.8  # of the rows: a tracker that is lost writes zeros or NaN


@np.errstate(all="ignore")
def is_similarity(rows: Array) -> Array:
    """Which rows of 12 or 16 numbers are a rotation, perhaps scaled, and a translation."""
    linear = rows[:, :12].reshape(-1, 3, 4)[:, :, :3]
    gram = linear @ linear.swapaxes(1, 2)
    gram = 3 * gram / np.trace(gram, axis1=1, axis2=2)[:, None, None]
    valid = np.abs(gram - np.eye(3)).max(axis=(1, 2)) < 2 * _ROUNDING
    valid &= np.linalg.det(linear) > 0
    if rows.shape[1] == 16:
        valid &= np.abs(rows[:, 12:] - (0, 0, 0, 1)).max(axis=1) < 1e-6
    return valid


@np.errstate(all="ignore")
def is_unit(vectors: Array, tolerance: float = _ROUNDING) -> Array:
    return np.abs(np.linalg.norm(vectors, axis=1) - 1) < tolerance


def mostly_valid(valid: Array, values: Array) -> bool:
    """Rows that are all zero or hold NaN do not count."""
    filled = np.isfinite(values).all(axis=1) & values.any(axis=1)
    return bool(valid.any() and valid.sum() >= MIN_VALID_FRACTION * filled.sum())


def poses_of(values: Array) -> tuple[Array, Array]:
    """Positions and rotations from rows of 7, 12 or 16 numbers. An invalid rotation is NaN."""
    if values.shape[1] == 7:
        quaternions = values[:, 3:]
        quaternions = np.where(is_unit(quaternions)[:, None], quaternions, np.nan)
        return values[:, :3], rotations_of(quaternions)
    matrices = values[:, :12].reshape(-1, 3, 4)
    valid = is_similarity(values)
    u, _, vt = np.linalg.svd(matrices[valid, :, :3])
    rotations = np.full((len(values), 3, 3), np.nan)
    rotations[valid] = u @ vt
    return matrices[:, :, 3], rotations
