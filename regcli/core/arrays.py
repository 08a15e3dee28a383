"""The array type, and helpers that keep work on large arrays in small pieces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def blocks(count: int, size: int = 1 << 16) -> Iterator[slice]:
    """Consecutive slices of at most `size` rows that cover `count` rows."""
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 where that holds every value of `dtype`, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def lengths(vectors: Array) -> Array:
    """Euclidean norms along the last axis."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def finite_rows(points: Array) -> Array:
    """A mask of the points whose three coordinates are all finite."""
    return np.isfinite(points[:, 0]) & np.isfinite(points[:, 1]) & np.isfinite(points[:, 2])


def bounds(points: Array) -> tuple[Array, Array, int]:
    """The lowest and highest corner of the finite rows, and how many such rows there are."""
    low = np.full(3, np.inf)
    high = np.full(3, -np.inf)
    count = 0
    for rows in blocks(len(points)):
        block = points[rows]
        columns = block.T.astype(np.float64, order="C").compress(finite_rows(block), axis=1)
        low = np.minimum(low, columns.min(axis=1, initial=np.inf))
        high = np.maximum(high, columns.max(axis=1, initial=-np.inf))
        count += columns.shape[1]
    return low, high, count


def packed(rows: Array) -> Array:
    """C-contiguous, aligned and of `working_type`; a copy only if it has to be."""
    dtype = working_type(rows.dtype)
    each_row_is_packed = (
        rows.ndim == 2 and rows.dtype == dtype and rows.strides[1] == dtype.itemsize
    )
    if each_row_is_packed and not rows.flags.c_contiguous:
        # The coordinates lie within wider records. Copying each row as one opaque item is several
        # times faster than copying number by number.
        return rows.view(f"V{rows.shape[1] * dtype.itemsize}").copy().view(dtype)
    return np.require(rows, dtype, ["C", "A", "E"])
