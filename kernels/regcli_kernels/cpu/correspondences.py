"""Correspondences between the most similar descriptors. BLAS computes the similarities."""

from __future__ import annotations

import numpy as np

from regcli_kernels.cpu.vec3 import Array
from regcli_kernels.runtime.cpu_loop import loop


@loop
def keep_best(
    bits: Array, first_row: int, row_best: Array, column_bits: Array, column_best: Array
) -> None:
    """The best column of each row, and the best row so far of each column; the first among equals.

    `bits` is a block of similarities, whose rows are numbered from `first_row`. They are never
    negative, so their float32 bits order them, and integer maxima vectorise.
    """
    for i in range(len(bits)):
        similarity = bits[i]
        row_number = np.int32(first_row + i)
        top = np.int32(0)
        for j in range(len(similarity)):
            top = max(top, similarity[j])
            column_best[j] = row_number if similarity[j] > column_bits[j] else column_best[j]
            column_bits[j] = max(column_bits[j], similarity[j])
        past_end = np.int32(len(similarity))
        best = past_end
        for j in range(len(similarity)):
            best = min(best, np.int32(j) if similarity[j] == top else past_end)
        row_best[i] = best
