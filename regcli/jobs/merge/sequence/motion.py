"""Rigid motion at a constant velocity, and the de-skewing of a sweep.

A twist is a rotation vector and a translation's tangent, in the moving frame: SE(3)'s logarithm.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3, rotation_about, skew

_SLICES = 1024  # of a sweep; the points of one slice share a pose
_IDENTITY = np.eye(3)

# From times to the sensor's rotations (N, 3, 3) and positions (N, 3) at them.
Path = Callable[[Array], tuple[Array, Array]]


def twist_of(motion: Sim3) -> Array:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = motion.rotation.tolist()
    # A quaternion's two parts, times any one factor. This form fails at half a turn.
    axis, cosine = np.array([zy - yz, xz - zx, yx - xy]), xx + yy + zz + 1
    if cosine < 1:
        axis, cosine = np.split(motion.quaternion_xyzw, [3])
    sine = np.sqrt(axis.dot(axis)) or 1e-20
    turn = axis * (2 * np.arctan2(sine, cosine) / sine)
    return np.concatenate([turn, np.linalg.solve(_left_jacobian(turn), motion.translation)])


def motion_of(twist: Array) -> Sim3:
    return Sim3(1.0, rotation_about(twist[:3]), _left_jacobian(twist[:3]) @ twist[3:])


def _left_jacobian(turn: Array) -> Array:
    cross = skew(turn)
    _, second, third = _coefficients(np.sqrt(turn.dot(turn)))
    return _IDENTITY + second * cross + third * cross.dot(cross)


def _coefficients(angle: Array | np.floating) -> tuple[Array, Array, Array]:
    """sin(a) / a, (1 - cos(a)) / a^2 and (a - sin(a)) / a^3."""
    a = np.maximum(angle, 1e-5)
    first = np.sin(a) / a
    return first, 2 * (np.sin(a / 2) / a) ** 2, (1 - first) / a**2


def through(before: Array, after: Array) -> Path:
    """The path through the identity at time 0, with these mean velocities over the ticks
    before and after it, and a constant acceleration."""

    def path(times: Array) -> tuple[Array, Array]:
        twists = np.outer(times, before + after) / 2 + np.outer(times**2, after - before) / 2
        cross = np.cross(np.eye(3), twists[:, None, :3])
        square = cross @ cross
        first, second, third = _coefficients(lengths(twists[:, :3])[:, None, None])
        jacobians = np.eye(3) + second * cross + third * square
        return np.eye(3) + first * cross + second * square, (jacobians @ twists[:, 3:, None])[
            ..., 0
        ]

    return path


def deskew(points: Array, times: Array, path: Path) -> Array:
    """Each point moved by the sensor's pose at its own time."""
    first, last = times.min(), times.max()
    rotations, positions = path(np.linspace(first, last, _SLICES))
    slices = np.rint((times - first) * ((_SLICES - 1) / (last - first or 1))).astype(np.intp)
    turned = np.einsum("nij,nj->ni", rotations.take(slices, axis=0), points.astype(np.float64))
    return turned + positions.take(slices, axis=0)


def rms_shift(motion: Sim3, points: Array) -> float:
    """How far `motion` moves the points."""
    shifts = (motion.linear - _IDENTITY).dot(points.T) + motion.translation[:, None]
    return float(np.sqrt(np.vdot(shifts, shifts) / len(points)))
