"""The neighbour grid, and exact nearest-neighbour searches in it; see `layout.GRID_REACH`.

The grid is built by a counting sort: locate, sort and gather. A search's radius is at most one
cell, so it reads at most nine runs of three cells, and skips those beyond its best distance so far.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, Vec, row, times, transform
from regcli_kernels.runtime.cpu_loop import helper, loop, routine

Shape = tuple[Any, int, int, int]  # cells per unit, table rows, step_y, step_z
Grid = tuple[Array, Array, Shape]  # the points in bucket order, where each bucket starts, the shape
Gaps = tuple[Any, Any]  # squared distances in cells, to the previous cell and to the next

_FAR = np.float32(1 << 30)  # cell indices are clamped to this, as on the GPU
_MARGIN = np.float32(0.01)  # gaps are this much short, so that rounding cannot hide a neighbour
_ZERO = np.float32(0)
_ONE = np.float32(1)
_INT32_MAX = np.iinfo(np.int32).max

# The rows of the scratch of `neighbours`. Squared distances are held as their float32 bits.
_BITS, _ROW, _SORTED_BITS, _SORTED_ROW = range(4)


@helper
def _cell_index(x: Any) -> Any:
    return np.int64(np.floor(min(max(x, -_FAR), _FAR)))


@helper
def cell_of(p: Vec, shape: Shape) -> Vec:
    """The cell's x is clamped to the table. Neighbours stay neighbours under that."""
    per_cell, table_rows, _, _ = shape
    x, y, z = times(p, per_cell)
    cell_x = min(max(_cell_index(x) + table_rows // 2, layout.GRID_REACH), table_rows - 4)
    return cell_x, _cell_index(y), _cell_index(z)


@helper
def bucket_of(cell: Vec, dy: int, dz: int, shape: Shape) -> Any:
    """The bucket of the cell at (0, dy, dz) from `cell`."""
    _, table_rows, step_y, step_z = shape
    return cell[0] + (((cell[1] + dy) * step_y + (cell[2] + dz) * step_z) & (table_rows - 1))


@loop
def locate(points: Array, pose: Array, shape: Shape, buckets: Array) -> None:
    """The bucket of each transformed point, or -1 if it is not finite."""
    for i in range(len(points)):
        p = transform(pose, row(points, i))
        finite = abs(p[0]) + abs(p[1]) + abs(p[2]) < np.inf
        buckets[i] = bucket_of(cell_of(p, shape), 0, 0, shape) if finite else -1


@loop
def sort(keys: Array, shift: int, starts: Array, order: Array) -> None:
    """A stable counting sort of the rows by `keys >> shift`. Negative keys are left out.

    `starts` comes as zeros, two more than there are values. It ends as each value's first place in
    `order`.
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
def _gaps(position: Any) -> Gaps:
    """For a position along one axis, in cells."""
    inside = position - np.floor(position)
    before = max(inside - _MARGIN, _ZERO)
    after = max(_ONE - _MARGIN - inside, _ZERO)
    return before * before, after * after


@helper
def _side(gaps: Gaps, k: int) -> tuple[int, Any]:
    """The step and the gap to a point's own cell (k = 0), the next (1) or the previous (2)."""
    if k == 0:
        return 0, _ZERO
    if k == 1:
        return 1, gaps[1]
    return -1, gaps[0]


@helper
def _run(bucket: Any, gaps: Gaps, room: Any, starts: Array) -> tuple[Any, Any]:
    """The start and end of a bucket's points, widened to each side whose gap is under `room`."""
    first = bucket - (gaps[0] < room)
    last = bucket + (gaps[1] < room)
    return np.uint64(starts[np.uint64(first)]), np.uint64(starts[np.uint64(last + 1)])


@helper
def _squared_distance(points: Array, j: Any, p: Vec) -> Any:
    x, y, z = points[j, 0] - p[0], points[j, 1] - p[1], points[j, 2] - p[2]
    return x * x + y * y + z * z


@helper
def _search_run(
    points: Array, run: tuple[Any, Any], p: Vec, best: Any, limit: Any
) -> tuple[int, Any]:
    """The best row and its squared distance, after this run."""
    for j in range(run[0], run[1]):
        squared = _squared_distance(points, j, p)
        best = np.int64(j) if squared < limit else best
        limit = squared if squared < limit else limit
    return best, limit


@helper
def nearest(p: Vec, limit: Any, grid: Grid) -> tuple[int, Any]:
    """The row of the nearest point within the squared distance `limit`, or -1; and its own."""
    points, starts, shape = grid
    per_cell = shape[0]
    cell = cell_of(p, shape)
    per_area = per_cell * per_cell
    gaps_x = _gaps(p[0] * per_cell)
    gaps_y = _gaps(p[1] * per_cell)
    gaps_z = _gaps(p[2] * per_cell)

    # The point's own cell comes first. What it holds rules out most of the others.
    own_cell = _run(bucket_of(cell, 0, 0, shape), gaps_x, _ZERO, starts)
    best, limit = _search_run(points, own_cell, p, -1, limit)
    for k in range(3):
        dz, gap_z = _side(gaps_z, k)
        for j in range(3 if gap_z <= limit * per_area else 0):
            dy, gap_y = _side(gaps_y, j)
            room = limit * per_area - gap_y - gap_z
            # The point's own run is read again only if a cell beside its own is in range.
            if room >= (_ZERO if j + k else min(gaps_x[0], gaps_x[1])):
                run = _run(bucket_of(cell, dy, dz, shape), gaps_x, room, starts)
                best, limit = _search_run(points, run, p, best, limit)
    return best, limit


@routine
def _keep_nearest(scratch: Array, count: int) -> int:
    """Sort the first `count` candidates, keep the `layout.NEIGHBOURS` nearest, and count those.

    A candidate's rank is the number that come before it, which can be counted without a branch.
    """
    for i in range(count, scratch.shape[1]):
        scratch[_BITS, i] = _INT32_MAX
    for i in range(count):
        bits = scratch[_BITS, i]
        rank = np.int32(0)
        for k in range(scratch.shape[1]):
            bound = np.int32(bits + (np.int32(k) < np.int32(i)))  # an earlier equal comes before
            rank = np.int32(rank + (scratch[_BITS, k] < bound))
        scratch[_SORTED_ROW, np.uint64(rank)] = scratch[_ROW, i]
        scratch[_SORTED_BITS, np.uint64(rank)] = bits
    for i in range(layout.NEIGHBOURS):
        scratch[_BITS, i], scratch[_ROW, i] = scratch[_SORTED_BITS, i], scratch[_SORTED_ROW, i]
    return min(count, layout.NEIGHBOURS)


def scratch() -> Array:
    """The candidates of `neighbours`. They are sorted and halved whenever it fills up."""
    return np.empty((4, 2 * layout.NEIGHBOURS), np.int32)


@loop
def neighbours(queries: Array, radius: float, grid: Grid, scratch: Array, out: Array) -> None:
    """Each query's `layout.NEIGHBOURS` nearest points within `radius`: nearest first, then -1."""
    points, starts, shape = grid
    per_cell = shape[0]
    for i in range(len(queries)):
        p = row(queries, i)
        limit = np.float32(radius * radius)
        count = 0
        cell = cell_of(p, shape)
        gaps_x = _gaps(p[0] * per_cell)
        gaps_y = _gaps(p[1] * per_cell)
        gaps_z = _gaps(p[2] * per_cell)
        for run in range(9):
            dy, gap_y = _side(gaps_y, run % 3)
            dz, gap_z = _side(gaps_z, run // 3)
            room = limit * per_cell * per_cell - gap_y - gap_z
            if room < 0:
                continue
            start, end = _run(bucket_of(cell, dy, dz, shape), gaps_x, room, starts)
            for j in range(start, end):
                # Every point is written, and only one in range is counted: that needs no branch.
                squared = _squared_distance(points, j, p)
                scratch[_BITS, np.uint64(count)] = np.float32(squared).view(np.int32)
                scratch[_ROW, np.uint64(count)] = j
                count += squared < limit
                if count == scratch.shape[1]:
                    count = _keep_nearest(scratch, count)
                    limit = np.int32(scratch[_BITS, layout.NEIGHBOURS - 1]).view(np.float32)
        count = _keep_nearest(scratch, count)
        for k in range(layout.NEIGHBOURS):
            out[i, k] = scratch[_ROW, k] if k < count else -1


@loop
def distances(
    source: Array, pose: Array, radius: float, grid: Grid, out: Array, sums: Array
) -> None:
    """From each transformed point to its nearest in the grid, or NaN beyond `radius`.

    Adds the `layout.SPREAD` of those nearest points to `sums`.
    """
    for i in range(len(source)):
        j, squared = nearest(transform(pose, row(source, i)), np.float32(radius * radius), grid)
        out[i] = np.sqrt(squared) if j >= 0 else np.nan
        if j >= 0:
            x, y, z = times(row(grid[0], j), 1.0)  # in float64
            terms = 1.0, x, y, z, x * x, x * y, x * z, y * y, y * z, z * z
            for k in range(layout.SPREAD):
                sums[k] += terms[k]
