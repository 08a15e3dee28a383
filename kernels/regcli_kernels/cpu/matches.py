"""Matching descriptors on the CPU: with a matrix product before it, the twin of `gpu/matches.py`."""

from __future__ import annotations

import numpy as np

from regcli_kernels.cpu.vec3 import Array
from regcli_kernels.runtime.cpu_loop import loop


@loop
def keep_best(
    bits: Array, first: int, row_best: Array, column_bits: Array, column_best: Array
) -> None:
    """The best column of each row, and the best row so far of each column, for rows numbered from `first`.

    Similarities are never negative, so their float32 bits order them, and integer maxima vectorise.
    """
    for i in range(len(bits)):
        similar, top, number = bits[i], np.int32(0), np.int32(first + i)
        for j in range(len(similar)):
            top = max(top, similar[j])
            column_best[j] = number if similar[j] > column_bits[j] else column_best[j]
            column_bits[j] = max(column_bits[j], similar[j])
        best = np.int32(len(similar))
        for j in range(len(similar)):
            best = min(best, np.int32(j) if similar[j] == top else np.int32(len(similar)))
        row_best[i] = best
