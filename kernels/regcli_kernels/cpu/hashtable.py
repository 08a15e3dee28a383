"""Slot reservation and the hash table, one row at a time and in order."""

from __future__ import annotations

import numpy as np

from regcli_kernels.cpu.vec3 import Array
from regcli_kernels.runtime.cpu_loop import helper, loop

_AHEAD = 256


@helper
def _take(occ: Array, bucket: int, width: int) -> int:
    """Set the lowest clear bit and return its place; -1 in a full bucket."""
    word = np.int64(occ[bucket])
    for slot in range(width):
        if not word >> slot & 1:
            occ[bucket] = word | 1 << slot
            return slot
    return -1


@loop
def reserve(
    occ: Array, start: Array, step: Array, width: int, limit: int, buckets: Array, slots: Array
) -> None:
    """`slots` starts at -1, which failed requests keep."""
    for row in range(len(start)):
        bucket = start[row]
        for _ in range(limit):
            slots[row] = _take(occ, bucket, width)
            if slots[row] >= 0:
                break
            bucket = (bucket + step[row]) & (len(occ) - 1)
        buckets[row] = bucket


@helper
def _search(
    occ: Array, stored: Array, key: int, bucket: int, step: int, limit: int
) -> tuple[int, int, int]:
    """The key's index or -1; the bucket with room that ended the search or -1; and the buckets visited."""
    width = stored.shape[1]
    for probe in range(limit):
        word = np.int64(occ[bucket])
        for slot in range(width):
            if not word >> slot & 1:
                return -1, bucket, probe + 1
            if stored[bucket, slot] == key:
                return bucket * width + slot, -1, probe + 1
        bucket = (bucket + step) & (len(occ) - 1)
    return -1, -1, limit


@helper
def _fetch_ahead(occ: Array, stored: Array, start: Array, row: int, scratch: Array) -> None:
    """Now and then, read the next rows' first buckets in a loop without branches, so that the cache misses overlap."""
    if row % _AHEAD == 0:
        for later in range(row, min(row + _AHEAD, len(start))):
            bucket = np.uint64(start[later])
            scratch[later] = np.int64(occ[bucket]) + np.int64(stored[bucket, 0])


@loop
def find(
    occ: Array,
    stored: Array,
    keys: Array,
    start: Array,
    step: Array,
    limit: int,
    index: Array,
    probes: Array,
) -> None:
    for row in range(len(keys)):
        _fetch_ahead(occ, stored, start, row, index)
        index[row], _, probes[row] = _search(occ, stored, keys[row], start[row], step[row], limit)


@loop
def insert(
    occ: Array, stored: Array, keys: Array, start: Array, step: Array, limit: int, seen: Array, index: Array,
    inserted: Array, unique: Array,
) -> None:  # fmt: skip
    """`seen` has a bit for each slot that an earlier row of this batch has reached. The flags start as false."""
    width = stored.shape[1]
    for row in range(len(keys)):
        _fetch_ahead(occ, stored, start, row, index)
        at, bucket, _ = _search(occ, stored, keys[row], start[row], step[row], limit)
        if bucket >= 0:
            slot = _take(occ, bucket, width)
            stored[bucket, slot], at, inserted[row] = keys[row], bucket * width + slot, True
        index[row] = at
        if at >= 0:
            unique[row] = not seen[at >> 3] >> (at & 7) & 1
            seen[at >> 3] |= 1 << (at & 7)
