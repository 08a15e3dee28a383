"""Whether float32 keeps all that a cloud's file knew about its coordinates."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from regcli.core.arrays import Array, blocks, bounds, finite_rows
from regcli.core.cloud import Cloud

_FLOAT32_STEP = float(np.finfo(np.float32).eps)  # at most, as a share of the value
_FLOAT64_NOISE = 8 * float(np.finfo(np.float64).eps)  # of parsing, or of LAS's scale and offset
# Round numbers may be exact, as a drawing's are. So a file's rounding is taken to be at most this
# share of the cloud's extent.
_COARSEST = 1e-4
_NEGLIGIBLE = 1e-6  # the share of the extent that is no loss to float32 input


@np.errstate(all="ignore")
def float32_suffices(cloud: Cloud) -> bool:
    """Whether float32 would round the points no more than their file had rounded them."""
    if cloud.storage_type() == np.float32:
        return True
    if all((rows.astype(np.float32) == rows).all() for rows in _finite_blocks(cloud.points)):
        return True
    as_read, scale = cloud.unmoved or (cloud.points, 1.0)
    farthest, _ = _size(cloud.points)
    return bool(np.spacing(np.float32(farthest)) / 2 <= scale * _tolerance(as_read))


def _tolerance(points: Array) -> float:
    """The rounding that is no loss to these points, which are as their file gave them."""
    farthest, extent = _size(points)
    # A whole step and not half of one, because a rotation can nearly double a coordinate.
    of_float32 = max(farthest * _FLOAT32_STEP, _NEGLIGIBLE * extent)
    if points.dtype.kind == "f" and np.can_cast(points.dtype, np.float32):
        return of_float32
    of_digits = _decimal_step(points, farthest) / 2
    if of_digits < of_float32 and all(map(_digits_survive_float32, _finite_blocks(points))):
        of_digits = of_float32
    return min(of_digits, _COARSEST * extent)


def _decimal_step(points: Array, farthest: float) -> float:
    """The largest power of ten on whose grid the points lie; 0 if there is none."""
    if farthest == 0:
        return 0.0
    step = 10 ** np.ceil(np.log10(farthest))
    origin = next(rows[0] for rows in _finite_blocks(points) if len(rows))
    for rows in _finite_blocks(points):
        while not _are_multiples(rows - origin, step, farthest * _FLOAT64_NOISE):
            step /= 10
            if step < 1000 * farthest * _FLOAT64_NOISE:
                return 0.0
    return float(step)


def _digits_survive_float32(values: Array) -> bool:
    """Whether each value comes back from float32 when that is rounded to the value's own digits."""
    errors = np.abs(values.astype(np.float32) - values)
    values, errors = values[errors > 0], errors[errors > 0]
    finest_steps = 10 ** np.ceil(np.log10(2 * errors))
    noise = np.abs(values) * _FLOAT64_NOISE
    return _are_multiples(values, finest_steps, noise)


def _are_multiples(values: Array, step: Array | float, noise: Array | float) -> bool:
    return bool((np.abs(values - np.rint(values / step) * step) <= noise).all())


def _size(points: Array) -> tuple[float, float]:
    """The largest coordinate's magnitude, and the bounding box's diagonal."""
    low, high, _ = bounds(points)
    return float(np.abs([low, high]).max()), float(np.linalg.norm(high - low))


def _finite_blocks(points: Array) -> Iterator[Array]:
    for rows in blocks(len(points), 1 << 14):
        block = points[rows]
        yield block[finite_rows(block)].astype(np.float64)
