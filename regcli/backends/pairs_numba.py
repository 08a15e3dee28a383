"""Paired rows on all the CPU's cores. Only the passes over the data differ from the NumPy reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.backends.pairs import Pairs, Tally, add_tallies
from regcli.backends.pairs_numpy import NumpyPairs
from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks, packed
from regcli.core.losses import Loss
from regcli_kernels import layout
from regcli_kernels.cpu import pairs as loops

_BLOCK = 1 << 16
_TASK = 1 << 18  # rows that one thread takes at a time


class NumbaPairs(NumpyPairs):
    name = "numba"

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        self._ones = np.ones(_BLOCK, np.float32)

    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        chosen = np.array(buckets, np.int64)

        def count(task: list[slice]) -> tuple[list[Array], Array]:
            counts = np.zeros((max(len(buckets), 1), layout.BUCKETS), np.uint32)
            return [loops.tally(self._residuals(rows), threshold, chosen, counts) for rows in task], counts

        partials, counts = zip(*in_parallel(count, self._tasks(max(_TASK, len(self.pairs) // 16))), strict=True)
        return Tally(add_tallies(np.concatenate(partials)), np.array(counts).sum(axis=0, dtype=np.int64))

    def _moments(self, loss: Loss, delta: float) -> Array:
        def add(task: list[slice]) -> Array:
            return np.sum([loops.accumulate(*self._arguments(rows), loss.code, 1 / delta) for rows in task], axis=0)

        return np.sum(in_parallel(add, self._tasks(_TASK)), axis=0)

    def _residuals(self, rows: slice) -> Array:
        return loops.residuals(*self._arguments(rows))

    def _tasks(self, size: int) -> list[list[slice]]:
        every = list(blocks(len(self.pairs), _BLOCK))
        return [every[some] for some in blocks(len(every), size // _BLOCK)]

    def _arguments(self, rows: slice) -> tuple[Any, Any, Any, Any, Any]:
        """Rows in any other layout are packed a block at a time, so that no second copy of the input exists."""
        source, target, *weights = (_flat(self._take(array, rows)) for array in self.pairs.arrays)
        prior = weights[0] if weights else _flat(self._ones[: len(source) // 3])
        return source, target, prior, self.holes, tuple(self._state.values[: layout.SCALE].tolist())


def _flat(rows: Array) -> Array:
    flat = packed(rows).reshape(-1)
    flat.flags.writeable = False  # Numba compiles anew for each such flag
    return flat
