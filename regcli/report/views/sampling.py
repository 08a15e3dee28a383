"""Which points of a cloud are drawn."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array
from regcli.report.content import drawable, robust_bounds

_VOXEL_TRIES = 6
_CELLS = 1 << 20  # along each axis of the voxel grid, so that a voxel's key fits 64 bits


def random_rows(points: Array, most: int) -> Array:
    """At most `most` drawable rows, in random order.

    A fixed stride would alias with a LiDAR's rings or an image's columns.
    """
    rng = np.random.default_rng(0)
    count = most
    while True:
        rows = np.sort(rng.choice(len(points), min(count, len(points)), replace=False))
        rows = rows[drawable(points[rows])]
        if 2 * len(rows) >= most or count >= len(points):
            return rng.permutation(rows)[:most]
        count *= 4


def even_rows(points: Array, most: int) -> Array:
    """At most `most` rows of shuffled, finite points: the first of each voxel.

    A random sample would spend most of its points beside the sensor.
    """
    if len(points) <= most:
        return np.arange(len(points))
    low, high = robust_bounds(points[:1000])
    voxel = float((high - low).max()) / most**0.5 or 1.0
    for _ in range(_VOXEL_TRIES):
        cells = np.clip((points - low) / voxel + _CELLS // 2, 0, _CELLS - 1).astype(np.int64)
        rows = np.unique(cells @ [_CELLS**2, _CELLS, 1], return_index=True)[1]
        if 0.75 * most <= len(rows) <= 1.2 * most:
            break
        voxel *= (len(rows) / most) ** 0.65
    return np.sort(rows)[:most]
