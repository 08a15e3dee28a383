"""Residual statistics from a backend's tallies. Quantiles are exact to float32, and no residual is ever stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from regcli.backends.paired.base import Tally
from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks
from regcli.core.result import Histogram, Residuals
from regcli_kernels import layout

_BINS = 16


def summarise(
    tally: Callable[[float, Sequence[int]], Tally], threshold: float
) -> tuple[Residuals | None, Array]:
    """The statistics (None without a usable row), and the number of rows by cause."""
    sums, (counts,) = tally(threshold, ())
    causes, used = sums[: layout.INLIERS].astype(np.int64), int(sums[layout.USED])
    if used == 0:
        return None, causes
    below = np.cumsum(counts)
    places = np.array([0.5, 0.95]) * (used - 1)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    buckets = np.searchsorted(below, ranks, side="right")
    distinct = sorted(set(buckets.tolist()))
    within = dict(zip(distinct, np.cumsum(tally(threshold, distinct).counts, axis=1), strict=True))
    rests = ranks - (below - counts)[buckets]
    values = _value(
        buckets,
        np.array(
            [np.searchsorted(within[b], r, "right") for b, r in zip(buckets, rests, strict=True)]
        ),
    )
    largest, inliers = float(sums[layout.LARGEST]), sums[layout.INLIERS]
    median, p95 = np.minimum(
        values[:2] + (values[2:] - values[:2]) * (places % 1), largest
    ).tolist()
    statistics = Residuals(
        rmse=float(np.sqrt(sums[layout.RESIDUAL_SQUARES] / used)),
        mean=float(sums[layout.RESIDUAL_SUM] / used),
        median=median,
        p95=p95,
        max=largest,
        threshold=threshold,
        inlier_fraction=float(inliers / used),
        inlier_rmse=float(np.sqrt(sums[layout.INLIER_SQUARES] / max(inliers, 1))),
        histogram=_histogram(below),
    )
    return statistics, causes


def summarise_values(values: Array, threshold: float, total: int) -> tuple[Residuals | None, int]:
    """The same for float32 distances that are NaN beyond `threshold`, out of `total`; and how many there are."""
    parts, sums, squares = zip(
        *in_parallel(
            lambda rows: _ordered(values[rows]),
            blocks(len(values), max(1 << 17, len(values) // 16)),
        ),
        strict=True,
    )
    if (count := sum(map(len, parts))) == 0:
        return None, 0

    def below(bits: Array) -> Array:
        return np.sum([part.searchsorted(bits.astype(np.uint32)) for part in parts], axis=0)

    places, tiny = np.array([0.5, 0.95]) * (count - 1), int(below(np.array(1 << 16)))
    ranks = np.r_[
        np.floor(places), np.ceil(places), min(tiny + (count - tiny) // 100, count - 1), count - 1
    ]
    bits = (
        parts[0][ranks.astype(int)].astype(np.int64) if len(parts) == 1 else _select(below, ranks)
    )
    found, edges = _value(np.array(0), bits), _edges(*(bits[4:] >> 16) + 1)
    median, p95 = (found[:2] + (found[2:4] - found[:2]) * (places % 1)).tolist()
    histogram = Histogram(
        [0.0, *_value(edges).tolist()], np.diff(below(edges << 16), prepend=0).tolist()
    )
    rmse = float(np.sqrt(sum(squares) / count))
    statistics = (
        rmse,
        sum(sums) / count,
        median,
        p95,
        float(found[5]),
        threshold,
        count / total,
        rmse,
    )
    return Residuals(*statistics, histogram), count


def _ordered(values: Array) -> tuple[Array, float, float]:
    """The sorted bits of the values that are not NaN, their sum and the sum of their squares."""
    bits = np.sort(values.view(np.uint32))
    bits = bits[: bits.searchsorted(np.float32(np.inf).view(np.uint32))]
    wide = bits.view(np.float32).astype(np.float64)
    return bits, float(wide.sum()), float(np.einsum("i,i", wide, wide))


def _select(below: Callable[[Array], Array], ranks: Array) -> Array:
    """The bits at these ranks, found four at a time."""
    bits = np.zeros(len(ranks), np.int64)
    for shift in range(28, -1, -4):
        tried = bits[:, None] + (np.arange(16) << shift)
        bits += ((below(tried) <= ranks[:, None]).sum(axis=1) - 1) << shift
    return bits


def _value(buckets: Array, rests: Array | int = 0) -> Array:
    return (buckets << 16 | rests).astype(np.uint32).view(np.float32).astype(np.float64)


def _edges(bottom: int | np.integer, top: int | np.integer) -> Array:
    """Buckets at about equal ratios."""
    low, high = np.log(_value(np.array([bottom, top])))
    values = np.exp(np.linspace(low, high, _BINS))
    return np.array(sorted({*(values.astype(np.float32).view(np.uint32) >> 16).tolist()}))


def _histogram(below: Array) -> Histogram:
    """Edges lie on bucket boundaries, so that the counts are exact. The first bin takes the smallest per cent."""
    top = np.searchsorted(below, below[-1]) + 1
    edges = _edges(
        min(
            np.searchsorted(below, below[0] + 0.01 * (below[-1] - below[0]), side="right") + 1, top
        ),
        top,
    )
    return Histogram([0.0, *_value(edges).tolist()], np.diff(below[edges - 1], prepend=0).tolist())
