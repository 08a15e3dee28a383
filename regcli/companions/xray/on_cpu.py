"""The loss in NumPy, a cache-sized block at a time on each core: the twin of `gpu/xray.py`."""

from __future__ import annotations

import math

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.xray.terms import Evaluation, Terms
from regcli.core.arrays import Array, blocks
from regcli_kernels.gpu.xray_series import LEAST_FACTOR, LEAST_VARIANCE, SERIES, Polynomial


def evaluate(terms: Terms, gradient: bool, losses: bool) -> Evaluation:
    slopes, values = (np.empty_like(terms.fo) if wanted else None for wanted in (gradient, losses))

    def work(rows: slice) -> float:
        with np.errstate(all="ignore"):
            loss, slope = _block(terms.converted(lambda _, array: array[rows]))
            for out, part in ((values, loss), (slopes, slope)):
                if out is not None:
                    out[rows] = part
            return float(loss.sum(dtype=np.float64))

    return Evaluation(sum(in_parallel(work, blocks(len(terms.fo))), 0.0), slopes, values)


def _variance(terms: Terms) -> Array:
    squared = np.square(np.asarray(terms.sigma, terms.fo.dtype))
    if terms.beta is None:
        return np.maximum(squared, LEAST_VARIANCE)
    return terms.epsilon * terms.beta + np.where(terms.centric, squared, 2 * squared)


def _block(terms: Terms) -> tuple[Array, Array]:
    v, centric, mask = (
        np.broadcast_to(a, terms.fo.shape) for a in (_variance(terms), terms.centric, terms.mask)
    )
    usable = (terms.fo >= 0) & (terms.sigma >= 0) & (terms.alpha >= 0) & (v < np.inf)
    if terms.beta is not None:
        usable &= (terms.beta > 0) & (terms.epsilon > 0)
    fo, m = np.where(usable, terms.fo, np.nan), terms.alpha * np.abs(terms.fc)
    z = 2 * fo / v * m
    near = z < SERIES[8 * fo.itemsize].split
    loss, slope = np.zeros_like(fo), np.zeros_like(fo)
    for case, chosen in (
        (_woolfson, centric),
        (_rice_near, ~centric & near),
        (_rice_far, ~centric & ~near),
    ):
        rows = np.flatnonzero(chosen & mask)
        loss[rows], slope[rows] = case(fo[rows], m[rows], v[rows], z[rows])
    return loss, np.where(mask, np.copysign(terms.alpha, terms.fc, dtype=fo.dtype) * slope, 0)


def _woolfson(fo: Array, m: Array, v: Array, z: Array) -> tuple[Array, Array]:
    decay = np.exp(-z)
    loss = (m - fo) / (2 * v) * (m - fo) - np.log((1 + decay) / np.sqrt(2 * math.pi * v))
    return loss, np.where(z < 1, m - fo * np.tanh(z / 2), m - fo + 2 * fo * decay / (1 + decay)) / v


def _rice_near(fo: Array, m: Array, v: Array, z: Array) -> tuple[Array, Array]:
    series = SERIES[8 * fo.itemsize]
    t = np.square(z / series.split)
    i0 = _polynomial(t, series.i0)
    loss = (m - fo) / v * (m - fo) + (z - np.log(np.maximum(2 * fo / v, LEAST_FACTOR) * i0))
    return loss, 2 * (m - fo * z * (_polynomial(t, series.i1) / i0)) / v


def _rice_far(fo: Array, m: Array, v: Array, z: Array) -> tuple[Array, Array]:
    series = SERIES[8 * fo.itemsize]
    u = series.split / z
    p0 = _polynomial(u, series.p0)
    loss = (m - fo) / v * (m - fo) - np.log(np.maximum(2 * fo / v, LEAST_FACTOR) * p0 / np.sqrt(z))
    return loss, 2 * (m - fo + fo * _polynomial(u, series.gap) / p0) / v


def _polynomial(x: Array, coefficients: Polynomial) -> Array:
    value = np.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value *= x
        value += coefficient
    return value
