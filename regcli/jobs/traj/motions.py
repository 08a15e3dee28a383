"""Relative motions between poses. They depend on no world frame, and drift hardly affects them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array, lengths
from regcli.core.trajectory import Trajectory

_MAX_SAMPLED = 600
_MOVING = 0.2  # a motion under this share of the large ones is a standstill


class Motions(NamedTuple):
    """In the sensor's frame, or without rotations in the world's."""

    translations: Array
    rotations: Array | None

    @classmethod
    def between(cls, points: Array, rotations: Array | None) -> Motions:
        """From the first to the second of (..., 2, n) poses."""
        translations = points[..., 1, :, :] - points[..., 0, :, :]
        if rotations is None:
            return cls(translations, None)
        to_sensor = rotations[..., 0, :, :, :].swapaxes(-1, -2)
        in_sensor_frame = (to_sensor @ translations[..., None])[..., 0]
        return cls(in_sensor_frame, to_sensor @ rotations[..., 1, :, :, :])


def axes(rotations: Array) -> Array:
    """Each rotation's axis, times twice the sine of its angle."""
    return rotations[..., [2, 0, 1], [1, 2, 0]] - rotations[..., [1, 2, 0], [2, 0, 1]]


def sample(estimate: Trajectory, reference: Trajectory, stride: int) -> Array:
    """The (2, n) first and last rows of motions over `stride` paired poses, without standstills."""
    first = np.arange(0, len(estimate) - stride, len(estimate) // _MAX_SAMPLED + 1)
    ends = np.array([first, first + stride])
    sizes = []
    for points in (estimate.positions, reference.positions):
        radius = np.median(lengths(points - np.median(points, axis=0)))
        sizes.append(lengths(points[ends[1]] - points[ends[0]]) / (radius or 1.0))
    # The smaller of the two, so that a jump in one file does not count as a large motion.
    return ends[:, large(np.minimum(*sizes))]


def large(sizes: Array) -> Array:
    """A mask of the sizes that stand clear of a standstill's noise."""
    return sizes > _MOVING * np.quantile(sizes, 0.98) if len(sizes) else sizes > 0


def directions(vectors: Array) -> Array:
    return vectors / np.maximum(lengths(vectors), 1e-300)[:, None]


def rotation_onto(source: Array, target: Array) -> Array:
    """The rotation that turns (n, 3) unit vectors onto others, by least absolute errors."""
    # Adding the mirrored vectors makes both means zero, so the fit has no translation.
    source, target = np.vstack([source, -source]), np.vstack([target, -target])
    weights = np.ones(len(source))
    for _ in range(5):
        rotation = procrustes.fit(source, target, weights, procrustes.RIGID).rotation
        weights = 1 / np.maximum(lengths(source @ rotation.T - target), 1e-3)
    return rotation
