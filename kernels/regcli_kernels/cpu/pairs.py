"""The IRLS pass over paired rows, and the statistics of their residuals.

Points come flat: x y z x y z. `holes` says whether (0, 0, 0) means "no return" in the source, and
in the target. `state` holds the linear part and the two centres of a `layout.STATE`.
"""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.losses import robust_weight
from regcli_kernels.cpu.vec3 import Array, Vec, empty_tile, tile_get, tile_index, tile_put
from regcli_kernels.runtime.cpu_loop import helper, loop

_TILE = 512  # pairs whose intermediate values stay in the L1 cache
_SOURCE, _TARGET, _U, _WEIGHT, _TILE_ROWS = 0, 3, 6, 7, 8  # u is (residual / delta)^2


@helper
def _point(points: Array, i: int) -> Vec:
    at = np.uint64(3 * i)
    x = np.float64(points[at])
    y = np.float64(points[at + np.uint64(1)])
    z = np.float64(points[at + np.uint64(2)])
    return x, y, z


@helper
def _classify(s: Vec, t: Vec, weight: float, holes: tuple[bool, bool]) -> int:
    """`layout.USED`, or the cause for which the row is left out. It compiles without branches."""
    source_size = abs(s[0]) + abs(s[1]) + abs(s[2])
    target_size = abs(t[0]) + abs(t[1]) + abs(t[2])
    cause = layout.ZERO_WEIGHT if weight == 0 else layout.USED
    hole = ((source_size == 0) & holes[0]) | ((target_size == 0) & holes[1])
    cause = layout.NO_RETURN if hole else cause
    finite = source_size + target_size + abs(weight) < layout.HUGE
    cause = cause if finite else layout.NON_FINITE
    return layout.NEGATIVE_WEIGHT if weight < 0 else cause


@helper
def _centred(p: Vec, state: tuple[float, ...], centre: int, used: bool) -> Vec:
    """p about the centre at this offset in the state; zeros if the row is not used."""
    x = p[0] - state[centre] if used else 0.0
    y = p[1] - state[centre + 1] if used else 0.0
    z = p[2] - state[centre + 2] if used else 0.0
    return x, y, z


@helper
def _squared_error(s: Vec, t: Vec, linear: tuple[float, ...]) -> float:
    x = t[0] - (linear[0] * s[0] + linear[1] * s[1] + linear[2] * s[2])
    y = t[1] - (linear[3] * s[0] + linear[4] * s[1] + linear[5] * s[2])
    z = t[2] - (linear[6] * s[0] + linear[7] * s[1] + linear[8] * s[2])
    return x * x + y * y + z * z


@helper
def _load_tile(points: Array, size: int, tile: Array, first_row: int) -> None:
    for i in range(size):
        tile_put(tile, _TILE, first_row, i, _point(points, i))


@helper
def _weigh(loss: int, u: Array, weights: Array) -> None:
    for i in range(len(u)):
        weights[i] *= robust_weight(loss, u[i])


@helper
def _apply_loss(loss: int, u: Array, weights: Array) -> None:
    """With a constant for the loss, LLVM vectorises the loop."""
    if loss == layout.TUKEY:
        _weigh(layout.TUKEY, u, weights)
    elif loss == layout.HUBER:
        _weigh(layout.HUBER, u, weights)
    elif loss == layout.CAUCHY:
        _weigh(layout.CAUCHY, u, weights)
    elif loss == layout.GM:
        _weigh(layout.GM, u, weights)
    elif loss != layout.L2:
        _weigh(loss, u, weights)


@helper
def _add_moments(tile: Array, size: int, sums: Array) -> None:
    """One axis at a time, so that the running sums fit in registers."""
    for axis in range(3):
        s = tile[(_SOURCE + axis) * _TILE :]
        t = tile[(_TARGET + axis) * _TILE :]
        w_sum = s_sum = t_sum = s_squares = t_squares = cross_x = cross_y = cross_z = 0.0
        for i in range(size):
            w = tile[_WEIGHT * _TILE + i]
            ws = w * s[i]
            wt = w * t[i]
            w_sum += w
            s_sum += ws
            t_sum += wt
            s_squares += ws * s[i]
            t_squares += wt * t[i]
            cross_x += wt * tile[_SOURCE * _TILE + i]
            cross_y += wt * tile[(_SOURCE + 1) * _TILE + i]
            cross_z += wt * tile[(_SOURCE + 2) * _TILE + i]
        sums[layout.WEIGHT] += w_sum if axis == 0 else 0.0
        sums[layout.SOURCE_SUM + axis] += s_sum
        sums[layout.TARGET_SUM + axis] += t_sum
        sums[layout.CROSS + 3 * axis] += cross_x
        sums[layout.CROSS + 3 * axis + 1] += cross_y
        sums[layout.CROSS + 3 * axis + 2] += cross_z
        sums[layout.SOURCE_SQUARES] += s_squares
        sums[layout.TARGET_SQUARES] += t_squares


def scratch() -> Array:
    """The tile of `accumulate`."""
    return empty_tile(_TILE_ROWS * _TILE, np.float64)


@loop
def accumulate(
    source: Array,
    target: Array,
    weights: Array,
    holes: tuple[bool, bool],
    state: tuple[float, ...],
    loss: int,
    inverse_delta: float,
    tile: Array,
    sums: Array,
) -> None:
    """Add the robustly weighted `layout.MOMENTS`, about the state's centres, to `sums`.

    The work is several short loops over a tile, each of which keeps its values in registers.
    """
    for first in range(0, len(weights), _TILE):
        size = min(_TILE, len(weights) - first)
        _load_tile(source[3 * first :], size, tile, _SOURCE)
        _load_tile(target[3 * first :], size, tile, _TARGET)
        priors = weights[first:]
        for i in range(size):
            s = tile_get(tile, _TILE, _SOURCE, i)
            t = tile_get(tile, _TILE, _TARGET, i)
            prior = np.float64(priors[i])
            used = _classify(s, t, prior, holes) == layout.USED
            s = _centred(s, state, layout.SOURCE_CENTRE, used)
            t = _centred(t, state, layout.TARGET_CENTRE, used)
            tile_put(tile, _TILE, _SOURCE, i, s)
            tile_put(tile, _TILE, _TARGET, i, t)
            tile[tile_index(_TILE, _WEIGHT, i)] = prior if used else 0.0
        for i in range(size):
            s = tile_get(tile, _TILE, _SOURCE, i)
            t = tile_get(tile, _TILE, _TARGET, i)
            tile[tile_index(_TILE, _U, i)] = _squared_error(s, t, state) * inverse_delta**2
        _apply_loss(loss, tile[_U * _TILE : _U * _TILE + size], tile[_WEIGHT * _TILE :])
        _add_moments(tile, size, sums)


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
        s = _point(source, i)
        t = _point(target, i)
        cause = _classify(s, t, np.float64(weights[i]), holes)
        s = _centred(s, state, layout.SOURCE_CENTRE, True)
        t = _centred(t, state, layout.TARGET_CENTRE, True)
        residual = np.sqrt(_squared_error(s, t, state))
        out[i] = residual if cause == layout.USED else -cause


@loop
def tally(values: Array, threshold: float, buckets: Array, counts: Array, sums: Array) -> None:
    """Write the `layout.TALLY` of the output of `residuals` to `sums`, which starts as zeros.

    Also adds to the histogram in `counts`: the coarse one, or a fine one for each of `buckets`.
    """
    # These sums have a loop of their own, which vectorises.
    used = inliers = total = squares = inlier_squares = 0.0
    for i in range(len(values)):
        value = max(values[i], 0.0)
        inlier = (values[i] >= 0) & (value <= threshold)
        used += values[i] >= 0
        inliers += inlier
        total += value
        squares += value**2
        inlier_squares += value**2 if inlier else 0.0

    largest = 0.0
    for value in values:
        if value < 0:
            sums[int(-value)] += 1
            continue
        largest = max(largest, value)
        bits = np.float32(value).view(np.uint32)
        if len(buckets) == 0:
            counts[0, bits >> 16] += 1
        for k in range(len(buckets)):
            if bits >> 16 == buckets[k]:
                counts[k, bits & 0xFFFF] += 1

    sums[layout.USED] = used
    sums[layout.INLIERS] = inliers
    sums[layout.LARGEST] = largest
    sums[layout.RESIDUAL_SUM] = total
    sums[layout.RESIDUAL_SQUARES] = squares
    sums[layout.INLIER_SQUARES] = inlier_squares
