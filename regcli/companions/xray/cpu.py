"""The loss in NumPy, a cache-sized block at a time on each core. It mirrors the Triton kernel.

As in docs/ml-loss.md, m = alpha |fc| is the model's amplitude, v the variance, and z = 2 fo m / v
the argument of the Bessel functions. Each density returns its loss and its derivative by m.
"""

from __future__ import annotations

import math

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.xray.inputs import Evaluation, Terms
from regcli.core.arrays import Array, blocks
from regcli_kernels.gpu.xray_series import LEAST_FACTOR, LEAST_VARIANCE, SERIES, Polynomial


def evaluate(terms: Terms, gradient: bool, losses: bool) -> Evaluation:
    all_slopes = np.empty_like(terms.fo) if gradient else None
    all_losses = np.empty_like(terms.fo) if losses else None

    def block_total(rows: slice) -> float:
        with np.errstate(all="ignore"):
            loss, slope = _loss_and_slope(terms.converted(lambda _, array: array[rows]))
            if all_losses is not None:
                all_losses[rows] = loss
            if all_slopes is not None:
                all_slopes[rows] = slope
            return float(loss.sum(dtype=np.float64))

    totals = in_parallel(block_total, blocks(len(terms.fo)))
    return Evaluation(sum(totals, 0.0), all_slopes, all_losses)


def _variance(terms: Terms) -> Array:
    dtype = terms.fo.dtype
    squared = np.square(np.asarray(terms.sigma, dtype))
    if terms.beta is None:
        variance = np.maximum(squared, LEAST_VARIANCE)
    else:
        variance = terms.epsilon * terms.beta + np.where(terms.centric, squared, 2 * squared)
    return np.asarray(variance, dtype)  # NumPy 1.26 widens arithmetic on scalars to float64


def _loss_and_slope(terms: Terms) -> tuple[Array, Array]:
    v = np.broadcast_to(_variance(terms), terms.fo.shape)
    centric = np.broadcast_to(terms.centric, terms.fo.shape)
    mask = np.broadcast_to(terms.mask, terms.fo.shape)

    # An impossible value makes its row's loss NaN.
    usable = (terms.fo >= 0) & (terms.sigma >= 0) & (terms.alpha >= 0) & (v < np.inf)
    if terms.beta is not None:
        usable &= (terms.beta > 0) & (terms.epsilon > 0)
    fo = np.where(usable, terms.fo, np.nan)

    m = terms.alpha * np.abs(terms.fc)
    z = 2 * fo / v * m
    small = z < SERIES[8 * fo.itemsize].split
    loss = np.zeros_like(fo)
    slope = np.zeros_like(fo)
    for density, applies in (
        (_woolfson, centric),
        (_rice_small_z, ~centric & small),
        (_rice_large_z, ~centric & ~small),
    ):
        rows = np.flatnonzero(applies & mask)
        loss[rows], slope[rows] = density(fo[rows], m[rows], v[rows], z[rows])
    m_by_fc = np.copysign(terms.alpha, terms.fc, dtype=fo.dtype)
    return loss, np.where(mask, m_by_fc * slope, 0)


def _woolfson(fo: Array, m: Array, v: Array, z: Array) -> tuple[Array, Array]:
    decay = np.exp(-z)
    loss = (m - fo) / (2 * v) * (m - fo) - np.log((1 + decay) / np.sqrt(2 * math.pi * v))
    # Two forms of m - fo tanh(z / 2). The second keeps its digits where tanh is near 1.
    slope = np.where(z < 1, m - fo * np.tanh(z / 2), m - fo + 2 * fo * decay / (1 + decay))
    return loss, slope / v


def _rice_small_z(fo: Array, m: Array, v: Array, z: Array) -> tuple[Array, Array]:
    series = SERIES[8 * fo.itemsize]
    t = np.square(z / series.split)
    i0 = _polynomial(t, series.i0)
    loss = (m - fo) / v * (m - fo) + (z - np.log(np.maximum(2 * fo / v, LEAST_FACTOR) * i0))
    return loss, 2 * (m - fo * z * (_polynomial(t, series.i1) / i0)) / v


def _rice_large_z(fo: Array, m: Array, v: Array, z: Array) -> tuple[Array, Array]:
    series = SERIES[8 * fo.itemsize]
    u = series.split / z
    p0 = _polynomial(u, series.p0)
    loss = (m - fo) / v * (m - fo) - np.log(np.maximum(2 * fo / v, LEAST_FACTOR) * p0 / np.sqrt(z))
    return loss, 2 * (m - fo + fo * _polynomial(u, series.gap) / p0) / v


def _polynomial(x: Array, coefficients: Polynomial) -> Array:
    """Horner's rule, for coefficients with the lowest power first."""
    value = np.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value *= x
        value += coefficient
    return value
