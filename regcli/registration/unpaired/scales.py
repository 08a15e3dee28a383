"""The scales at which to search, between the scans' own units."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from regcli.core.procrustes import Model
from regcli.registration.unpaired.pyramid import COARSE_POINTS, Scan

_STEP = 1.3  # descriptors tolerate about half a step of error in the scale
_STEPS = 3  # each way
_ALIKE_SIZES = 2.0  # scans of one scene mostly differ in size by less


def all_scales(source: Scan, target: Scan, model: Model) -> list[float]:
    """Likeliest first: around equal areas, equal units, then around equal spacing."""
    if model.holds_scale:
        return [model.scale_low]
    steps = _STEP ** np.array(sorted(range(-_STEPS, _STEPS + 1), key=abs))
    guesses = (
        *_of_equal_areas(source, target) * steps,
        source.unit / target.unit,
        *target.spacing / source.spacing * steps[:3],
    )
    return _distinct(_clipped(guess, model) for guess in guesses)


def suspected_scales(source: Scan, target: Scan, allowed: Model) -> list[float]:
    """Those that the clouds' sizes suggest, where a search within `allowed` has left doubt."""
    equal_areas = _of_equal_areas(source, target)
    if not 1 / _ALIKE_SIZES < equal_areas / _clipped(equal_areas, allowed) < _ALIKE_SIZES:
        return all_scales(source, target, allowed.freed)
    guesses = _distinct([target.spacing / source.spacing, equal_areas])
    return [guess for guess in guesses if _differ(guess, _clipped(guess, allowed))]


def _of_equal_areas(source: Scan, target: Scan) -> float:
    count = min(COARSE_POINTS, source.count_at(source.spacing), target.count_at(target.spacing))
    return target.voxel_for(count) / source.voxel_for(count)


def _clipped(scale: float, model: Model) -> float:
    return float(np.clip(scale, model.scale_low, model.scale_high))


def _differ(one: float, other: float) -> bool:
    return abs(math.log(one / other)) > math.log(_STEP) / 2


def _distinct(scales: Iterable[float]) -> list[float]:
    kept: list[float] = []
    for scale in scales:
        if all(_differ(scale, other) for other in kept):
            kept.append(scale)
    return kept
