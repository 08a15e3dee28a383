"""A table's dimensions, and the buckets that a key visits."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.errors import InputError

MOST_BUCKETS = 1 << 31


def whole(value: Any, name: str, low: int, high: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | np.integer)
        or not low <= int(value) <= high
    ):
        raise InputError(f"{name} cannot be {value!r}; give a whole number from {low} to {high:,}")
    return int(value)


class Geometry(NamedTuple):
    capacity: int  # buckets
    width: int  # slots in each
    limit: int  # buckets that a search may visit
    salt: int = 0

    @classmethod
    def checked(cls, capacity: Any, width: Any, limit: Any, seed: Any = 0) -> Geometry:
        capacity = whole(capacity, "capacity", 1, MOST_BUCKETS)
        if capacity & (capacity - 1):
            raise InputError(
                f"capacity counts buckets and must be a power of two, not {capacity}; use {1 << capacity.bit_length()}"
            )
        limit = (
            capacity
            if limit is None
            else min(whole(limit, "max_probes", 1, (1 << 63) - 1), capacity)
        )
        salt = (whole(seed, "seed", 0, (1 << 63) - 1) + 1) * 0x9E3779B97F4A7C15 % (1 << 63)
        return cls(capacity, whole(width, "bucket_size", 1, 32), limit, salt)

    @property
    def slots(self) -> int:
        return self.capacity * self.width

    def sequences(self, keys: Array) -> tuple[Array, Array]:
        """The first bucket and the odd step of unsigned keys: the two halves of SplitMix64's finaliser."""
        bits = keys.astype(np.uint64) + np.uint64(self.salt)
        bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> 31
        return bits.view(np.int64) & self.capacity - 1, (bits >> 32 | 1).view(np.int64)
