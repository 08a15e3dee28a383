"""Finds residuals that are a smooth function of position, which no similarity can remove.

A cubic polynomial is fitted to half of the inliers and must predict the other half. It cannot
predict noise, outliers or rounding.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array, lengths
from regcli.core.errors import Caveat
from regcli.core.procrustes import Model
from regcli.registration.paired.inliers import InlierSet
from regcli.registration.paired.sample import Sample

_FEWEST_ROWS, _MOST_ROWS = 64, 384
_SMALLEST = 0.005  # of the scene's radius; a smaller warp is not worth a warning
_UNEXPLAINED = 0.7  # the most that the polynomial may leave of the median residual
# Across a flat cloud, position is itself the noise and would predict it. Ridge regression ignores
# extents under this many median residuals.
_THINNEST = 4.0
# Each term of the polynomial, as three factors from (1, x, y, z).
_TERMS = np.array(list(itertools.combinations_with_replacement(range(4), 3))).T


def measure(sample: Sample, inliers: InlierSet) -> float | None:
    """The warp's typical size as a share of the scene's radius; None if there is none."""
    if inliers.count < _FEWEST_ROWS or inliers.median < _SMALLEST * sample.spread:
        return None
    some = sample[:_MOST_ROWS] if inliers.count > len(sample) // 2 else sample
    some = some[some.residuals(inliers.transform) <= inliers.threshold][:_MOST_ROWS]
    # The user's model may forbid a scale or a tilt. What that leaves is smooth too, but no warp.
    fit = procrustes.fit(some.source, some.target, some.weights, Model())
    if len(some) < _FEWEST_ROWS or not fit.determined:
        return None
    positions = some.target / sample.spread
    errors = positions - fit.sim3().apply(some.source) / sample.spread
    typical = _median_length(errors)
    if typical < _SMALLEST:
        return None
    predicted = _predicted(positions, errors, (_THINNEST * typical) ** 2)
    left = _median_length(errors - predicted)
    if left > _UNEXPLAINED * typical:
        return None
    size = math.sqrt(typical**2 - left**2)  # the ridge shrinks the prediction itself
    return size if size >= _SMALLEST else None


def caveat(size: float) -> Caveat:
    return Caveat(
        f"the residuals are a smooth warp of about {size:.1%} of the scene's radius, "
        "which no similarity fits",
        "check the depth scale, the lens calibration or drift, or align smaller parts",
    )


def _predicted(positions: Array, errors: Array, ridge: float) -> Array:
    """Each half's errors, by the polynomial that fits the other half."""
    factors = np.vstack([np.ones(len(positions)), positions.T])
    terms = (factors[_TERMS[0]] * factors[_TERMS[1]] * factors[_TERMS[2]]).T
    weights = 1 / (1 + (lengths(positions) / 2) ** 6)  # or a few far points would set the cubes
    predicted = np.empty_like(errors)
    even, odd = slice(0, None, 2), slice(1, None, 2)
    for fitted, held_out in ((even, odd), (odd, even)):
        weighted = terms[fitted].T * (weights[fitted] / weights[fitted].sum())
        normal = weighted @ terms[fitted] + ridge * np.eye(len(weighted))
        predicted[held_out] = terms[held_out] @ np.linalg.solve(normal, weighted @ errors[fitted])
    return predicted


def _median_length(vectors: Array) -> float:
    half = len(vectors) // 2
    return float(np.partition(lengths(vectors), half)[half])
