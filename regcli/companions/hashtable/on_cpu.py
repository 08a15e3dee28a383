"""Reservation and the table on the CPU. NumPy and Numba both give the result of taking the rows in order."""

from __future__ import annotations

import numpy as np

from regcli.backends.threads import in_parallel
from regcli.companions.hashtable.geometry import Geometry
from regcli.core.arrays import Array, blocks

_LEAST_PART = 2048


def free_slots(occ: Array, width: int) -> Array:
    return np.bitwise_count(~occ & np.uint32((1 << width) - 1))


def reserve(
    occ: Array, start: Array, step: Array, shape: Geometry, compiled: bool
) -> tuple[Array, Array]:
    """Each request's bucket, and its slot or -1. `occ` is updated; `start` and `step` are int64."""
    bucket, slot = start.copy(), np.full(len(start), -1)
    done, free = 0, int(free_slots(occ, shape.width).sum())
    while free and done < len(
        start
    ):  # in parts, so that no request searches a table that is known to be full
        rows = slice(
            done, done + (free if shape.limit == shape.capacity else max(free, _LEAST_PART))
        )
        if compiled:
            from regcli_kernels.cpu import hashtable

            hashtable.reserve(
                occ, start[rows], step[rows], shape.width, shape.limit, bucket[rows], slot[rows]
            )
        else:
            _reserve_in_rounds(occ, bucket[rows], step[rows], shape, slot[rows])
        done, free = rows.stop, free - int(np.count_nonzero(slot[rows] >= 0))
    bucket[done:] = (start[done:] + shape.limit * step[done:]) & shape.capacity - 1
    return bucket, slot


def _reserve_in_rounds(
    occ: Array, bucket: Array, step: Array, shape: Geometry, slot: Array
) -> None:
    """Deferred acceptance: a bucket keeps its earliest requests so far, and the others move on."""
    count = len(bucket)
    kept = np.zeros((shape.capacity, shape.width), np.int64)  # rows, counted from 1
    moving, probes = np.arange(count), np.zeros(count, np.int64)
    while len(moving):
        reached = np.sort(bucket[moving])
        rivals = kept[reached[np.diff(reached, prepend=-1) != 0]]
        rows = np.concatenate([moving, rivals[rivals > 0] - 1])
        at, rows = np.divmod(np.sort(bucket[rows] * count + rows), count)
        places = np.arange(len(rows))
        rank = places - np.maximum.accumulate(np.where(np.diff(at, prepend=-1) != 0, places, 0))
        stays = rank < free_slots(occ[at], shape.width)
        kept[at[stays], rank[stays]] = rows[stays] + 1
        slot[rows] = np.where(stays, rank, -1)
        moving = rows[~stays]
        bucket[moving] = (bucket[moving] + step[moving]) & shape.capacity - 1
        probes[moving] += 1
        moving = moving[probes[moving] < shape.limit]
    winners = np.flatnonzero(slot >= 0)
    free, rank = ~occ[bucket[winners]], slot[winners]
    for passed in range(
        rank.max(initial=0)
    ):  # a request of rank r gets the clear bit that has r others below it
        free = np.where(rank > passed, free & free - 1, free)
    bit = free & ~(free - 1)
    slot[winners] = np.bitwise_count(bit - 1)
    np.bitwise_or.at(occ, bucket[winners], bit)


class CpuTable:
    """Occupancy bits, and unsigned keys beside them."""

    def __init__(self, shape: Geometry, itemsize: int, compiled: bool) -> None:
        self._shape, self._compiled = shape, compiled
        self._occ = np.zeros(shape.capacity, np.uint32)
        self._stored = np.zeros((shape.capacity, shape.width), f"u{itemsize}")

    def find(self, keys: Array) -> tuple[Array, Array]:
        """Each key's index or -1, and the number of buckets visited."""
        index, probes = np.full(len(keys), -1), np.zeros(len(keys), np.int64)
        search = self._find_in_rounds
        if self._compiled:
            from regcli_kernels.cpu.hashtable import find as search

        def some(rows: slice) -> None:
            start, step = self._shape.sequences(keys[rows])
            search(
                self._occ,
                self._stored,
                keys[rows],
                start,
                step,
                self._shape.limit,
                index[rows],
                probes[rows],
            )

        in_parallel(some, blocks(len(keys)))
        return index, probes

    @staticmethod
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
        rows, width = np.arange(len(keys)), stored.shape[1]
        for probe in range(limit):
            bucket = (start[rows] + probe * step[rows]) & len(occ) - 1
            taken, equal = np.bitwise_count(occ[bucket]), stored[bucket] == keys[rows, None]
            slot = equal.argmax(axis=1)
            found = equal.any(axis=1) & (slot < taken)
            index[rows[found]], probes[rows] = (bucket * width + slot)[found], probe + 1
            if not len(rows := rows[~found & (taken == width)]):
                break

    def insert(self, keys: Array) -> tuple[Array, Array, Array]:
        """Each row's index or -1, and the flags `inserted` and `unique`."""
        shape, inserted, unique = self._shape, np.zeros(len(keys), bool), np.zeros(len(keys), bool)
        if self._compiled:
            from regcli_kernels.cpu import hashtable

            index, seen = np.empty(len(keys), np.int64), np.zeros(shape.slots // 8 + 1, np.uint8)
            for rows in blocks(len(keys)):
                batch, out = (
                    (keys[rows], *shape.sequences(keys[rows])),
                    (index[rows], inserted[rows], unique[rows]),
                )
                hashtable.insert(self._occ, self._stored, *batch, shape.limit, seen, *out)
            return index, inserted, unique
        _, firsts, group = np.unique(keys, return_index=True, return_inverse=True)
        index = np.full(len(keys), -1)
        index[firsts] = self.find(keys[firsts])[0]
        absent = np.sort(firsts[index[firsts] < 0])
        bucket, slot = reserve(self._occ, *shape.sequences(keys[absent]), shape, compiled=False)
        new, bucket, slot = absent[slot >= 0], bucket[slot >= 0], slot[slot >= 0]
        self._stored[bucket, slot], index[new], inserted[new] = (
            keys[new],
            bucket * shape.width + slot,
            True,
        )
        unique[firsts] = index[firsts] >= 0
        return index[firsts][group], inserted, unique
