"""Rotations as quaternions in the order x, y, z, w, many at a time."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array


@np.errstate(all="ignore")
def rotations_of(xyzw: Array) -> Array:
    """(N, 3, 3) matrices from (N, 4) quaternions of any length. A zero quaternion gives NaN."""
    unit = xyzw / np.linalg.norm(xyzw, axis=1, keepdims=True)
    skew = np.cross(np.eye(3), unit[:, None, :3])
    return np.eye(3) + 2 * unit[:, 3, None, None] * skew + 2 * skew @ skew


def quaternions_of(rotations: Array) -> Array:
    """(N, 4) unit quaternions with w >= 0, from (N, 3, 3) matrices."""
    transposed = rotations.swapaxes(1, 2)
    trace = np.trace(rotations, axis1=1, axis2=2)

    # Each row of 4 q q^T is a multiple of q. The largest row is accurate at every angle.
    outer = np.empty((len(rotations), 4, 4))
    outer[:, :3, :3] = rotations + transposed + (1 - trace)[:, None, None] * np.eye(3)
    outer[:, 3, :3] = outer[:, :3, 3] = (rotations - transposed)[:, [2, 0, 1], [1, 2, 0]]
    outer[:, 3, 3] = 1 + trace
    largest = outer.diagonal(axis1=1, axis2=2).argmax(axis=1)
    rows = outer[np.arange(len(rotations)), largest]

    signs = np.where(rows[:, 3:] < 0, -1, 1)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True) * signs


def degrees_of(rotations: Array) -> Array:
    """The angle of each of (N, 3, 3) rotations."""
    xyzw = quaternions_of(rotations)
    return np.degrees(2 * np.arctan2(np.linalg.norm(xyzw[:, :3], axis=1), xyzw[:, 3]))


def slerp(first: Array, second: Array, shares: Array) -> Array:
    """Unit quaternions `shares` of the short way from `first` to `second`, at a constant rate."""
    cosines = (first * second).sum(axis=-1, keepdims=True)
    second = np.where(cosines < 0, -second, second)
    half_turns = np.arccos(np.minimum(np.abs(cosines), 1)) / np.pi

    def weight(share: Array) -> Array:
        """sin(share x) / sin(x), which sinc keeps exact at x = 0."""
        return share * np.sinc(share * half_turns) / np.sinc(half_turns)

    return weight(1 - shares[..., None]) * first + weight(shares[..., None]) * second
