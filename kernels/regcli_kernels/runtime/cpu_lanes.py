"""Explicit SIMD for the CPU's loops: `WIDTH` float32 or int32 values in one variable.

Lanes take arithmetic and comparisons, with each other and with plain numbers, which are
converted to the lanes' type. A comparison gives a mask. LLVM maps lanes onto whatever registers the
processor has. The bodies here define what each function does, and `cpu_lanes_compiler` emits it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Lanes = Any

WIDTH = 16


def scratch(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Memory on the thread's stack, from the start of a cache line. Never ask within a loop."""
    return np.empty(shape, dtype)


def load(array: NDArray[Any], *index: Any) -> Lanes:
    """From that item on. The array must be contiguous, and reach that far."""
    return array[index[:-1]][index[-1] : index[-1] + WIDTH].copy()


def store(values: Lanes, array: NDArray[Any], *index: Any) -> None:
    array[index[:-1]][index[-1] : index[-1] + len(values)] = values


def splat(value: Any) -> Lanes:
    return np.full(WIDTH, value, np.float32 if isinstance(value, float | np.floating) else np.int32)


def numbers() -> Lanes:
    return np.arange(WIDTH, dtype=np.int32)


def where(mask: Lanes, one: Any, other: Any) -> Lanes:
    return np.where(mask, one, other)


def minimum(one: Lanes, other: Any) -> Lanes:
    """`other`, where `one` is NaN."""
    return np.where(one < other, one, other)


def maximum(one: Lanes, other: Any) -> Lanes:
    return np.where(one > other, one, other)


def sqrt(values: Lanes) -> Lanes:
    return np.sqrt(values)


def to_int(values: Lanes) -> Lanes:
    """Rounded towards zero."""
    return values.astype(np.int32)


def to_float(values: Lanes) -> Lanes:
    return values.astype(np.float32)


def floor(values: Lanes) -> Lanes:
    return np.floor(values)


def reinterpreted(values: Lanes) -> Lanes:
    """The same bits, as int32 if they were float32, and the reverse."""
    return values.view(np.int32 if values.dtype == np.float32 else np.float32)


def total(values: Lanes) -> Any:
    return values.sum(dtype=values.dtype)


def least(values: Lanes) -> Any:
    """Of integers."""
    return values.min()


def bits(mask: Lanes) -> int:
    """Bit k is lane k."""
    return int(mask @ (1 << np.arange(len(mask))))


def count(mask: Lanes) -> int:
    return int(mask.sum())


def bit_count(word: int) -> int:
    return word.bit_count()


def lowest_bit(word: int) -> int:
    """The place of the first bit that is set. There must be one."""
    return (word & -word).bit_length() - 1


def compress(mask: Lanes, values: Lanes) -> Lanes:
    """The chosen values first, in order. The other lanes may hold anything."""
    return values[np.argsort(~mask, kind="stable")]


def add_byte_products(sums: Lanes, one: Lanes, other: Lanes) -> Lanes:
    """Each int32 of `one` and `other` holds four bytes of up to 127. Adds their dot product."""
    products = one.view(np.uint8).astype(np.int32) * other.view(np.uint8)
    return sums + products.reshape(-1, 4).sum(axis=1, dtype=np.int32)
