"""The array type, and helpers that keep work on large arrays in small pieces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def blocks(count: int, size: int = 1 << 16) -> Iterator[slice]:
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 where that holds every value of `dtype`, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def lengths(vectors: Array) -> Array:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def finite_rows(points: Array) -> Array:
    return np.isfinite(points[:, 0]) & np.isfinite(points[:, 1]) & np.isfinite(points[:, 2])


def bounds(points: Array) -> tuple[Array, Array, int]:
    """The lowest and highest corner of the finite rows, and how many there are."""
    low, high, count = np.full(3, np.inf), np.full(3, -np.inf), 0
    for rows in blocks(len(points)):
        columns = (
            points[rows].T.astype(np.float64, order="C").compress(finite_rows(points[rows]), axis=1)
        )
        low = np.minimum(low, columns.min(axis=1, initial=np.inf))
        high = np.maximum(high, columns.max(axis=1, initial=-np.inf))
        count += columns.shape[1]
    return low, high, count


def packed(rows: Array) -> Array:
    """C-contiguous, aligned and of `working_type`; a copy only if it has to be."""
    dtype = working_type(rows.dtype)
    if (
        rows.ndim == 2
        and rows.dtype == dtype
        and rows.strides[1] == dtype.itemsize
        and not rows.flags.c_contiguous
    ):
        # Coordinates within wider records: moving whole rows is several times faster than moving numbers.
        return rows.view(f"V{rows.shape[1] * dtype.itemsize}").copy().view(dtype)
    return np.require(rows, dtype, ["C", "A", "E"])
