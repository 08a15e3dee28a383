"""Voxel downsampling of a stream of points."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array

_MIXERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)  # SplitMix64's


class VoxelFilter:
    """Lets the first point of each voxel pass.

    The grid has a corner at `origin`, or else at the first point of all.

    It holds a 64-bit hash of each voxel, in sorted runs that at least halve in length.
    """

    def __init__(self, voxel: float, origin: Array | None = None) -> None:
        self._voxel = voxel
        self._origin = origin
        self._runs: list[Array] = []

    def passing(self, points: Array) -> Array:
        """The rows, ascending, of the points that are the first in their voxels."""
        if len(points) == 0:
            return np.zeros(0, np.intp)
        if self._origin is None:
            self._origin = points[0].astype(np.float64)
        cells = np.floor((points - self._origin) / self._voxel) + 0.0  # turns -0.0 into 0.0
        keys, rows = np.unique(_hashes(cells), return_index=True)
        for run in self._runs:
            new = run[np.searchsorted(run, keys).clip(max=len(run) - 1)] != keys
            keys, rows = keys[new], rows[new]
        if len(keys):
            while self._runs and len(self._runs[-1]) < 2 * len(keys):
                keys = np.concatenate([self._runs.pop(), keys])
                keys.sort(kind="stable")  # merges the two runs
            self._runs.append(keys)
        return np.sort(rows)


def _hashes(cells: Array) -> Array:
    hashes = np.zeros(len(cells), np.uint64)
    for column in np.ascontiguousarray(cells.T).view(np.uint64):
        hashes ^= column
        for mixer in _MIXERS:
            hashes ^= hashes >> np.uint64(32)
            hashes *= mixer
        hashes ^= hashes >> np.uint64(32)
    return hashes
