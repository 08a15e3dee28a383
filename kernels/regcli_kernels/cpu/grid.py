"""The neighbour grid on the CPU, and exact searches in it: the twin of `jit/grid.py` and `jit/search.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.compiled import helper, loop
from regcli_kernels.cpu.vec3 import Array, Vec, dot, moved, row, sub, times

Shape = tuple[Any, int, int, int]  # cells per unit, rows, step_y, step_z
Grid = tuple[Array, Array, Shape]  # points in bucket order, where each bucket starts, and the shape

_FAR = np.float32(1 << 30)
_ONE = np.float32(1)


@helper
def cell_of(p: Vec, shape: Shape) -> Vec:
    """x is clamped to the table, which keeps neighbours neighbours."""
    x, y, z = times(p, shape[0])
    x = min(max(np.int64(np.floor(min(max(x, -_FAR), _FAR))) + shape[1] // 2, layout.GRID_REACH), shape[1] - 4)
    return x, np.int64(np.floor(min(max(y, -_FAR), _FAR))), np.int64(np.floor(min(max(z, -_FAR), _FAR)))


@helper
def bucket_of(cell: Vec, dy: int, dz: int, shape: Shape) -> Any:
    return cell[0] + (((cell[1] + dy) * shape[2] + (cell[2] + dz) * shape[3]) & (shape[1] - 1))


@loop
def build(points: Array, shape: Shape) -> tuple[Array, Array]:
    """A stable counting sort by bucket. NaN rows are left out."""
    starts, buckets = np.zeros(2 * shape[1] + 2, np.int32), np.empty(len(points), np.int32)
    for i in range(len(points)):
        buckets[i] = -1 if np.isnan(points[i, 0]) else bucket_of(cell_of(row(points, i), shape), 0, 0, shape)
        starts[buckets[i] + 2] += buckets[i] >= 0
    for bucket in range(2, len(starts)):
        starts[bucket] += starts[bucket - 1]
    ordered = np.empty((starts[-1], 3), np.float32)
    for i in range(len(points)):
        if buckets[i] >= 0:
            at = starts[buckets[i] + 1]
            starts[buckets[i] + 1] = at + 1
            ordered[at, 0], ordered[at, 1], ordered[at, 2] = row(points, i)
    return ordered, starts[:-1]


@helper
def _gap(inside: Any, step: int) -> Any:
    """From a place within a cell to the next cell in this direction, in cells and a little short."""
    gap = inside if step < 0 else _ONE - inside if step > 0 else np.float32(0)
    return max(gap - np.float32(0.01), np.float32(0))


@helper
def _run(p: Vec, cell: Vec, turn: int, limit: Any, starts: Array, shape: Shape) -> tuple[Any, Any]:
    """The points of the `turn`-th of nine runs, the query's own first, without cells beyond the squared `limit`."""
    dy, dz = (turn + 1) % 3 - 1, (turn // 3 + 1) % 3 - 1
    x, y, z = times(p, shape[0])
    room = limit * shape[0] * shape[0] - _gap(y - np.floor(y), dy) ** 2 - _gap(z - np.floor(z), dz) ** 2
    if room < 0:
        return np.int32(0), np.int32(0)
    bucket, inside = bucket_of(cell, dy, dz, shape), x - np.floor(x)
    first, last = bucket - (_gap(inside, -1) ** 2 < room), bucket + (_gap(inside, 1) ** 2 < room)
    return starts[np.uint64(first)], starts[np.uint64(last + 1)]


@helper
def nearest(p: Vec, limit: Any, grid: Grid) -> tuple[int, Any]:
    """The nearest point within the squared distance `limit`, a cell at most, or -1; and its squared distance."""
    points, starts, shape = grid
    cell, best = cell_of(p, shape), -1
    for turn in range(9):
        first, last = _run(p, cell, turn, limit, starts, shape)
        for j in range(first, last):
            offset = sub(row(points, j), p)
            squared = dot(offset, offset)
            best = j if squared < limit else best
            limit = squared if squared < limit else limit
    return best, limit


@loop
def neighbours(queries: Array, radius: float, grid: Grid, out: Array) -> None:
    """Each query's nearest points within `radius`, a cell at most: as many as `out` is wide, nearest first, then -1."""
    points, starts, shape = grid
    last_place = out.shape[1] - 1
    kept = np.empty(out.shape[1], np.float32)
    for i in range(len(queries)):
        p, found = row(queries, i), out[i]
        cell, count = cell_of(p, shape), 0
        kept[:], found[:] = radius * radius, -1
        for turn in range(9):
            first, last = _run(p, cell, turn, kept[last_place], starts, shape)
            for j in range(first, last):
                offset = sub(row(points, j), p)
                squared = dot(offset, offset)
                if squared < kept[last_place]:
                    at = np.uint64(min(count, last_place))
                    while at > 0 and kept[at - np.uint64(1)] > squared:
                        kept[at], found[at] = kept[at - np.uint64(1)], found[at - np.uint64(1)]
                        at -= np.uint64(1)
                    kept[at], found[at] = squared, j
                    count += 1


@loop
def reach(source: Array, pose: Array, radius: float, grid: Grid, distances: Array) -> Array:
    """Fill in each distance that is still NaN and is under `radius`. Returns the `layout.SPREAD` of those points."""
    sums = np.zeros(layout.SPREAD)
    for i in range(len(source)):
        if np.isnan(distances[i]) and not np.isnan(source[i, 0]):
            j, squared = nearest(moved(pose, row(source, i)), np.float32(radius * radius), grid)
            if j >= 0:
                distances[i] = np.sqrt(squared)
                x, y, z = times(row(grid[0], j), 1.0)
                for k, value in enumerate((1.0, x, y, z, x * x, x * y, x * z, y * y, y * z, z * z)):
                    sums[k] += value
    return sums
