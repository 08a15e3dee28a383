"""Residual statistics. Quantiles are exact to float32.

A positive float32 sorts as its bits do. So residuals are counted in buckets by the high 16 bits,
and a quantile is found by counting the low 16 bits within its bucket. Paired residuals are never
stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from regcli.backends.paired.base import Tally
from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks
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


def summarise_values(values: Array, threshold: float, total: int) -> tuple[Residuals | None, int]:
    """From float32 distances that are NaN beyond `threshold`: the statistics, and their count.

    `total` counts the points that could have had a distance.
    """
    pieces = blocks(len(values), max(1 << 17, len(values) // 16))
    sorted_pieces = in_parallel(lambda rows: _sorted_bits(values[rows]), pieces)
    parts, sums, squares = zip(*sorted_pieces, strict=True)
    count = sum(map(len, parts))
    if count == 0:
        return None, 0

    def count_below(bits: Array) -> Array:
        return np.sum([part.searchsorted(bits.astype(np.uint32)) for part in parts], axis=0)

    quantile_ranks, fractions = _quantile_ranks(count)
    zeros = int(count_below(np.array(1 << 16)))  # the first bucket
    first_edge_rank = min(zeros + (count - zeros) // 100, count - 1)
    ranks = np.r_[quantile_ranks, first_edge_rank, count - 1]
    bits = parts[0][ranks].astype(np.int64) if len(parts) == 1 else _select(count_below, ranks)
    found = _as_floats(bits)
    median, p95 = _interpolate(found[:4], fractions).tolist()
    edges = _bin_edges((bits[4] >> 16) + 1, (bits[5] >> 16) + 1)
    rmse = float(np.sqrt(sum(squares) / count))
    statistics = Residuals(
        rmse=rmse,
        mean=sum(sums) / count,
        median=median,
        p95=p95,
        max=float(found[5]),
        threshold=threshold,
        inlier_fraction=count / total,
        inlier_rmse=rmse,
        histogram=_histogram(edges, count_below(edges << 16)),
    )
    return statistics, count


def _quantile_ranks(count: int) -> tuple[Array, Array]:
    """The ranks below the quantiles and then those above, and how far between them each lies."""
    positions = _QUANTILES * (count - 1)
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)]).astype(np.int64)
    return ranks, positions % 1


def _interpolate(values: Array, fractions: Array) -> Array:
    below, above = values[:2], values[2:]
    return below + (above - below) * fractions


def _sorted_bits(values: Array) -> tuple[Array, float, float]:
    """The sorted bits of the values that are not NaN, their sum and the sum of their squares."""
    bits = np.sort(values.view(np.uint32))
    bits = bits[: bits.searchsorted(np.float32(np.inf).view(np.uint32))]
    wide = bits.view(np.float32).astype(np.float64)
    return bits, float(wide.sum()), float(np.einsum("i,i", wide, wide))


def _select(count_below: Callable[[Array], Array], ranks: Array) -> Array:
    """Radix selection: the bits at these ranks, found four bits at a time."""
    bits = np.zeros(len(ranks), np.int64)
    for shift in range(28, -1, -4):
        tried = bits[:, None] + (np.arange(16) << shift)
        digit = (count_below(tried) <= ranks[:, None]).sum(axis=1) - 1
        bits += digit << shift
    return bits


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
