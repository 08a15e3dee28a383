"""Residual statistics. Quantiles are exact to float32.

A positive float32 sorts as its bits do. So residuals are counted in buckets by the high 16 bits,
and a quantile is found by counting the low 16 bits within its bucket. Paired residuals are never
stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from regcli.backends.distances import Distances
from regcli.backends.paired.base import Tally
from regcli.core.arrays import Array
from regcli.core.result import Histogram, Residuals
from regcli_kernels import layout

_BINS = 16
_QUANTILES = np.array([0.5, 0.95])


def summarise(
    tally: Callable[[float, Sequence[int]], Tally], threshold: float
) -> tuple[Residuals | None, Array]:
    """From a backend's tallies: the statistics (None without a usable row), and rows by cause."""
    sums, (counts,) = tally(threshold, ())
    causes = sums[: layout.INLIERS].astype(np.int64)
    used = int(sums[layout.USED])
    if used == 0:
        return None, causes
    cumulative = np.cumsum(counts)
    ranks, fractions = _quantile_ranks(used)
    buckets = np.searchsorted(cumulative, ranks, side="right")
    ranks_within = ranks - (cumulative - counts)[buckets]
    distinct = sorted(set(buckets.tolist()))
    fine = dict(zip(distinct, np.cumsum(tally(threshold, distinct).counts, axis=1), strict=True))
    low_bits = [
        np.searchsorted(fine[bucket], rank, "right")
        for bucket, rank in zip(buckets, ranks_within, strict=True)
    ]
    quantiles = _interpolate(_as_floats(buckets << 16 | np.array(low_bits)), fractions)
    largest = float(sums[layout.LARGEST])
    median, p95 = np.minimum(quantiles, largest).tolist()
    inliers = sums[layout.INLIERS]
    statistics = Residuals(
        rmse=float(np.sqrt(sums[layout.RESIDUAL_SQUARES] / used)),
        mean=float(sums[layout.RESIDUAL_SUM] / used),
        median=median,
        p95=p95,
        max=largest,
        threshold=threshold,
        inlier_fraction=float(inliers / used),
        inlier_rmse=float(np.sqrt(sums[layout.INLIER_SQUARES] / max(inliers, 1))),
        histogram=_bucket_histogram(cumulative),
    )
    return statistics, causes


def summarise_values(values: Distances, threshold: float, total: int) -> Residuals | None:
    """From float32 distances that are NaN beyond `threshold`. None if all are.

    `total` counts the points that could have had a distance.
    """
    totals = values.totals
    count = totals.known
    if count == 0:
        return None

    def count_below(buckets: Array) -> Array:
        return values.count_below((buckets << 16).astype(np.uint32).view(np.float32))

    ranks, fractions = _quantile_ranks(count)
    (zeros,) = count_below(np.ones(1, int))
    first_edge_rank = min(zeros + (count - zeros) // 100, count - 1)
    found = values.at_ranks(np.append(ranks, first_edge_rank))
    median, p95 = _interpolate(found[:4], fractions).tolist()
    first, last = np.array([found[4], totals.largest], np.float32).view(np.uint32) >> 16
    edges = _bin_edges(int(first) + 1, int(last) + 1)
    return Residuals(
        rmse=totals.rms,
        mean=totals.mean,
        median=median,
        p95=p95,
        max=totals.largest,
        threshold=threshold,
        inlier_fraction=count / total,
        inlier_rmse=totals.rms,
        histogram=_histogram(edges, count_below(edges)),
    )


def median_and_p95(values: Distances) -> list[float]:
    ranks, fractions = _quantile_ranks(values.totals.known)
    return _interpolate(values.at_ranks(ranks), fractions).tolist()


def _quantile_ranks(count: int) -> tuple[Array, Array]:
    """The ranks below the median and p95, then those above, and how far between them each lies."""
    positions = _QUANTILES * (count - 1)
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)]).astype(np.int64)
    return ranks, positions % 1


def _interpolate(values: Array, fractions: Array) -> Array:
    below, above = values[:2], values[2:]
    return below + (above - below) * fractions


def _as_floats(bits: Array) -> Array:
    return bits.astype(np.uint32).view(np.float32).astype(np.float64)


def _bin_edges(first: int | np.integer, last: int | np.integer) -> Array:
    """Buckets at about equal ratios. Edges on bucket boundaries keep the counts exact."""
    low, high = np.log(_as_floats(np.array([first, last]) << 16))
    values = np.exp(np.linspace(low, high, _BINS))
    buckets = values.astype(np.float32).view(np.uint32) >> 16
    return np.array(sorted(set(buckets.tolist())))


def _bucket_histogram(cumulative: Array) -> Histogram:
    """The first bin takes the zeros, and the smallest per cent of the rest."""
    zeros, total = cumulative[0], cumulative[-1]
    last = np.searchsorted(cumulative, total) + 1
    first = np.searchsorted(cumulative, zeros + 0.01 * (total - zeros), side="right") + 1
    edges = _bin_edges(min(first, last), last)
    return _histogram(edges, cumulative[edges - 1])


def _histogram(edges: Array, counts_below: Array) -> Histogram:
    counts = np.diff(counts_below, prepend=0)
    return Histogram([0.0, *_as_floats(edges << 16).tolist()], counts.tolist())
