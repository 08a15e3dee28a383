"""Telling a first column of point numbers from one of x, where no header does."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array

_SAMPLE_ROWS = 1 << 12


def has_fractions(values: Array) -> Array:
    """Which values are finite and not whole."""
    return np.isfinite(values) & (values != values.round())


def looks_like_point_numbers(points: Array, fourth: Array | None = None) -> bool:
    """Whether the first column of `points` numbers the rows, in any order.

    `fourth` is the column after them, which would then be z. A grid's x is whole too, but so is
    its y, and both repeat.
    """
    head = points[:_SAMPLE_ROWS].astype(np.float64)
    head = head[np.isfinite(head).all(axis=1)]
    first = head[:, 0]
    count = len(first)
    if count < 3 or has_fractions(first).any() or has_fractions(points[:, 0]).any():
        return False
    steps = np.diff(first)
    if (steps >= 0).all() and np.median(steps) == 1 and (count > 4 or (steps == 1).all()):
        return True
    fractions = has_fractions(head[:, 1:])
    if steps.any() and (fractions.mean(axis=0) > 0.5).all():
        return True
    if fourth is None or len(np.unique(first)) < count or first.min() < 0:
        return False
    # This many whole coordinates would hold a repeat, as in the birthday problem.
    is_crowded = count**2 > 16 * np.ptp(first)
    return bool(is_crowded or fractions.any() or has_fractions(fourth[:_SAMPLE_ROWS]).any())
