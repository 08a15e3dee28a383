"""Weights from two confidence maps, by Depth-Anything-3's rule."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array, blocks

_KEPT_ABOVE = 0.1  # of the smaller median


def combine(source: Array, target: Array) -> Array:
    """The geometric mean where both confidences pass the bar, else zero."""
    bar = max(_KEPT_ABOVE * min(_median(source), _median(target)), 0.0)
    weights = np.zeros(len(source), np.result_type(source, target, np.float32))
    for rows in blocks(len(weights)):
        a, b = source[rows].astype(weights.dtype), target[rows].astype(weights.dtype)
        kept = (a > bar) & (b > bar)
        weights[rows][kept] = np.sqrt(a[kept]) * np.sqrt(b[kept])
    return weights


def _median(values: Array) -> float:
    finite = values[np.isfinite(values)].astype(np.result_type(values, np.float32), copy=False)
    return float(np.median(finite, overwrite_input=True)) if len(finite) else 0.0
