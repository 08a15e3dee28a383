"""Recognising a cloud that is a curve in one plane, such as a 2D laser's scan."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.registration.paired.sample import middle

_FEWEST_POINTS = 30
# How far a point may lie off the plane, as a share of the cloud's spread: in any cloud, and in one
# whose spacing is too wide to resolve that much.
_FLAT, _NEARLY_FLAT = 1e-3, 0.02
_UNRESOLVED_SPACINGS = 3
_QUERIES = 128
_NEIGHBOURS = 6, 24  # the fewest and the most
_NEIGHBOUR_SHARE = 1 / 40
_THIN = 0.15  # a neighbourhood's variance across, over that along; a filled patch has 0.3 to 0.7
_TILT = 1.5, 1e-6  # a plane this much thicker along an axis is tilted: a factor, and a share on top


class Outline(NamedTuple):
    normal: Array
    axis: int | None  # the coordinate axis that the normal lies along, if any


def find_outline(sample: Array, total: float) -> Outline | None:
    """From usable rows that were drawn from all over a cloud of `total`."""
    if len(sample) < _FEWEST_POINTS:
        return None
    if _plainly_solid(sample[:: len(sample) // _FEWEST_POINTS]):
        return None
    points = sample - sample.mean(axis=0)
    normal = np.linalg.eigh(points.T @ points)[1][:, 0]
    heights = points @ normal
    highest = np.abs(heights).max()
    _, spread = middle(points)
    if highest >= _NEARLY_FLAT * spread:
        return None

    count = int(np.clip(_NEIGHBOUR_SHARE * len(points), *_NEIGHBOURS))
    distances = lengths(points[:: len(points) // _QUERIES + 1, None] - points)
    nearest = np.argsort(distances, axis=1)[:, :count]
    reach = np.median(np.take_along_axis(distances, nearest[:, -1:], axis=1))
    spacing = 2 * reach / count * len(points) / total  # along a curve
    if highest > max(_FLAT * spread, _UNRESOLVED_SPACINGS * spacing):
        return None
    near = points[nearest] - points[nearest].mean(axis=1, keepdims=True)
    _, across, along = np.linalg.eigvalsh(near.swapaxes(1, 2) @ near).T
    if np.mean(across < _THIN * along) < 0.5:
        return None

    axis = int(points.std(axis=0).argmin())
    factor, share = _TILT
    if points[:, axis].std() > factor * heights.std() + share * spread:
        return Outline(normal, None)
    return Outline(np.eye(3)[axis], axis)


def _plainly_solid(points: Array) -> bool:
    """Whether these few are further from any plane than an outline of their size could be."""
    offsets = points - points.sum(axis=0) / len(points)
    variances = np.linalg.eigvalsh(offsets.T @ offsets)
    return bool(variances[0] > (3 * _NEARLY_FLAT) ** 2 * variances.sum())
