"""The neighbour grid, and exact nearest-neighbour searches in it; see `layout.GRID_REACH`.

A shape is (cells per unit, table rows, step_y, step_z). A grid is (the points in bucket order,
where each bucket starts, the shape). Kernels take these flat, as their first six arguments.

The grid is built by a counting sort: count, prefix sums, place, and optionally stabilise. A search
has one query to a lane, and its radius is at most one cell.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import (
    Tuple,
    Vec,
    add,
    cast,
    dot,
    load_rows,
    own_rows,
    store_rows,
    sub,
    times,
    transform,
)

K = tl.constexpr(layout.NEIGHBOURS)
FAR = tl.constexpr(float(1 << 30))  # cell indices are clamped to this, so that they fit in int32
INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _cell_index(x: tl.tensor) -> tl.tensor:
    return tl.floor(tl.minimum(tl.maximum(x, -FAR), FAR)).to(tl.int32)


@triton.jit
def cell_of(p: Vec, shape: Tuple) -> Vec:
    """The cell's x is clamped to the table. Neighbours stay neighbours under that."""
    per_cell, table_rows = shape[0], shape[1]
    x = _cell_index(p[0] * per_cell) + table_rows // 2
    x = tl.minimum(tl.maximum(x, layout.GRID_REACH), table_rows - 4)
    return x, _cell_index(p[1] * per_cell), _cell_index(p[2] * per_cell)


@triton.jit
def bucket_of(cell: Vec, dy: tl.tensor, dz: tl.tensor, shape: Tuple) -> tl.tensor:
    """The bucket of the cell at (0, dy, dz) from `cell`."""
    _, table_rows, step_y, step_z = shape
    return cell[0] + (((cell[1] + dy) * step_y + (cell[2] + dz) * step_z) & (table_rows - 1))


@triton.jit
def count_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    per_cell: tl.tensor,
    table_rows: tl.tensor,
    step_y: tl.tensor,
    step_z: tl.tensor,
    sizes_ptr: tl.tensor,
    places_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Count each bucket's points. `places` gets a point's bucket (-1 for NaN) and rank in it."""
    rows = own_rows(BLOCK)
    shape = per_cell, table_rows, step_y, step_z
    p = load_rows(points_ptr, rows, rows < count)
    used = (rows < count) & (p[0] == p[0])
    bucket = bucket_of(cell_of(p, shape), 0, 0, shape)
    tl.store(places_ptr + 2 * rows, tl.where(used, bucket, -1), rows < count)
    rank_ptr = places_ptr + 2 * rows + 1
    tl.store(rank_ptr, tl.atomic_add(sizes_ptr + bucket, 1, used, sem="relaxed"), used)


@triton.jit
def block_totals_kernel(
    values_ptr: tl.tensor, count: tl.tensor, totals_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The sum of each BLOCK of int32 values."""
    at = own_rows(BLOCK)
    tl.store(totals_ptr + tl.program_id(0), tl.sum(tl.load(values_ptr + at, at < count, other=0)))


@triton.jit
def prefix_sums_kernel(
    values_ptr: tl.tensor,
    count: tl.tensor,
    totals_ptr: tl.tensor,
    totals_per_block: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The `count` + 1 exclusive prefix sums of int32 values.

    `totals` come from `block_totals_kernel`, one per block. For a short array, the values can serve
    as their own totals, BLOCK per block, which saves that launch.
    """
    lanes = tl.arange(0, BLOCK)
    earlier = tl.program_id(0).to(tl.int64) * totals_per_block
    before = tl.zeros((BLOCK,), tl.int32)
    first = 0
    while first < earlier:
        before += tl.load(totals_ptr + first + lanes, first + lanes < earlier, other=0)
        first += BLOCK
    at = tl.program_id(0).to(tl.int64) * BLOCK + lanes
    values = tl.load(values_ptr + at, at < count, other=0)
    tl.store(out_ptr + at, tl.sum(before) + tl.cumsum(values, 0) - values, at <= count)


@triton.jit
def _own_buckets(places_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> Vec:
    """This program's rows, their buckets, and which of them are in one."""
    rows = own_rows(BLOCK)
    bucket = tl.load(places_ptr + 2 * rows, rows < count, other=-1)
    return rows, bucket, bucket >= 0


@triton.jit
def place_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    places_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write the points to `out`, and their row numbers to `order`, by bucket and rank."""
    rows, bucket, used = _own_buckets(places_ptr, count, BLOCK)
    start = tl.load(starts_ptr + bucket, used, other=0)
    place = start + tl.load(places_ptr + 2 * rows + 1, used, other=0)
    tl.store(order_ptr + place, rows, used)
    store_rows(out_ptr, place, load_rows(points_ptr, rows, used), used)


@triton.jit
def stabilise_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    places_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Rewrite each bucket in the order of its rows. The ranks came from atomics and vary by run."""
    rows, bucket, used = _own_buckets(places_ptr, count, BLOCK)
    place = tl.load(starts_ptr + bucket, used, other=0)
    j = place
    end = tl.load(starts_ptr + bucket + 1, used, other=0)
    remaining = tl.max(end - j)
    while remaining > 0:
        for k in tl.static_range(4):
            other_row = tl.load(order_ptr + j + k, j + k < end, other=INT32_MAX)
            place += (other_row < rows).to(tl.int32)
        j += 4
        remaining -= 4
    store_rows(out_ptr, place, load_rows(points_ptr, rows, used), used)


@triton.jit
def _squared_gap(inside: tl.tensor, step: tl.tensor) -> tl.tensor:
    """From a position in [0, 1) within a cell to the cell at `step` (-1, 0 or 1), in cells.

    It is a little short, so that rounding cannot hide a neighbour.
    """
    gap = tl.where(step < 0, inside, tl.where(step > 0, 1.0 - inside, 0.0))
    gap = tl.maximum(gap - 0.01, 0.0)
    return gap * gap


@triton.jit
def _run(p: Vec, run: tl.tensor, limit: tl.tensor, grid: Tuple) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of one of the nine runs of three cells around p. Run 0 holds p.

    Cells beyond the squared distance `limit` are left out.
    """
    _, starts_ptr, shape = grid
    per_cell = shape[0]
    dy = (run + 1) % 3 - 1
    dz = (run // 3 + 1) % 3 - 1
    x, y, z = times(p, per_cell)
    room = limit * per_cell * per_cell - _squared_gap(y - tl.floor(y), dy)
    room -= _squared_gap(z - tl.floor(z), dz)
    bucket = bucket_of(cell_of(p, shape), dy, dz, shape)
    inside = x - tl.floor(x)
    zero = run * 0
    first = bucket - (_squared_gap(inside, zero - 1) < room).to(tl.int32)
    last = bucket + (_squared_gap(inside, zero + 1) < room).to(tl.int32)
    start = tl.load(starts_ptr + first, room > 0, other=0)
    end = tl.load(starts_ptr + last + 1, room > 0, other=0)
    return start, end


@triton.jit
def _squared_distance(p: Vec, j: tl.tensor, end: tl.tensor, grid: Tuple) -> tl.tensor:
    """From p to the grid's point j; infinite from `end` on."""
    offset = sub(load_rows(grid[0], j, j < end), p)
    return tl.where(j < end, dot(offset, offset), float("inf"))


@triton.jit
def nearest(p: Vec, mask: tl.tensor, radius: tl.tensor, grid: Tuple) -> tuple[tl.tensor, tl.tensor]:
    """The row of the nearest point within `radius`, or -1; and its squared distance."""
    limit = tl.where(mask, radius * radius, 0.0)
    best = tl.full(limit.shape, -1, tl.int32)
    run = tl.zeros((), tl.int32)
    while run < 9:
        j, end = _run(p, run, limit, grid)
        remaining = tl.max(end - j)
        while remaining > 0:
            for k in tl.static_range(4):
                squared = _squared_distance(p, j + k, end, grid)
                best = tl.where(squared < limit, j + k, best)
                limit = tl.minimum(squared, limit)
            j += 4
            remaining -= 4
        run += 1
    return best.to(tl.int64), limit


@triton.jit
def _insert(squares: Tuple, rows: Tuple, squared: tl.tensor, row: tl.tensor) -> tuple[Tuple, Tuple]:
    """Insert into K sorted squared distances and their rows, and drop the largest.

    Among equals, the one inserted first stays first.
    """
    closer = squared < squares[0]
    new_squares = (tl.minimum(squares[0], squared),)
    new_rows = (tl.where(closer, row, rows[0]),)
    for k in tl.static_range(1, K):
        entering = tl.where(closer, rows[k - 1], row)
        closer = squared < squares[k]
        new_squares = new_squares + (tl.minimum(squares[k], tl.maximum(squares[k - 1], squared)),)
        new_rows = new_rows + (tl.where(closer, entering, rows[k]),)
    return new_squares, new_rows


@triton.jit
def neighbours_kernel(
    points_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    per_cell: tl.tensor,
    table_rows: tl.tensor,
    step_y: tl.tensor,
    step_z: tl.tensor,
    count: tl.tensor,
    radius: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """For each of the grid's own points, the K nearest within `radius`: nearest first, then -1."""
    rows = own_rows(BLOCK)
    grid = points_ptr, starts_ptr, (per_cell, table_rows, step_y, step_z)
    p = load_rows(points_ptr, rows, rows < count)
    limit = tl.where(rows < count, radius * radius, 0.0)
    no_row = tl.full((BLOCK,), -1, tl.int32)
    squares = (limit,)
    kept = (no_row,)
    for _ in tl.static_range(1, K):
        squares = squares + (limit,)
        kept = kept + (no_row,)
    run = tl.zeros((), tl.int32)
    while run < 9:
        j, end = _run(p, run, squares[K - 1], grid)
        remaining = tl.max(end - j)
        next_squared = _squared_distance(p, j, end, grid)
        while remaining > 0:
            # The next point loads while this one is inserted.
            squared = next_squared
            next_squared = _squared_distance(p, j + 1, end, grid)
            squares, kept = _insert(squares, kept, squared, j)
            j += 1
            remaining -= 1
        run += 1
    for k in tl.static_range(K):
        tl.store(out_ptr + rows * K + k, kept[k], rows < count)


@triton.jit
def distances_kernel(
    points_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    per_cell: tl.tensor,
    table_rows: tl.tensor,
    step_y: tl.tensor,
    step_z: tl.tensor,
    source_ptr: tl.tensor,
    count: tl.tensor,
    pose_ptr: tl.tensor,
    radius: tl.tensor,
    distances_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """For each source point whose distance is still NaN, find the nearest point within `radius`.

    Each program also writes the `layout.SPREAD` of the points that it found.
    """
    rows = own_rows(BLOCK)
    grid = points_ptr, starts_ptr, (per_cell, table_rows, step_y, step_z)
    zero = tl.zeros((BLOCK,), tl.float64)
    found = zero
    total = zero, zero, zero
    squares = zero, zero, zero
    products = zero, zero, zero
    remaining = count - tl.program_id(0).to(tl.int64) * BLOCK
    while remaining > 0:
        distance = tl.load(distances_ptr + rows, rows < count, other=0.0)
        unknown = distance != distance
        p, _ = transform(pose_ptr, load_rows(source_ptr, rows, unknown))
        j, squared = nearest(p, unknown & (p[0] == p[0]), radius, grid)
        tl.store(distances_ptr + rows, tl.sqrt(squared), j >= 0)
        q = cast(load_rows(points_ptr, j, j >= 0), tl.float64)
        found += (j >= 0).to(tl.float64)
        total = add(total, q)
        squares = add(squares, (q[0] * q[0], q[1] * q[1], q[2] * q[2]))
        products = add(products, (q[0] * q[1], q[0] * q[2], q[1] * q[2]))
        rows += tl.num_programs(0) * BLOCK
        remaining -= tl.num_programs(0) * BLOCK
    x, y, z = total
    xx, yy, zz = squares
    xy, xz, yz = products
    sums = found, x, y, z, xx, xy, xz, yy, yz, zz
    for k in tl.static_range(tl.constexpr(layout.SPREAD)):
        tl.store(partials_ptr + tl.program_id(0) * layout.SPREAD + k, tl.sum(sums[k]))
