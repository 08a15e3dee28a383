"""Exact nearest-neighbour searches in a grid, one query to a lane, out to one cell."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.grid import bucket_of, cell_of
from regcli_kernels.gpu.vec3 import (
    Tuple,
    Vec,
    add,
    apply,
    cast,
    dot,
    load3,
    load33,
    load_rows,
    own_rows,
    sub,
    times,
)

K = tl.constexpr(layout.NEIGHBOURS)


@triton.jit
def moved(pose_ptr: tl.tensor, p: Vec) -> tuple[Vec, Vec]:
    """The image of p, and of p without the shift."""
    arm = apply(load33(pose_ptr), cast(p, tl.float64))
    return cast(add(arm, load3(pose_ptr + layout.SHIFT)), tl.float32), cast(arm, tl.float32)


@triton.jit
def _gap(inside: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Squared, from a place within a cell to the next cell in this direction; in cells and a little short."""
    gap = tl.maximum(tl.where(step < 0, inside, tl.where(step > 0, 1.0 - inside, 0.0)) - 0.01, 0.0)
    return gap * gap


@triton.jit
def _run(p: Vec, turn: tl.tensor, limit: tl.tensor, grid: Tuple) -> tuple[tl.tensor, tl.tensor]:
    """The points of the `turn`-th of nine runs, the query's own first, without cells beyond the squared `limit`."""
    shape, dy, dz = grid[2], (turn + 1) % 3 - 1, (turn // 3 + 1) % 3 - 1
    x, y, z = times(p, shape[0])
    room = limit * shape[0] * shape[0] - _gap(y - tl.floor(y), dy) - _gap(z - tl.floor(z), dz)
    bucket, inside = bucket_of(cell_of(p, shape), dy, dz, shape), x - tl.floor(x)
    first = bucket - (_gap(inside, turn * 0 - 1) < room).to(tl.int32)
    last = bucket + (_gap(inside, turn * 0 + 1) < room).to(tl.int32)
    return tl.load(grid[1] + first, room > 0, other=0), tl.load(
        grid[1] + last + 1, room > 0, other=0
    )


@triton.jit
def _squared(p: Vec, j: tl.tensor, last: tl.tensor, grid: Tuple) -> tl.tensor:
    offset = sub(load_rows(grid[0], j, j < last), p)
    return tl.where(j < last, dot(offset, offset), float("inf"))


@triton.jit
def nearest(
    p: Vec, asking: tl.tensor, radius: tl.tensor, grid: Tuple
) -> tuple[tl.tensor, tl.tensor]:
    """The row of the nearest point within `radius`, or -1; and its squared distance."""
    limit = tl.where(asking, radius * radius, 0.0)
    best, turn = tl.full(limit.shape, -1, tl.int32), tl.zeros((), tl.int32)
    while turn < 9:
        j, last = _run(p, turn, limit, grid)
        left = tl.max(last - j)
        while left > 0:
            for k in tl.static_range(4):
                squared = _squared(p, j + k, last, grid)
                best, limit = tl.where(squared < limit, j + k, best), tl.minimum(squared, limit)
            j += 4
            left -= 4
        turn += 1
    return best.to(tl.int64), limit


@triton.jit
def _inserted(
    squares: Tuple, rows: Tuple, squared: tl.tensor, row: tl.tensor
) -> tuple[Tuple, Tuple]:
    """Sorted squared distances and their rows, with one more in and the largest out. Of equals, the earlier leads."""
    before = squared < squares[0]
    new_squares, new_rows = (tl.minimum(squares[0], squared),), (tl.where(before, row, rows[0]),)
    for k in tl.static_range(1, K):
        entering, before = tl.where(before, rows[k - 1], row), squared < squares[k]
        new_squares = new_squares + (tl.minimum(squares[k], tl.maximum(squares[k - 1], squared)),)
        new_rows = new_rows + (tl.where(before, entering, rows[k]),)
    return new_squares, new_rows


@triton.jit
def neighbours_kernel(
    points_ptr: tl.tensor, starts_ptr: tl.tensor, per_cell: tl.tensor, table_rows: tl.tensor, step_y: tl.tensor,
    step_z: tl.tensor, count: tl.tensor, radius: tl.tensor, out_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each of the grid's own points, its `layout.NEIGHBOURS` nearest within `radius`, nearest first, then -1."""
    rows, grid = own_rows(BLOCK), (points_ptr, starts_ptr, (per_cell, table_rows, step_y, step_z))
    p = load_rows(points_ptr, rows, rows < count)
    furthest, nothing = (
        tl.where(rows < count, radius * radius, 0.0),
        tl.full((BLOCK,), -1, tl.int32),
    )
    squares, kept = (furthest,), (nothing,)
    for _ in tl.static_range(1, K):
        squares, kept = squares + (furthest,), kept + (nothing,)
    turn = tl.zeros((), tl.int32)
    while turn < 9:
        j, last = _run(p, turn, squares[K - 1], grid)
        left, following = tl.max(last - j), _squared(p, j, last, grid)
        while left > 0:
            squared, following = (
                following,
                _squared(p, j + 1, last, grid),
            )  # loads while this one is sorted in
            squares, kept = _inserted(squares, kept, squared, j)
            j += 1
            left -= 1
        turn += 1
    for k in tl.static_range(K):
        tl.store(out_ptr + rows * K + k, kept[k], rows < count)


@triton.jit
def reach_kernel(
    points_ptr: tl.tensor, starts_ptr: tl.tensor, per_cell: tl.tensor, table_rows: tl.tensor, step_y: tl.tensor,
    step_z: tl.tensor, source_ptr: tl.tensor, count: tl.tensor, pose_ptr: tl.tensor, radius: tl.tensor,
    distances_ptr: tl.tensor, partials_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fill in each distance that is still NaN and is under `radius`, and sum the `layout.SPREAD` of those points."""
    rows, grid = own_rows(BLOCK), (points_ptr, starts_ptr, (per_cell, table_rows, step_y, step_z))
    zero = tl.zeros((BLOCK,), tl.float64)
    found, first, squares, mixed = zero, (zero, zero, zero), (zero, zero, zero), (zero, zero, zero)
    left = count - tl.program_id(0).to(tl.int64) * BLOCK
    while left > 0:
        known = tl.load(distances_ptr + rows, rows < count, other=0.0)
        p, _ = moved(pose_ptr, load_rows(source_ptr, rows, known != known))
        j, squared = nearest(p, (known != known) & (p[0] == p[0]), radius, grid)
        tl.store(distances_ptr + rows, tl.sqrt(squared), j >= 0)
        q = cast(load_rows(points_ptr, j, j >= 0), tl.float64)
        found, first = found + (j >= 0).to(tl.float64), add(first, q)
        squares = add(squares, (q[0] * q[0], q[1] * q[1], q[2] * q[2]))
        mixed = add(mixed, (q[0] * q[1], q[0] * q[2], q[1] * q[2]))
        rows += tl.num_programs(0) * BLOCK
        left -= tl.num_programs(0) * BLOCK
    sums = (
        found,
        first[0],
        first[1],
        first[2],
        squares[0],
        mixed[0],
        mixed[1],
        squares[1],
        mixed[2],
        squares[2],
    )
    for k in tl.static_range(tl.constexpr(layout.SPREAD)):
        tl.store(partials_ptr + tl.program_id(0) * layout.SPREAD + k, tl.sum(sums[k]))
