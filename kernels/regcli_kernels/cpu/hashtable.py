"""Slot reservation and the hash table, one row at a time and in order.

`occ` has one word for each bucket, with a bit for each occupied slot, and `stored` is (buckets,
slots) keys. A row probes at most `limit` buckets, from its `start` on, `step` apart.
"""

from __future__ import annotations

import numpy as np

from regcli_kernels.cpu.vec3 import Array
from regcli_kernels.runtime.cpu_loop import helper, loop

_PREFETCH_ROWS = 256


@helper
def _take_slot(occ: Array, bucket: int, width: int) -> int:
    """Set the bucket's lowest clear bit and return its position; -1 if the bucket is full."""
    occupied = np.int64(occ[bucket])
    for slot in range(width):
        if not (occupied >> slot) & 1:
            occ[bucket] = occupied | (1 << slot)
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
            slots[row] = _take_slot(occ, bucket, width)
            if slots[row] >= 0:
                break
            bucket = (bucket + step[row]) & (len(occ) - 1)
        buckets[row] = bucket


@helper
def _search(
    occ: Array, stored: Array, key: int, bucket: int, step: int, limit: int
) -> tuple[int, int, int]:
    """The key's index or -1; the bucket with room that ended the search or -1; the probes made."""
    width = stored.shape[1]
    for probe in range(limit):
        occupied = np.int64(occ[bucket])
        for slot in range(width):
            if not (occupied >> slot) & 1:
                return -1, bucket, probe + 1
            if stored[bucket, slot] == key:
                return bucket * width + slot, -1, probe + 1
        bucket = (bucket + step) & (len(occ) - 1)
    return -1, -1, limit


@helper
def _prefetch(occ: Array, stored: Array, start: Array, row: int, scratch: Array) -> None:
    """Read the next rows' first buckets in a loop without branches, so that cache misses overlap.

    The stores to `scratch` only keep the compiler from dropping the reads.
    """
    if row % _PREFETCH_ROWS == 0:
        for later in range(row, min(row + _PREFETCH_ROWS, len(start))):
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
        _prefetch(occ, stored, start, row, index)
        index[row], _, probes[row] = _search(occ, stored, keys[row], start[row], step[row], limit)


@loop
def insert(
    occ: Array,
    stored: Array,
    keys: Array,
    start: Array,
    step: Array,
    limit: int,
    seen: Array,
    index: Array,
    inserted: Array,
    unique: Array,
) -> None:
    """`inserted` and `unique` start as false.

    `seen` has a bit for each slot, which is set once a row of this batch has reached that slot.
    """
    width = stored.shape[1]
    for row in range(len(keys)):
        _prefetch(occ, stored, start, row, index)
        found, free_bucket, _ = _search(occ, stored, keys[row], start[row], step[row], limit)
        if free_bucket >= 0:
            slot = _take_slot(occ, free_bucket, width)
            stored[free_bucket, slot] = keys[row]
            inserted[row] = True
            found = free_bucket * width + slot
        index[row] = found
        if found >= 0:
            byte = found >> 3
            bit = found & 7
            unique[row] = not (seen[byte] >> bit) & 1
            seen[byte] |= 1 << bit
