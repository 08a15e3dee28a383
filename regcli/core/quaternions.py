"""Rotations as quaternions in the order x, y, z, w, many at a time."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array


@np.errstate(all="ignore")
def rotations_of(xyzw: Array) -> Array:
    unit = xyzw / np.linalg.norm(xyzw, axis=1, keepdims=True)
    k = np.cross(np.eye(3), unit[:, None, :3])
    return np.eye(3) + 2 * unit[:, 3, None, None] * k + 2 * k @ k


def quaternions_of(rotations: Array) -> Array:
    """With w >= 0. Read from the largest row of 4 q q^T, which is stable at every angle."""
    r, trace, each = rotations, np.trace(rotations, axis1=1, axis2=2), np.arange(len(rotations))
    outer = np.empty((len(r), 4, 4))
    outer[:, :3, :3] = r + r.swapaxes(1, 2) + (1 - trace)[:, None, None] * np.eye(3)
    outer[:, 3, :3] = outer[:, :3, 3] = (r - r.swapaxes(1, 2))[:, [2, 0, 1], [1, 2, 0]]
    outer[:, 3, 3] = 1 + trace
    q = outer[each, outer.diagonal(axis1=1, axis2=2).argmax(axis=1)]
    return q / np.linalg.norm(q, axis=1, keepdims=True) * np.where(q[:, 3:] < 0, -1, 1)


def degrees_of(rotations: Array) -> Array:
    q = quaternions_of(rotations)
    return np.degrees(2 * np.arctan2(np.linalg.norm(q[:, :3], axis=1), q[:, 3]))
