"""Which way is up, and the frame in which a picture is drawn."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3
from regcli.report import content
from regcli.report.views.surfels import Surfels

_Z = np.array([0.0, 0.0, 1.0])
_SLOPES = (0.15, 2.0)  # of a depth camera's outermost rays, against its axis
_LEVELLING_DEGREES = (40, 30, 20, 12, 8, 8)  # cones that close in on the horizontal surfaces
_LEAST_LEVEL_SHARE = 0.04  # of the surface, for it to correct a guess
_SAME_AXIS_DEGREES = 3.0
_FLAT = 0.2  # a map's height over its width, outdoors
_LEAST_TURN = 0.03  # one less the length of a turning direction's mean; about 14 degrees RMS


class Frame(NamedTuple):
    """The picture's axes: to the right, away and up."""

    from_world: Sim3
    labels: list[str]  # such as `x - 512345`
    up_name: str

    @classmethod
    def of(cls, up: Array, points: Array) -> Frame:
        """The world's own axes where `up` is near one, so that coordinates can be read off."""
        axis = int(np.abs(up).argmax())
        low, high = content.robust_bounds(points)
        origin = content.nearby_origin(low, high)
        right = np.eye(3)[1 if axis == 0 else 0]
        if abs(up[axis]) < math.cos(math.radians(_SAME_AXIS_DEGREES)):
            right = _unit(right - up * (up @ right))
            rotation = np.array([right, np.cross(up, right), up])
            labels = ["across", "along", "height"]
            up_name = "({:.2f}, {:.2f}, {:.2f})".format(*up.round(2) + 0.0)
        else:
            up = np.sign(up[axis]) * np.eye(3)[axis]
            rotation = np.array([right, np.cross(up, right), up])
            labels = []
            for row in rotation:
                name = "-" * bool(row.sum() < 0) + "xyz"[np.abs(row).argmax()]
                labels.append(content.axis_label(name, float(row @ origin)))
            up_name = labels[2].split()[0]
        return cls(Sim3(1.0, rotation, -rotation @ origin), labels, up_name)


def guess(points: Array) -> Array:
    """z, unless the points fill the view of a camera at the origin that looks along z.

    Up is then -y where it looks along +z, as in OpenCV, and +y along -z, as in OpenGL.
    """
    side = np.sign(np.median(points[:, 2])) if len(points) else 0
    depths = side * points[:, 2]
    ahead = depths > np.abs(points[:, :2]).max(axis=1) / _SLOPES[1]
    if not side or ahead.mean() < 0.98:
        return _Z
    low, high = np.quantile(points[ahead, :2] / depths[ahead, None], [0.02, 0.98], axis=0)
    if (high - low).min() < 2 * _SLOPES[0]:
        return _Z
    return np.array([0.0, -side, 0.0])


def of_cloud(surfels: Surfels) -> Array:
    """z, or the floor's normal if the cloud is in a camera's frame."""
    up = guess(surfels.points)
    return up if up is _Z else levelled(up, surfels.normals)


def of_map(surfels: Surfels, poses: Sequence[Sim3], scan_ups: Array, has_sensors: bool) -> Array:
    """Up in a map, from each scan's pose and the `guess` in its own frame.

    The evidence is, in this order: a map that is far wider than high; an axis about which all the
    scans turn; guesses that agree; and the map's thinnest direction.
    """
    rotations = np.array([pose.rotation for pose in poses])
    guessed = np.einsum("nij,nj->i", rotations, scan_ups) / len(poses)
    kept_directions, kept, _ = np.linalg.svd(rotations.mean(axis=0))
    near = surfels.points[content.bulk(surfels.points)]
    variances, directions = np.linalg.eigh(np.cov(near.T, ddof=0))

    origins = np.array([pose.translation for pose in poses])
    # A facade is flat too, but is scanned from well in front of it.
    heights = (origins - np.median(near, axis=0)) @ directions[:, 0]
    is_flat = variances[0] < _FLAT**2 * variances[1] and np.median(heights) ** 2 < variances[1] / 4
    if has_sensors and is_flat:
        up = directions[:, 0]
    elif 1 - kept[1] > max(_LEAST_TURN, 4 * (1 - kept[0])):
        up = kept_directions[:, 0]
    elif lengths(guessed) > 0.7:
        up = _unit(guessed)
    else:
        up = directions[:, 0]
    up = levelled(up, surfels.normals)

    # The ground lies below the sensors, and below what stands on it. A ceiling does not, so it
    # takes nearly all of the horizontal surfaces to overrule the guesses.
    standing = surfels.points[np.abs(surfels.normals @ up) < 0.5][:5000]
    below = _share_below(surfels, up, origins if has_sensors else standing)
    agreement = up @ guessed if abs(up @ guessed) > 0.3 else up[np.abs(up).argmax()] / 10
    return up if below - 0.5 + 0.4 * agreement >= 0 else -up


def levelled(up: Array, normals: Array) -> Array:
    """The normal of the horizontal surfaces near the guess `up`, or the guess if there are few."""
    found = up
    for degrees in _LEVELLING_DEGREES:
        cosines = normals @ found
        level = np.abs(cosines) > math.cos(math.radians(degrees))
        if np.count_nonzero(level) <= _LEAST_LEVEL_SHARE * len(normals):
            return up
        found = _unit(np.sign(cosines[level]) @ normals[level])
    return found


def _share_below(surfels: Surfels, up: Array, marks: Array) -> float:
    """The share of the horizontal surfaces that lie lower than the mark that is nearest in plan."""
    from scipy.spatial import KDTree

    level = surfels.points[np.abs(surfels.normals @ up) > 0.95]
    if len(level) <= _LEAST_LEVEL_SHARE * len(surfels) or len(marks) == 0:
        return 0.5
    level = level[:5000]
    to_plan = np.eye(3) - np.outer(up, up)
    distances, nearest = KDTree(marks @ to_plan).query(level @ to_plan)
    near = distances <= np.median(distances)  # further off, the ground may rise above a mark
    return float(np.mean((marks[nearest] - level)[near] @ up > 0))


def _unit(vector: Array) -> Array:
    return vector / lengths(vector)
