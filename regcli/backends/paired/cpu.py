"""Paired rows on all the CPU's cores. Only the passes over the data differ from the reference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from regcli.backends.paired.base import Holes, Pairs, Tally, add_tallies
from regcli.backends.paired.reference import NumpyPairs
from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks, packed, working_type
from regcli.core.losses import Loss
from regcli_kernels import layout
from regcli_kernels.cpu import pairs as loops

_BLOCK = 1 << 16  # rows in one call of a loop
_TASK = 1 << 18  # rows that one thread takes at a time


class NumbaPairs(NumpyPairs):
    name = "numba"

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        source_type = working_type(pairs.source.dtype)
        target_type = working_type(pairs.target.dtype)
        self._dtype = np.promote_types(source_type, target_type)
        self._unit_weights = np.ones(_BLOCK, self._dtype)

    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        fine_buckets = np.array(buckets, np.int64)

        def count(task: list[slice]) -> tuple[Array, Array]:
            counts = np.zeros((max(len(buckets), 1), layout.BUCKETS), np.uint32)
            sums = np.zeros((len(task), layout.TALLY))
            for k, rows in enumerate(task):
                loops.tally(self._residuals(rows), float(threshold), fine_buckets, counts, sums[k])
            return sums, counts

        # Each task has a histogram of its own, so there are only about 16 of them.
        tasks = self._tasks(max(_TASK, len(self.pairs) // 16))
        partials, counts = zip(*in_parallel(count, tasks), strict=True)
        sums = add_tallies(np.concatenate(partials))
        return Tally(sums, np.array(counts).sum(axis=0, dtype=np.int64))

    def _moments(self, loss: Loss, delta: float) -> Array:
        def add(task: list[slice]) -> Array:
            sums = np.zeros((len(task), layout.MOMENTS))
            scratch = loops.scratch()
            for k, rows in enumerate(task):
                loops.accumulate(*self._arguments(rows), loss.code, 1 / delta, scratch, sums[k])
            return sums.sum(axis=0)

        return np.sum(in_parallel(add, self._tasks(_TASK)), axis=0)

    def _residuals(self, rows: slice) -> Array:
        out = np.empty(rows.stop - rows.start)
        loops.residuals(*self._arguments(rows), out)
        return out

    def _tasks(self, size: int) -> list[list[slice]]:
        """All the blocks, in lists of about `size` rows."""
        every_block = list(blocks(len(self.pairs), _BLOCK))
        return [every_block[part] for part in blocks(len(every_block), size // _BLOCK)]

    def _arguments(self, rows: slice) -> tuple[Array, Array, Array, Holes, tuple[float, ...]]:
        """The first arguments of the loops, for one block.

        Other layouts are packed a block at a time, so that no second copy of the input exists.
        Mixed precisions are widened, so that three compiled forms serve: only the weights may be
        wider than the points.
        """
        source = packed(self._take(self.pairs.source, rows)).astype(self._dtype, copy=False)
        target = packed(self._take(self.pairs.target, rows)).astype(self._dtype, copy=False)
        if self.pairs.weights is None:
            weights = self._unit_weights[: len(source)]
        else:
            weights = packed(self._take(self.pairs.weights, rows))
            weights = weights.astype(np.promote_types(weights.dtype, self._dtype), copy=False)
        state = tuple(self._state.values[: layout.SCALE].tolist())
        return source.reshape(-1), target.reshape(-1), weights, self.holes, state
