"""Choosing the scale and offset with which LAS stores coordinates as 32-bit integers."""

from __future__ import annotations

import math

import numpy as np

from regcli.core.arrays import Array

_MOST_STEPS = 2**31 - 2


def fresh_scales(low: Array, high: Array) -> Array:
    """A power of ten: at most a ten-millionth of the longest side, and at most 0.0001."""
    side = max(float((high - low).max()), 1e-20) if (high > low).any() else 1.0
    return np.full(3, 10.0 ** min(math.floor(math.log10(side)) - 7, -4))


def moved_scales(scales: Array, before: Array, after: Array) -> Array:
    """The file's own scales, unless the move would cost detail that they held."""
    stride = max(len(before) // 10_000, 1)
    kept = (np.abs(after[::stride]) < 1e30).all(axis=1)
    before, after = before[::stride][kept], after[::stride][kept]
    if len(before) == 0:
        return scales
    before, after = before - before[0], after - after[0]
    if (np.abs(after - before) <= np.abs(scales) / 2).all() or not (before.any() and after.any()):
        return scales
    # Axes that turn into each other need the finer of their steps.
    turned = 2 if (np.abs(after[:, 2] - before[:, 2]) <= abs(scales[2]) / 2).all() else 3
    finest = np.abs(scales)
    finest[:turned] = finest[:turned].min()
    shrink = np.linalg.norm(after) / np.linalg.norm(before)
    return (
        finest * 10.0 ** math.floor(math.log10(shrink) + 1e-3) if 1e-30 < shrink < 0.5 else finest
    )


def fitted(scales: Array, offsets: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """These scales and offsets where the box fits; else a round offset near its centre, then a coarser scale."""
    scales, offsets = scales.copy(), offsets.copy()
    for axis in range(3):
        ends = np.array([low[axis], high[axis]])
        while np.abs(ends - offsets[axis]).max() > _MOST_STEPS * abs(scales[axis]):
            unit = abs(scales[axis]) * 1e6
            offsets[axis] = float(f"{round(ends.mean() / unit) * unit:.15g}")
            if np.abs(ends - offsets[axis]).max() > _MOST_STEPS * abs(scales[axis]):
                scales[axis] = float(f"{scales[axis] * 10:.15g}")
    return scales, offsets
