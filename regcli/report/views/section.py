"""A thin vertical slice across the walls that two clouds share. A doubled wall shows in it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3, rotation_about
from regcli.report.content import bulk, robust_bounds
from regcli.report.views.surfels import Surfels

_MAX_POINTS = 6000  # drawn of each cloud
_NEAR = 0.02  # of the clouds' size: surfaces this close count as shared, even if they are doubled
_LENGTH = 3.0  # of the slice, over the shared surfaces' height
_THICKNESS = 3.0  # in surfel radii
_BINS = 96


class Section(NamedTuple):
    to_slice: Sim3  # into x along the slice from its start, y across it, and z as it was
    length: float
    thickness: float

    @classmethod
    def through(cls, one: Surfels, other: Surfels) -> Section | None:
        """With z up. None if the clouds have no height."""
        shared = Surfels.joined([_shared(one, other), _shared(other, one)])
        low, high = robust_bounds(shared.points)
        shared = shared[bulk(shared.points)]
        if len(shared) == 0 or np.ptp(shared.points[:, 2]) <= 1e-3 * (high - low).max():
            return None
        bottom, top = np.quantile(shared.points[:, 2], [0.05, 0.95])
        length = max(_LENGTH * (top - bottom), 0.1 * (high - low).max())
        thickness = _THICKNESS * float(np.median(shared.radii))
        angles = shared.wall_angle() + np.array([0, math.pi / 2])
        slices = [_best_slice(shared, angle, length, thickness) for angle in angles]
        _, about_middle = max(slices, key=lambda scored: scored[0])

        # It goes on past the shared surfaces, since a wrong fit shows in what lies beside them.
        along, across, _ = about_middle.apply(np.vstack([one.points, other.points])).T
        along = along[(np.abs(across) <= thickness) & (np.abs(along) <= 0.6 * length)]
        start, end = along.min(initial=0) - 2 * thickness, along.max(initial=0) + 2 * thickness
        shift = Sim3(translation=np.array([-start, 0, 0]))
        return cls(shift @ about_middle, float(end - start), thickness)

    def cut(self, points: Array) -> Array:
        """The distance along the slice and the height, of the shuffled points that lie in it."""
        along, across, height = self.to_slice.apply(points).T
        inside = (np.abs(across) <= self.thickness / 2) & (along >= 0) & (along <= self.length)
        return np.column_stack([along[inside], height[inside]])[:_MAX_POINTS]

    @property
    def ends(self) -> Array:
        """x and y of its start and its end."""
        return self.to_slice.inverse().apply(np.outer([0, self.length], [1, 0, 0]))[:, :2]


def _shared(one: Surfels, other: Surfels) -> Surfels:
    """The surfels of `one` that are near `other`, or all of them if hardly any is."""
    from scipy.spatial import KDTree

    if len(one) == 0 or len(other) == 0:
        return one
    one = one[:20_000]
    low, high = robust_bounds(one.points)
    reach = _NEAR * float(lengths(high - low))
    distances, _ = KDTree(other.points[:20_000]).query(one.points, distance_upper_bound=reach)
    near = np.isfinite(distances)
    return one[near] if near.mean() > 0.02 else one


def _best_slice(
    surfels: Surfels, angle: float, length: float, thickness: float
) -> tuple[float, Sim3]:
    """The score of the best slice that runs at `angle` from x, and a frame at its middle."""
    turn = Sim3(rotation=rotation_about([0, 0, -angle]))
    turned = surfels.moved(turn)
    along, across, _ = turned.points.T
    low, high = turned.points.min(axis=0) - thickness, turned.points.max(axis=0) + thickness
    starts = np.linspace(low[0], high[0], _BINS + 1)
    sides = np.linspace(low[1], high[1], int(min((high[1] - low[1]) / thickness, 4 * _BINS)) + 2)
    walls, parallel, floors = (
        np.histogram2d(along, across, [starts, sides], weights=normal**2)[0]
        for normal in turned.normals.T
    )
    # A surface that the slice crosses gives a line, and one that it runs in or beside a smear.
    beside = np.pad(parallel, ((0, 0), (1, 1)))
    scores = walls + 0.3 * floors - 2 * parallel - 0.5 * (beside[:, 2:] + beside[:, :-2])
    span = int(np.clip(round(length / (starts[1] - starts[0])), 1, _BINS))
    sums = np.pad(scores.cumsum(axis=0), ((1, 0), (0, 0)))
    windows = sums[span:] - sums[:-span]
    first, side = np.unravel_index(windows.argmax(), windows.shape)

    inside = (across >= sides[side]) & (across <= sides[side + 1])
    inside &= (along >= starts[first]) & (along <= starts[first + span])
    ends = along[inside] if inside.any() else starts
    middle = np.array([ends.min() + ends.max(), sides[side] + sides[side + 1], 0]) / 2
    return float(windows.max()), Sim3(translation=-middle) @ turn
