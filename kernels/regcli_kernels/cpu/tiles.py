"""Scratch memory for three-vectors, by coordinate: x, y and z each fill one row of a flat array.

The width of a row is a constant at each call, which shows LLVM that rows do not overlap, so that it vectorises.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from regcli_kernels.cpu.vec3 import Array, Vec
from regcli_kernels.runtime.cpu_loop import helper

_LINE = 64  # bytes


def aligned(size: int, dtype: DTypeLike) -> Array:
    """An empty array in which no vector straddles two cache lines."""
    room = np.empty(size + _LINE, dtype)
    return room[-room.ctypes.data % _LINE // room.itemsize :][:size]


@helper
def place(width: int, row: int, i: int) -> Any:
    return np.uint64(row * width) + np.uint64(
        i
    )  # unsigned, or the test for a negative index stops vectorisation


@helper
def get(tile: Array, width: int, first: int, i: int) -> Vec:
    return (
        tile[place(width, first, i)],
        tile[place(width, first + 1, i)],
        tile[place(width, first + 2, i)],
    )


@helper
def put(tile: Array, width: int, first: int, i: int, p: Vec) -> None:
    (
        tile[place(width, first, i)],
        tile[place(width, first + 1, i)],
        tile[place(width, first + 2, i)],
    ) = p
