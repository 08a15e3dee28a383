"""Finding one wrong point among so few that a robust fit absorbs it.

Each pair is left out in turn, and an F test asks whether that lowers the sum of squares by more
than noise would.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array, lengths
from regcli.core.procrustes import Model

_PAIRS = range(4, 31)  # three check nothing, and among more the robust fit sets a wrong one aside
_FALSE_ALARMS = 0.005  # per table, if the noise is Gaussian and equal on the axes
_ROUNDING = 1e-12  # of the largest coordinate
_PLANE_PARAMETERS = 3  # that a fit does not use in a plane: two tilts and the height


class Suspect(NamedTuple):
    row: int
    miss: float  # its residual under the fit of the others
    others: float  # their largest residual under that fit


def suspects(source: Array, target: Array, weights: Array, model: Model) -> list[Suspect]:
    """The likeliest first. There are several where the geometry cannot tell which is wrong."""
    count = len(source)
    if count not in _PAIRS:
        return []
    from scipy.special import fdtrc

    rounding = _ROUNDING * np.abs(target).max()
    source, target = source - source.mean(axis=0), target - target.mean(axis=0)
    # Row i of these leaves pair i out, and the last row none.
    used = weights / weights.mean() * (1 - np.eye(count + 1, count))
    fits = procrustes.fit(source, target, used, model)
    offsets = np.stack([fits.sim3(row).apply(source) - target for row in range(count + 1)])
    distances = lengths(offsets)
    sums = (used * distances**2).sum(axis=1) + rounding**2

    axes, parameters = 3, model.parameters
    if (np.abs(offsets[-1]).max(axis=0) <= rounding).any():  # a 2D survey
        axes, parameters = 2, parameters - (_PLANE_PARAMETERS if model.up is None else 1)
    freedom = axes * (count - 1) - parameters
    ratios = np.maximum(sums[-1] / sums[:-1] - 1, 0) * freedom / axes
    chances = count * fdtrc(axes, freedom, ratios)
    return [
        Suspect(int(row), float(distances[row, row]), float(np.delete(distances[row], row).max()))
        for row in np.argsort(chances)
        if chances[row] < _FALSE_ALARMS and fits.determined[row] and distances[row, row] > rounding
    ]
