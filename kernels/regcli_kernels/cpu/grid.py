"""The neighbour grid on the CPU, and exact searches in it: the twin of `gpu/grid.py` and `gpu/search.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, Vec, moved, row, times
from regcli_kernels.runtime.cpu_loop import helper, loop, routine

Shape = tuple[Any, int, int, int]  # cells per unit, rows, step_y, step_z
Grid = tuple[Array, Array, Shape]  # points in bucket order, where each bucket starts, and the shape
Gaps = tuple[Any, Any]

_FAR = np.float32(1 << 30)
_ZERO, _MARGIN, _ONE = np.float32(0), np.float32(0.01), np.float32(1)
_LAST_BITS = np.iinfo(np.int32).max


@helper
def cell_of(p: Vec, shape: Shape) -> Vec:
    """x is clamped to the table, which keeps neighbours neighbours."""
    x, y, z = times(p, shape[0])
    x = min(
        max(np.int64(np.floor(min(max(x, -_FAR), _FAR))) + shape[1] // 2, layout.GRID_REACH),
        shape[1] - 4,
    )
    return (
        x,
        np.int64(np.floor(min(max(y, -_FAR), _FAR))),
        np.int64(np.floor(min(max(z, -_FAR), _FAR))),
    )


@helper
def bucket_of(cell: Vec, dy: int, dz: int, shape: Shape) -> Any:
    return cell[0] + (((cell[1] + dy) * shape[2] + (cell[2] + dz) * shape[3]) & (shape[1] - 1))


@loop
def locate(points: Array, pose: Array, shape: Shape, buckets: Array) -> None:
    """The bucket of each moved point, or -1 if it is not finite."""
    for i in range(len(points)):
        p = moved(pose, row(points, i))
        finite = abs(p[0]) + abs(p[1]) + abs(p[2]) < np.inf
        buckets[i] = bucket_of(cell_of(p, shape), 0, 0, shape) if finite else -1


@loop
def sort(keys: Array, shift: int, starts: Array, order: Array) -> None:
    """A stable counting sort of the rows by `keys >> shift`, without the negative ones.

    `starts` comes as zeros, two more than there are values, and ends as each value's first place in `order`.
    """
    for i in range(len(keys)):
        starts[np.uint64((keys[i] >> shift) + 2)] += keys[i] >= 0
    for value in range(2, len(starts)):
        starts[value] += starts[value - 1]
    for i in range(len(keys)):
        if keys[i] >= 0:
            at = np.uint64((keys[i] >> shift) + 1)
            order[np.uint64(starts[at])] = i
            starts[at] += 1


@loop
def gather(points: Array, rows: Array, out: Array) -> None:
    """`numpy.take`, but with many cache misses under way at once."""
    for i in range(len(rows)):
        out[i, 0], out[i, 1], out[i, 2] = row(points, rows[i])


@helper
def _gaps(place: Any) -> Gaps:
    """Squared distances in cells, a little short, from a place to the cell before its own and to the one after."""
    inside = place - np.floor(place)
    before, after = max(inside - _MARGIN, _ZERO), max(_ONE - _MARGIN - inside, _ZERO)
    return before * before, after * after


@helper
def _side(gaps: Gaps, turn: int) -> tuple[int, Any]:
    """The step to the own cell, the next or the previous, in that order of turns; and the gap to it."""
    return (0, _ZERO) if turn == 0 else (1, gaps[1]) if turn == 1 else (-1, gaps[0])


@helper
def _run(bucket: Any, gaps: Gaps, room: Any, starts: Array) -> tuple[Any, Any]:
    """The points of a bucket, and of those beside it whose gaps are under `room`."""
    first, last = bucket - (gaps[0] < room), bucket + (gaps[1] < room)
    return np.uint64(starts[np.uint64(first)]), np.uint64(starts[np.uint64(last + 1)])


@helper
def _squared(points: Array, j: Any, p: Vec) -> Any:
    x, y, z = points[j, 0] - p[0], points[j, 1] - p[1], points[j, 2] - p[2]
    return x * x + y * y + z * z


@helper
def _closer(points: Array, run: tuple[Any, Any], p: Vec, best: Any, limit: Any) -> tuple[int, Any]:
    for j in range(run[0], run[1]):
        squared = _squared(points, j, p)
        best = np.int64(j) if squared < limit else best
        limit = squared if squared < limit else limit
    return best, limit


@helper
def nearest(p: Vec, limit: Any, grid: Grid) -> tuple[int, Any]:
    """The nearest point within the squared distance `limit`, a cell at most, or -1; and its squared distance."""
    points, starts, shape = grid
    cell, per_area = cell_of(p, shape), shape[0] * shape[0]
    x, y, z = _gaps(p[0] * shape[0]), _gaps(p[1] * shape[0]), _gaps(p[2] * shape[0])
    best, limit = _closer(
        points, _run(bucket_of(cell, 0, 0, shape), x, _ZERO, starts), p, -1, limit
    )
    for k in range(3):  # what the own cell held rules out most others
        dz, gap_z = _side(z, k)
        for j in range(3 if gap_z <= limit * per_area else 0):
            dy, gap_y = _side(y, j)
            room = limit * per_area - gap_y - gap_z
            if room >= (_ZERO if j + k else min(x[0], x[1])):
                best, limit = _closer(
                    points, _run(bucket_of(cell, dy, dz, shape), x, room, starts), p, best, limit
                )
    return best, limit


@routine
def _keep_nearest(scratch: Array, count: int) -> int:
    """Sort the first `count` candidates, by counting for each how many come before it, which needs no branch."""
    for i in range(count, scratch.shape[1]):
        scratch[0, i] = _LAST_BITS
    for i in range(count):
        bits, rank = scratch[0, i], np.int32(0)
        for k in range(scratch.shape[1]):
            rank = np.int32(rank + (scratch[0, k] < np.int32(bits + (np.int32(k) < np.int32(i)))))
        scratch[2, np.uint64(rank)], scratch[3, np.uint64(rank)] = bits, scratch[1, i]
    for i in range(layout.NEIGHBOURS):
        scratch[0, i], scratch[1, i] = scratch[2, i], scratch[3, i]
    return min(count, layout.NEIGHBOURS)


def scratch() -> Array:
    """Rows of candidates: the float32 bits of their squared distances, their numbers, and both again when sorted."""
    return np.empty((4, 2 * layout.NEIGHBOURS), np.int32)


@loop
def neighbours(queries: Array, radius: float, grid: Grid, scratch: Array, out: Array) -> None:
    """Each query's `layout.NEIGHBOURS` nearest points within `radius`, a cell at most: nearest first, then -1."""
    points, starts, shape = grid
    for i in range(len(queries)):
        p, limit, count = row(queries, i), np.float32(radius * radius), 0
        cell, x, y, z = (
            cell_of(p, shape),
            _gaps(p[0] * shape[0]),
            _gaps(p[1] * shape[0]),
            _gaps(p[2] * shape[0]),
        )
        for turn in range(9):
            (dy, gap_y), (dz, gap_z) = _side(y, turn % 3), _side(z, turn // 3)
            room = limit * shape[0] * shape[0] - gap_y - gap_z
            if room < 0:
                continue
            first, last = _run(bucket_of(cell, dy, dz, shape), x, room, starts)
            for j in range(first, last):
                squared = _squared(points, j, p)
                scratch[0, np.uint64(count)], scratch[1, np.uint64(count)] = (
                    np.float32(squared).view(np.int32),
                    j,
                )
                count += squared < limit
                if count == scratch.shape[1]:
                    count = _keep_nearest(scratch, count)
                    limit = np.int32(scratch[0, layout.NEIGHBOURS - 1]).view(np.float32)
        count = _keep_nearest(scratch, count)
        for k in range(layout.NEIGHBOURS):
            out[i, k] = scratch[1, k] if k < count else -1


@loop
def reach(
    source: Array, pose: Array, radius: float, grid: Grid, distances: Array, sums: Array
) -> None:
    """Each moved point's distance from the grid, or NaN beyond `radius`. Adds the partners' `layout.SPREAD`."""
    for i in range(len(source)):
        j, squared = nearest(moved(pose, row(source, i)), np.float32(radius * radius), grid)
        distances[i] = np.sqrt(squared) if j >= 0 else np.nan
        if j >= 0:
            x, y, z = times(row(grid[0], j), 1.0)
            sums[0], sums[1], sums[2], sums[3] = sums[0] + 1, sums[1] + x, sums[2] + y, sums[3] + z
            sums[4], sums[5], sums[6] = sums[4] + x * x, sums[5] + x * y, sums[6] + x * z
            sums[7], sums[8], sums[9] = sums[7] + y * y, sums[8] + y * z, sums[9] + z * z
