"""The neighbour grid, and exact nearest-neighbour searches in it; see `layout.GRID_REACH`.

The grid is built by a counting sort: locate, sort and gather. A search's radius is at most one
cell, so it reads at most nine runs of three cells, and skips those beyond its best distance so far.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import (
    Array,
    Vec,
    block,
    column,
    dot,
    fill,
    lanes_at,
    put_column,
    row,
    sub,
    times,
    transform,
)
from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime.cpu_lanes import WIDTH, Lanes
from regcli_kernels.runtime.cpu_loop import helper, loop, parallel_loop, routine

Shape = tuple[Any, int, int, int]  # cells per unit, table rows, step_y, step_z
# The points in bucket order, as columns that end in `WIDTH` infinite ones; where each bucket
# starts; and the shape.
Grid = tuple[Array, Array, Shape]
Gaps = tuple[Any, Any]  # squared distances in cells, to the previous cell and to the next

_FAR = np.float32(1 << 30)  # cell indices are clamped to this, as on the GPU
_MARGIN = np.float32(0.01)  # gaps are this much short, so that rounding cannot hide a neighbour
_ZERO = np.float32(0)
_ONE = np.float32(1)

TILE = 17 * WIDTH  # queries; with a power of two, a tile's rows would compete for cache lines
ROW, _KEY, _ALONG, _ACROSS_ROW, FOUND = range(5)  # what `nearest` holds for each query
_QUERY, _START, _END = range(3)  # a span of the grid's points, to be read for a query
_LEEWAY = np.float32(1.5)  # of a squared distance
_CANDIDATES = 3 * WIDTH  # of `neighbours`, at most

# The steps to each run's cell. Run 0 holds the query.
_DY = np.array([0, 1, -1] * 3)
_DZ = np.repeat([0, 1, -1], 3)
# With a lane for each run: which of four gaps lie before it, and then which lanes have no run.
_ACROSS = np.zeros((5, WIDTH), np.float32)
_ACROSS[:4, :9] = _DY < 0, _DY > 0, _DZ < 0, _DZ > 0
_ACROSS[4, 9:] = np.inf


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


@parallel_loop
def locate(task: int, size: int, points: Array, pose: Array, shape: Shape, buckets: Array) -> None:
    """The bucket of each transformed point, or -1 if it is not finite."""
    first, end = block(task, size, len(points))
    for i in range(first, end):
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


@parallel_loop
def gather(task: int, size: int, points: Array, rows: Array, out: Array, columns: Array) -> None:
    """These rows of `points`: as the columns of a grid, and in `out` unless that is empty."""
    first, end = block(task, size, len(rows))
    for i in range(first, end):
        p = row(points, rows[i])
        put_column(columns, 0, i, p)
        if len(out):
            out[i, 0], out[i, 1], out[i, 2] = p


@helper
def _gaps(position: Any) -> Gaps:
    """For a position along one axis, in cells."""
    inside = position - np.floor(position)
    before = max(inside - _MARGIN, _ZERO)
    after = max(_ONE - _MARGIN - inside, _ZERO)
    return before * before, after * after


@helper
def _runs_within(room: Any, p: Vec, per_cell: Any) -> int:
    """A bit for each run that comes nearer to p than `room`, which is in squared cells."""
    before_y, after_y = _gaps(p[1] * per_cell)
    before_z, after_z = _gaps(p[2] * per_cell)
    gaps = lanes.load(_ACROSS, 4, 0)
    gaps += lanes.load(_ACROSS, 0, 0) * before_y + lanes.load(_ACROSS, 1, 0) * after_y
    gaps += lanes.load(_ACROSS, 2, 0) * before_z + lanes.load(_ACROSS, 3, 0) * after_z
    return lanes.bits(gaps < room)


@helper
def _span(run: int, cell: Vec, gaps: Gaps, room: Any, grid: Grid) -> tuple[Any, Any]:
    """The start and end of a run's points, less a cell at its end whose gap is not under `room`."""
    _, starts, shape = grid
    bucket = bucket_of(cell, _DY[np.uint64(run)], _DZ[np.uint64(run)], shape)
    first = bucket - (gaps[0] < room)
    last = bucket + (gaps[1] < room)
    return np.int64(starts[np.uint64(first)]), np.int64(starts[np.uint64(last + 1)])


@helper
def _gap_lanes(position: Lanes) -> Gaps:
    inside = position - lanes.floor(position)
    before, after = lanes.maximum(inside - _MARGIN, 0), lanes.maximum(1 - _MARGIN - inside, 0)
    return before * before, after * after


@helper
def _cell_lanes(position: Lanes) -> Lanes:
    return lanes.to_int(lanes.floor(lanes.minimum(lanes.maximum(position, -_FAR), _FAR)))


@helper
def _read_spans(spans: Array, count: int, queries: Array, columns: Array, found: Array) -> None:
    """Lower the queries' keys by the points in the first `count` spans.

    A round reads one lane's width of each span, and keeps those that are longer: no branch depends
    on the data. The last lanes may reach past a span's end, to points that count just as well.
    """
    while count:
        longer = 0
        for k in range(count):
            query, j, end = np.uint64(spans[_QUERY, k]), spans[_START, k], spans[_END, k]
            offset = sub(lanes_at(columns, 0, j), column(queries, 0, query))
            key = lanes.least(lanes.reinterpreted(dot(offset, offset)) & -WIDTH | lanes.numbers())
            held = found[_KEY, query], found[ROW, query]
            nearer = -np.int32(key < held[0])  # a mask, of which LLVM makes no branch
            found[_KEY, query] = min(key, held[0])
            found[ROW, query] = held[1] ^ (nearer & (held[1] ^ (j + (key & (WIDTH - 1)))))
            put_column(spans, 0, longer, (query, j + WIDTH, end))
            longer += j + WIDTH < end
        count = longer


@routine
def nearest(queries: Array, count: int, limit: Any, grid: Grid, found: Array) -> None:
    """`found[ROW]` gets each query's nearest point within the squared distance `limit`, or -1.

    `queries` are the first `count` of `TILE` columns, and `found` has `FOUND` rows of as many. A
    key is a squared distance's bits, which sort as it does, with a lane's number in the last four.
    """
    columns, starts, (per_cell, table_rows, step_y, step_z) = grid
    gaps = lanes.scratch(
        (9, TILE), np.float32
    )  # by axis: to the query's own cell, the next, the last
    spans = lanes.scratch((3, TILE + WIDTH), np.int32)
    for at in range(0, count, WIDTH):
        x, y, z = times(lanes_at(queries, 0, at), per_cell)
        is_query = (lanes.numbers() < count - at) & (abs(x) + abs(y) + abs(z) < np.inf)
        lanes.store(
            lanes.reinterpreted(lanes.where(is_query, lanes.splat(limit), 0)), found, _KEY, at
        )
        lanes.store(lanes.splat(-1), found, ROW, at)
        along = lanes.maximum(_cell_lanes(x) + table_rows // 2, layout.GRID_REACH)
        lanes.store(lanes.minimum(along, table_rows - 4), found, _ALONG, at)
        lanes.store(_cell_lanes(y) * step_y + _cell_lanes(z) * step_z, found, _ACROSS_ROW, at)
        for axis in range(3):
            before, after = _gap_lanes((x, y, z)[axis])
            lanes.store(lanes.splat(0.0), gaps, 3 * axis, at)
            lanes.store(after, gaps, 3 * axis + 1, at)
            lanes.store(before, gaps, 3 * axis + 2, at)

    # The query's own cell comes first, and what it holds rules out most of the others. Then come
    # the cells beside it, and the eight runs around.
    for stage in range(11):
        side, run = stage * (stage < 3), max(stage - 2, 0)
        shift = _DY[run] * step_y + _DZ[run] * step_z
        reach = np.int32(run > 0)
        listed = 0
        for at in range(0, count, WIDTH):
            room = lanes.reinterpreted(lanes.load(found, _KEY, at)) * (per_cell * per_cell)
            room -= lanes.load(gaps, side, at) + lanes.load(gaps, 3 + run % 3, at)
            room -= lanes.load(gaps, 6 + run // 3, at)
            across = (lanes.load(found, _ACROSS_ROW, at) + shift) & (table_rows - 1)
            bucket = lanes.load(found, _ALONG, at) + across + _DY[side]
            first = lanes.where(lanes.load(gaps, 2, at) < room, bucket - reach, bucket)
            last = lanes.where(lanes.load(gaps, 1, at) < room, bucket + reach, bucket)
            wanted = room > 0
            lanes.store(lanes.compress(wanted, lanes.numbers() + at), spans, _QUERY, listed)
            lanes.store(lanes.compress(wanted, first), spans, _START, listed)
            lanes.store(lanes.compress(wanted, last + 1), spans, _END, listed)
            listed += lanes.count(wanted)
        filled = 0
        for k in range(listed):
            start, end = starts[np.uint64(spans[_START, k])], starts[np.uint64(spans[_END, k])]
            put_column(spans, 0, filled, (spans[_QUERY, k], start, end))
            filled += start < end
        _read_spans(spans, filled, queries, columns, found)


@helper
def nearest_of_moved(
    points: Array, rows: Vec, pose: Array, limit: Any, grid: Grid, moved: Array, found: Array
) -> None:
    """`nearest` under a pose, and `moved` gets the queries.

    `rows` is (first, count, stride): up to `TILE` of every `stride`-th point.
    """
    first, count, stride = rows
    for k in range(count):
        put_column(moved, 0, k, transform(pose, row(points, (first + k) * stride)))
    nearest(moved, count, limit, grid, found)


@routine
def _keep_nearest(squares: Array, rows: Array, count: int) -> int:
    """Sort the first `count` candidates, keep the `layout.NEIGHBOURS` nearest, and count those.

    A candidate's rank is the number that come before it, which can be counted without a branch.
    Row 0 of `squares` and `rows` holds the candidates, and the others are scratch.
    """
    ranks = lanes.splat(0), lanes.splat(0), lanes.splat(0)
    own = lanes.load(squares, 0, 0), lanes.load(squares, 0, WIDTH)
    last = lanes.load(squares, 0, 2 * WIDTH)
    for i in range(count):
        other = squares[0, i]
        ranks = (
            lanes.where(own[0] > other, ranks[0] + 1, ranks[0]),
            lanes.where(own[1] > other, ranks[1] + 1, ranks[1]),
            lanes.where(last > other, ranks[2] + 1, ranks[2]),
        )
    for k in range(3):
        lanes.store(ranks[k], rows, 2, k * WIDTH)
    taken = 0  # a bit for each place, so that an earlier equal comes first
    for i in range(count):
        rank = rows[2, i]
        rank += lanes.lowest_bit(~taken >> rank)
        taken |= 1 << rank
        squares[1, np.uint64(rank)], rows[1, np.uint64(rank)] = squares[0, i], rows[0, i]
    lanes.store(lanes.load(squares, 1, 0), squares, 0, 0)
    lanes.store(lanes.load(rows, 1, 0), rows, 0, 0)
    return min(count, layout.NEIGHBOURS)


@helper
def _within(p: Vec, limit: Any, grid: Grid, squares: Array, rows: Array) -> int:
    """Leave the nearest within the squared `limit` as `_keep_nearest` does, and count them."""
    columns, _, shape = grid
    per_cell = shape[0]
    cell = cell_of(p, shape)
    gaps = _gaps(p[0] * per_cell)
    count = 0
    runs = _runs_within(limit * per_cell * per_cell, p, per_cell)
    while runs:
        j, end = _span(lanes.lowest_bit(runs), cell, gaps, limit * per_cell * per_cell, grid)
        runs &= runs - 1
        while j < end:
            offset = sub(lanes_at(columns, 0, j), p)
            squared = dot(offset, offset)
            near = (squared < limit) & (lanes.numbers() < end - j)
            lanes.store(lanes.compress(near, squared), squares, 0, count)
            lanes.store(lanes.compress(near, lanes.numbers() + j), rows, 0, count)
            count += lanes.count(near)
            if count > _CANDIDATES - WIDTH:
                count = _keep_nearest(squares, rows, count)
                limit = squares[0, layout.NEIGHBOURS - 1]
            j += WIDTH
    return _keep_nearest(squares, rows, count)


@parallel_loop
def neighbours(task: int, size: int, radius: float, grid: Grid, out: Array) -> None:
    """Each point's `layout.NEIGHBOURS` nearest within `radius`: nearest first, then -1.

    A point first looks only a little further than the one before it had to.
    """
    squares = lanes.scratch((2, _CANDIDATES), np.float32)
    rows = lanes.scratch((3, _CANDIDATES), np.int32)
    limit = guess = np.float32(radius * radius)
    i, end = block(task, size, len(out))
    while i < end:
        count = _within(column(grid[0], 0, i), guess, grid, squares, rows)
        lanes.store(lanes.where(lanes.numbers() < count, lanes.load(rows, 0, 0), -1), out, i, 0)
        enough = count == layout.NEIGHBOURS
        i += enough | (guess == limit)
        guess = min(squares[0, layout.NEIGHBOURS - 1] * _LEEWAY, limit) if enough else limit


@parallel_loop
def distances(
    task: int,
    size: int,
    source: Array,
    rows: Array,
    pose: Array,
    radius: float,
    grid: Grid,
    out: Array,
    sums: Array,
) -> None:
    """From these transformed rows to the nearest point in the grid, where one is within `radius`.

    A task writes the `layout.SPREAD` of those nearest points to its row of `sums`.
    """
    first, end = block(task, size, len(rows))
    queries = lanes.scratch((3, TILE), np.float32)
    found = lanes.scratch((FOUND, TILE), np.int32)
    own = lanes.scratch((layout.SPREAD,), np.float64)
    fill(own, 0)
    limit = np.float32(radius * radius)
    for start in range(first, end, TILE):
        count = min(TILE, end - start)
        for i in range(count):
            put_column(queries, 0, i, transform(pose, row(source, rows[start + i])))
        nearest(queries, count, limit, grid, found)
        for i in range(count):
            if found[ROW, i] >= 0:
                q = column(grid[0], 0, found[ROW, i])
                offset = sub(q, column(queries, 0, i))
                out[rows[start + i]] = np.sqrt(dot(offset, offset))
                x, y, z = times(q, 1.0)  # in float64
                terms = 1.0, x, y, z, x * x, x * y, x * z, y * y, y * z, z * z
                for k in range(layout.SPREAD):
                    own[k] += terms[k]
    for k in range(layout.SPREAD):
        sums[task, k] = own[k]
