"""Slot reservation and the hash table on the CPU.

NumPy and Numba both give the result of taking the rows in order. `occ` has a 32-bit word for each
bucket, with a bit set for each taken slot.
"""

from __future__ import annotations

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.hashtable.inputs import Geometry
from regcli.core.arrays import Array, blocks

_MIN_BATCH = 2048  # requests, where a probe limit can make some of them fail


def _count_bits_by_unpacking(words: Array) -> Array:
    return np.unpackbits(words.view(np.uint8)).reshape(-1, 32).sum(axis=1, dtype=np.uint8)


count_bits = getattr(np, "bitwise_count", _count_bits_by_unpacking)  # NumPy 1.26 lacks it


def free_slots(occ: Array, bucket_size: int) -> Array:
    return count_bits(~occ & np.uint32((1 << bucket_size) - 1))


def reserve(
    occ: Array, start: Array, step: Array, geometry: Geometry, compiled: bool
) -> tuple[Array, Array]:
    """Each request's bucket, and its slot or -1. `occ` is updated; `start` and `step` are int64."""
    capacity, bucket_size, max_probes, _ = geometry
    bucket = start.copy()
    slot = np.full(len(start), -1)
    free = int(free_slots(occ, bucket_size).sum())
    done = 0
    # Work in batches, so that no request searches a table that is known to be full.
    while free and done < len(start):
        batch = free if max_probes == capacity else max(free, _MIN_BATCH)
        rows = slice(done, done + batch)
        if compiled:
            from regcli_kernels.cpu import hashtable

            hashtable.reserve(
                occ, start[rows], step[rows], bucket_size, max_probes, bucket[rows], slot[rows]
            )
        else:
            _reserve_in_rounds(occ, bucket[rows], step[rows], geometry, slot[rows])
        done = rows.stop
        free -= int(np.count_nonzero(slot[rows] >= 0))
    bucket[done:] = (start[done:] + max_probes * step[done:]) & (capacity - 1)
    return bucket, slot


def _reserve_in_rounds(
    occ: Array, bucket: Array, step: Array, geometry: Geometry, slot: Array
) -> None:
    """Deferred acceptance: a bucket keeps its earliest requests so far, and the others move on."""
    count = len(bucket)
    kept = np.zeros((geometry.capacity, geometry.bucket_size), np.int64)  # row + 1, or 0 for none
    probes = np.zeros(count, np.int64)
    moving = np.arange(count)
    while len(moving):
        # The moving requests compete with those that their buckets have kept.
        reached = np.sort(bucket[moving])
        holders = kept[reached[_run_starts(reached)]]
        rows = np.concatenate([moving, holders[holders > 0] - 1])

        # Sort by bucket and then by row, and rank the requests within each bucket.
        buckets, rows = np.divmod(np.sort(bucket[rows] * count + rows), count)
        position = np.arange(len(rows))
        rank = position - np.maximum.accumulate(np.where(_run_starts(buckets), position, 0))
        stays = rank < free_slots(occ[buckets], geometry.bucket_size)
        kept[buckets[stays], rank[stays]] = rows[stays] + 1
        slot[rows] = np.where(stays, rank, -1)

        moving = rows[~stays]
        bucket[moving] = (bucket[moving] + step[moving]) & (geometry.capacity - 1)
        probes[moving] += 1
        moving = moving[probes[moving] < geometry.max_probes]

    # `slot` holds ranks so far. Rank r gets the free bit that has r free bits below it.
    winners = np.flatnonzero(slot >= 0)
    rank = slot[winners]
    free = ~occ[bucket[winners]]
    for skipped in range(rank.max(initial=0)):
        free = np.where(rank > skipped, free & (free - 1), free)
    lowest_bit = free & ~(free - 1)
    slot[winners] = count_bits(lowest_bit - 1)
    np.bitwise_or.at(occ, bucket[winners], lowest_bit)


def _run_starts(buckets: Array) -> Array:
    """True at the first of each run of equal values."""
    return np.diff(buckets, prepend=-1) != 0


class CpuTable:
    """Occupancy bits, with the unsigned keys beside them."""

    def __init__(self, geometry: Geometry, itemsize: int, compiled: bool) -> None:
        self._geometry = geometry
        self._compiled = compiled
        self._occ = np.zeros(geometry.capacity, np.uint32)
        self._stored = np.zeros((geometry.capacity, geometry.bucket_size), f"u{itemsize}")

    def find(self, keys: Array) -> tuple[Array, Array]:
        """Each key's index or -1, and the number of buckets visited."""
        index = np.full(len(keys), -1)
        probes = np.zeros(len(keys), np.int64)
        search = _find_in_rounds
        if self._compiled:
            from regcli_kernels.cpu.hashtable import find as search

        def find_block(rows: slice) -> None:
            start, step = self._geometry.sequences(keys[rows])
            limit = self._geometry.max_probes
            out = (index[rows], probes[rows])
            search(self._occ, self._stored, keys[rows], start, step, limit, *out)

        in_parallel(find_block, blocks(len(keys)))
        return index, probes

    def insert(self, keys: Array) -> tuple[Array, Array, Array]:
        """Each row's index or -1, and the flags `inserted` and `unique`."""
        inserted = np.zeros(len(keys), bool)
        unique = np.zeros(len(keys), bool)
        insert = self._insert_with_numba if self._compiled else self._insert_with_numpy
        index = insert(keys, inserted, unique)
        return index, inserted, unique

    def _insert_with_numba(self, keys: Array, inserted: Array, unique: Array) -> Array:
        from regcli_kernels.cpu import hashtable

        index = np.empty(len(keys), np.int64)
        seen = np.zeros(self._geometry.slots // 8 + 1, np.uint8)  # a bit for each slot
        limit = self._geometry.max_probes
        for rows in blocks(len(keys)):
            start, step = self._geometry.sequences(keys[rows])
            out = (index[rows], inserted[rows], unique[rows])
            hashtable.insert(self._occ, self._stored, keys[rows], start, step, limit, seen, *out)
        return index

    def _insert_with_numpy(self, keys: Array, inserted: Array, unique: Array) -> Array:
        _, firsts, group = np.unique(keys, return_index=True, return_inverse=True)
        index = np.full(len(keys), -1)
        index[firsts], _ = self.find(keys[firsts])

        absent = np.sort(firsts[index[firsts] < 0])
        start, step = self._geometry.sequences(keys[absent])
        bucket, slot = reserve(self._occ, start, step, self._geometry, compiled=False)
        won = slot >= 0
        new, bucket, slot = absent[won], bucket[won], slot[won]
        self._stored[bucket, slot] = keys[new]
        index[new] = bucket * self._geometry.bucket_size + slot
        inserted[new] = True
        unique[firsts] = index[firsts] >= 0
        return index[firsts][group]


def _find_in_rounds(
    occ: Array,
    stored: Array,
    keys: Array,
    start: Array,
    step: Array,
    limit: int,
    index: Array,
    probes: Array,
) -> None:
    """The NumPy twin of Numba's `find`: each round probes once for every key still sought."""
    capacity, bucket_size = stored.shape
    rows = np.arange(len(keys))
    for probe in range(limit):
        bucket = (start[rows] + probe * step[rows]) & (capacity - 1)
        taken = count_bits(occ[bucket])
        equal = stored[bucket] == keys[rows, None]
        slot = equal.argmax(axis=1)
        found = equal.any(axis=1) & (slot < taken)
        index[rows[found]] = (bucket * bucket_size + slot)[found]
        probes[rows] = probe + 1
        rows = rows[~found & (taken == bucket_size)]  # a bucket with room ends the search
        if not len(rows):
            break
