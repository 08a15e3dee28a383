"""Paired rows on the CPU: the twins of `gpu/moments.py` and `gpu/residuals.py`. Points come flat, x y z x y z."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.tiles import aligned, get, place, put
from regcli_kernels.cpu.vec3 import Array, Vec
from regcli_kernels.runtime.cpu_loop import helper, loop

_TILE = 512  # rows whose intermediate values stay in the L1 cache


@helper
def _row(points: Array, i: int) -> Vec:
    at = np.uint64(3 * i)  # unsigned, or the test for a negative index stops vectorisation
    return (
        np.float64(points[at]),
        np.float64(points[at + np.uint64(1)]),
        np.float64(points[at + np.uint64(2)]),
    )


@helper
def _classify(s: Vec, t: Vec, weight: float, holes: tuple[bool, bool]) -> int:
    source_size, target_size = abs(s[0]) + abs(s[1]) + abs(s[2]), abs(t[0]) + abs(t[1]) + abs(t[2])
    cause = layout.ZERO_WEIGHT if weight == 0 else layout.USED
    cause = (
        layout.NO_RETURN
        if ((source_size == 0) & holes[0]) | ((target_size == 0) & holes[1])
        else cause
    )
    cause = cause if source_size + target_size + abs(weight) < layout.HUGE else layout.NON_FINITE
    return layout.NEGATIVE_WEIGHT if weight < 0 else cause


@helper
def _centred(p: Vec, state: tuple[float, ...], at: int, used: bool) -> Vec:
    return (
        p[0] - state[at] if used else 0.0,
        p[1] - state[at + 1] if used else 0.0,
        p[2] - state[at + 2] if used else 0.0,
    )


@helper
def _squared_error(s: Vec, t: Vec, a: tuple[float, ...]) -> float:
    x = t[0] - (a[0] * s[0] + a[1] * s[1] + a[2] * s[2])
    y = t[1] - (a[3] * s[0] + a[4] * s[1] + a[5] * s[2])
    z = t[2] - (a[6] * s[0] + a[7] * s[1] + a[8] * s[2])
    return x * x + y * y + z * z


@helper
def _split(points: Array, size: int, tile: Array, first: int) -> None:
    for i in range(size):
        put(tile, _TILE, first, i, _row(points, i))


@helper
def _weigh(loss: int, u: Array, weights: Array) -> None:
    """One loop per loss: in a shared one, every row would pay for every loss's root or division."""
    if loss == layout.TUKEY:
        for i in range(len(u)):
            weights[i] *= (1.0 - u[i]) * (1.0 - u[i]) if u[i] < 1.0 else 0.0
    elif loss == layout.HUBER:
        for i in range(len(u)):
            weights[i] /= np.sqrt(u[i] if u[i] > 1.0 else 1.0)
    elif loss != layout.L2:
        for i in range(len(u)):
            weights[i] /= (1.0 + u[i]) * (1.0 + u[i] if loss == layout.GM else 1.0)


def scratch() -> Array:
    """Rows for s, t, u and weight: short loops over them keep their values in registers."""
    return aligned(8 * _TILE, np.float64)


@loop
def accumulate(
    source: Array, target: Array, weights: Array, holes: tuple[bool, bool], state: tuple[float, ...],
    loss: int, inverse_delta: float, tile: Array, sums: Array,
) -> None:  # fmt: skip
    """Adds the `layout.MOMENTS` sums about the state's centres. `tile` is `scratch`."""
    for first in range(0, len(weights), _TILE):
        size = min(_TILE, len(weights) - first)
        _split(source[3 * first :], size, tile, 0)
        _split(target[3 * first :], size, tile, 3)
        priors = weights[first:]
        for i in range(size):
            s, t, prior = get(tile, _TILE, 0, i), get(tile, _TILE, 3, i), np.float64(priors[i])
            used = _classify(s, t, prior, holes) == layout.USED
            s, t = (
                _centred(s, state, layout.SOURCE_CENTRE, used),
                _centred(t, state, layout.TARGET_CENTRE, used),
            )
            put(tile, _TILE, 0, i, s)
            put(tile, _TILE, 3, i, t)
            tile[place(_TILE, 7, i)] = prior if used else 0.0
        for i in range(size):
            squared = _squared_error(get(tile, _TILE, 0, i), get(tile, _TILE, 3, i), state)
            tile[place(_TILE, 6, i)] = squared * inverse_delta**2
        _weigh(loss, tile[6 * _TILE : 6 * _TILE + size], tile[7 * _TILE :])
        for axis in range(3):
            own_s, own_t = tile[axis * _TILE :], tile[(3 + axis) * _TILE :]
            w_sum = s_sum = t_sum = s_squares = t_squares = x = y = z = 0.0
            for i in range(size):
                w = tile[7 * _TILE + i]
                ws, wt = w * own_s[i], w * own_t[i]
                w_sum, s_sum, t_sum = w_sum + w, s_sum + ws, t_sum + wt
                s_squares, t_squares = s_squares + ws * own_s[i], t_squares + wt * own_t[i]
                x, y, z = x + wt * tile[i], y + wt * tile[_TILE + i], z + wt * tile[2 * _TILE + i]
            sums[layout.WEIGHT] += w_sum if axis == 0 else 0.0
            sums[layout.SOURCE_SUM + axis] += s_sum
            sums[layout.TARGET_SUM + axis] += t_sum
            sums[layout.CROSS + 3 * axis] += x
            sums[layout.CROSS + 3 * axis + 1] += y
            sums[layout.CROSS + 3 * axis + 2] += z
            sums[layout.SOURCE_SQUARES] += s_squares
            sums[layout.TARGET_SQUARES] += t_squares


@loop
def residuals(
    source: Array,
    target: Array,
    weights: Array,
    holes: tuple[bool, bool],
    state: tuple[float, ...],
    out: Array,
) -> None:
    """The residual of each row, or minus the cause for which it is left out."""
    for i in range(len(weights)):
        s, t = _row(source, i), _row(target, i)
        cause = _classify(s, t, np.float64(weights[i]), holes)
        s, t = (
            _centred(s, state, layout.SOURCE_CENTRE, True),
            _centred(t, state, layout.TARGET_CENTRE, True),
        )
        residual = np.sqrt(_squared_error(s, t, state))
        out[i] = residual if cause == layout.USED else -cause


@loop
def tally(values: Array, threshold: float, buckets: Array, counts: Array, sums: Array) -> None:
    """Turns zeros into the `layout.TALLY` of `residuals`. Adds to `counts`: by bucket, or within `buckets` if any."""
    used = inliers = total = squares = inlier_squares = largest = 0.0
    for i in range(len(values)):
        value = max(values[i], 0.0)
        inlier = (values[i] >= 0) & (value <= threshold)
        used, inliers, total, squares = (
            used + (values[i] >= 0),
            inliers + inlier,
            total + value,
            squares + value**2,
        )
        inlier_squares += value**2 if inlier else 0.0
    for value in values:
        if value < 0:
            sums[int(-value)] += 1
            continue
        largest = max(largest, value)
        bits = np.float32(value).view(np.uint32)
        if len(buckets) == 0:
            counts[0, bits >> 16] += 1
        for slot in range(len(buckets)):
            if bits >> 16 == buckets[slot]:
                counts[slot, bits & 0xFFFF] += 1
    sums[layout.USED], sums[layout.INLIERS], sums[layout.LARGEST] = used, inliers, largest
    sums[layout.RESIDUAL_SUM], sums[layout.RESIDUAL_SQUARES] = total, squares
    sums[layout.INLIER_SQUARES] = inlier_squares
