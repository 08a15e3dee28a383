"""Finds residuals that are a smooth function of position, which no similarity can remove.

A cubic polynomial is fitted to some inliers and must predict the others' residuals. It cannot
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

_FEWEST_ROWS = 96
_ROWS = 384  # about so many inliers are used
_SMALLEST = 0.005  # of the scene's radius; a smaller warp is not worth a warning
_UNEXPLAINED = 0.7  # the most that the polynomial may leave of the median residual
_THINNEST = 1.5  # median residuals; ridge regression ignores an extent of the cloud under this
# Each term of the polynomial, as three factors from (1, x, y, z).
_TERMS = np.array(list(itertools.combinations_with_replacement(range(4), 3))).T


def measure(sample: Sample, inliers: InlierSet, model: Model) -> float | None:
    """The warp's typical size as a share of the scene's radius; None if there is none."""
    if inliers.count < _FEWEST_ROWS or inliers.median < _SMALLEST * sample.spread:
        return None
    some = sample[: _ROWS * len(sample) // inliers.count]
    some = some[some.residuals(inliers.transform) <= inliers.threshold]
    transform, free = inliers.transform, Model(umeyama=model.umeyama)
    if model != free:  # what a forbidden scale or tilt leaves is smooth too, but is no warp
        fit = procrustes.fit(some.source, some.target, some.weights, free)
        if not fit.determined:
            return None
        transform = fit.sim3()
    moved, target = transform.apply(some.source) / sample.spread, some.target / sample.spread
    errors = target - moved
    # Across a flat cloud, position is itself the noise and predicts it. So the positions of each
    # cloud must predict the errors.
    if _explained(target, errors) < _SMALLEST:
        return None
    size = _explained(moved, errors)
    return size if size >= _SMALLEST else None


def caveat(size: float) -> Caveat:
    return Caveat(
        f"the residuals are a smooth warp of about {size:.1%} of the scene's radius, "
        "which no similarity fits",
        "check the depth scale, the lens calibration or drift, or align smaller parts",
    )


def _explained(positions: Array, errors: Array) -> float:
    """The size of the part of the errors that their positions predict; 0 unless it is large."""
    held_out, fitted = slice(len(errors) // 3), slice(len(errors) // 3, None)
    typical = _median_length(errors[held_out])
    if typical < _SMALLEST:
        return 0.0
    factors = np.ones((4, len(positions)))
    factors[1:] = positions.T
    terms = factors[_TERMS].prod(axis=0)
    weights = 1 / (1 + (lengths(positions[fitted]) / 2) ** 6)  # or far points would set the cubes
    weighted = terms[:, fitted] * (weights / weights.sum())
    normal = weighted @ terms[:, fitted].T + (_THINNEST * typical) ** 2 * np.eye(len(terms))
    coefficients = np.linalg.solve(normal, weighted @ errors[fitted])
    left = _median_length(errors[held_out] - terms[:, held_out].T @ coefficients)
    return math.sqrt(typical**2 - left**2) if left < _UNEXPLAINED * typical else 0.0


def _median_length(vectors: Array) -> float:
    half = len(vectors) // 2
    return float(np.partition(lengths(vectors), half)[half])
