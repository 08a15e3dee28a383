"""Paired rows on all the CPU's cores. Only the passes over the data differ from the NumPy reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.backends.paired.base import Pairs, Tally, add_tallies
from regcli.backends.paired.reference import NumpyPairs
from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks, packed, working_type
from regcli.core.losses import Loss
from regcli_kernels import layout
from regcli_kernels.cpu import pairs as loops

_BLOCK = 1 << 16
_TASK = 1 << 18  # rows that one thread takes at a time


class NumbaPairs(NumpyPairs):
    name = "numba"

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        self._ones = np.ones(
            _BLOCK, np.result_type(*(working_type(points.dtype) for points in pairs.arrays[:2]))
        )

    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        chosen = np.array(buckets, np.int64)

        def count(task: list[slice]) -> tuple[Array, Array]:
            counts = np.zeros((max(len(buckets), 1), layout.BUCKETS), np.uint32)
            sums = np.zeros((len(task), layout.TALLY))
            for rows, own in zip(task, sums, strict=True):
                loops.tally(self._residuals(rows), float(threshold), chosen, counts, own)
            return sums, counts

        partials, counts = zip(
            *in_parallel(count, self._tasks(max(_TASK, len(self.pairs) // 16))), strict=True
        )
        return Tally(
            add_tallies(np.concatenate(partials)), np.array(counts).sum(axis=0, dtype=np.int64)
        )

    def _moments(self, loss: Loss, delta: float) -> Array:
        def add(task: list[slice]) -> Array:
            sums, scratch = np.zeros((len(task), layout.MOMENTS)), loops.scratch()
            for rows, own in zip(task, sums, strict=True):
                loops.accumulate(*self._arguments(rows), loss.code, 1 / delta, scratch, own)
            return sums.sum(axis=0)

        return np.sum(in_parallel(add, self._tasks(_TASK)), axis=0)

    def _residuals(self, rows: slice) -> Array:
        out = np.empty(rows.stop - rows.start)
        loops.residuals(*self._arguments(rows), out)
        return out

    def _tasks(self, size: int) -> list[list[slice]]:
        every = list(blocks(len(self.pairs), _BLOCK))
        return [every[some] for some in blocks(len(every), size // _BLOCK)]

    def _arguments(self, rows: slice) -> tuple[Any, Any, Any, Any, Any]:
        """Rows in any other layout are packed a block at a time, so that no second copy of the input exists.

        Mixed precisions are widened, so that three compiled forms serve; only weights may be wider than the points.
        """
        source, target, *weights = (packed(self._take(array, rows)) for array in self.pairs.arrays)
        dtype, prior = self._ones.dtype, weights[0] if weights else self._ones[: len(source)]
        source, target = (
            points.astype(dtype, copy=False).reshape(-1) for points in (source, target)
        )
        prior = prior.astype(np.promote_types(prior.dtype, dtype), copy=False)
        return source, target, prior, self.holes, tuple(self._state.values[: layout.SCALE].tolist())
