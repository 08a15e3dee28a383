"""Three-vectors as tuples, which Numba keeps in registers, and tiles of them.

A tile is scratch memory in a flat array, in which x, y and z each fill one row. The width of a row
is a constant at each call. That shows LLVM that the rows do not overlap, so it can vectorise.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from regcli_kernels.runtime.cpu_lanes import load, store
from regcli_kernels.runtime.cpu_loop import helper

Array = NDArray[Any]
Vec = tuple[Any, Any, Any]

_CACHE_LINE = 64  # bytes


@helper
def row(points: Array, i: Any) -> Vec:
    at = np.uint64(i)
    return points[at, 0], points[at, 1], points[at, 2]


@helper
def column(table: Array, first_row: int, j: Any) -> Vec:
    at = np.uint64(j)
    return table[first_row, at], table[first_row + 1, at], table[first_row + 2, at]


@helper
def lanes_at(table: Array, first_row: int, j: int) -> Vec:
    """The vectors in `WIDTH` columns from j on."""
    return load(table, first_row, j), load(table, first_row + 1, j), load(table, first_row + 2, j)


@helper
def put_lanes(table: Array, first_row: int, j: int, p: Vec) -> None:
    store(p[0], table, first_row, j)
    store(p[1], table, first_row + 1, j)
    store(p[2], table, first_row + 2, j)


@helper
def put_column(table: Array, first_row: int, j: int, p: Vec) -> None:
    at = np.uint64(j)
    table[first_row, at], table[first_row + 1, at], table[first_row + 2, at] = p


@helper
def block(task: int, size: int, count: int) -> tuple[int, int]:
    """Where a task's rows start and end, if each takes `size` of `count`."""
    return task * size, min((task + 1) * size, count)


@helper
def fill(values: Array, value: Any) -> None:
    """values[:] = value, which would take far longer to compile."""
    for i in range(len(values)):
        values[i] = value


@helper
def sub(a: Vec, b: Vec) -> Vec:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@helper
def times(a: Vec, k: Any) -> Vec:
    return a[0] * k, a[1] * k, a[2] * k


@helper
def add_times(a: Vec, b: Vec, k: Any) -> Vec:
    """a + k b."""
    return a[0] + b[0] * k, a[1] + b[1] * k, a[2] + b[2] * k


@helper
def dot(a: Vec, b: Vec) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@helper
def cross(a: Vec, b: Vec) -> Vec:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@helper
def rotate(pose: Array, a: Vec) -> Vec:
    """Apply the linear part of a `layout.POSE`, which includes its scale."""
    x = dot((pose[0], pose[1], pose[2]), a)
    y = dot((pose[3], pose[4], pose[5]), a)
    z = dot((pose[6], pose[7], pose[8]), a)
    return x, y, z


@helper
def transform(pose: Array, a: Vec) -> Vec:
    """Apply a `layout.POSE`, and round to float32."""
    x, y, z = rotate(pose, a)
    return np.float32(x + pose[9]), np.float32(y + pose[10]), np.float32(z + pose[11])


def empty_tile(size: int, dtype: DTypeLike) -> Array:
    """It starts on a cache line, so that no SIMD load straddles two."""
    memory = np.empty(size + _CACHE_LINE, dtype)
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[start : start + size]


@helper
def tile_index(width: int, tile_row: int, i: int) -> Any:
    return np.uint64(tile_row * width) + np.uint64(i)


@helper
def tile_get(tile: Array, width: int, first_row: int, i: int) -> Vec:
    x = tile[tile_index(width, first_row, i)]
    y = tile[tile_index(width, first_row + 1, i)]
    z = tile[tile_index(width, first_row + 2, i)]
    return x, y, z


@helper
def tile_put(tile: Array, width: int, first_row: int, i: int, p: Vec) -> None:
    tile[tile_index(width, first_row, i)] = p[0]
    tile[tile_index(width, first_row + 1, i)] = p[1]
    tile[tile_index(width, first_row + 2, i)] = p[2]
