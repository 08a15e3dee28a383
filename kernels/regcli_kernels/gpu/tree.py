"""A k-d tree in float64, and exact nearest points in it at any distance; see `layout.BOUNDS`.

The tree grows a level at a time: boxes, split, sides, prefix sums and partition. A point's owner is
its node on that level, or -1 once it is in a leaf. Nodes race for their children's numbers, on
which no result depends. A search has one query to a lane.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import (
    Tuple,
    Vec,
    add,
    add_outer,
    apply,
    cross,
    dot,
    keep,
    load_rows,
    own_rows,
    select,
    store_rows,
    sub,
    times,
)

INF = tl.constexpr(float("inf"))
UNROLL = tl.constexpr(4)  # points of a leaf whose loads are in flight together


@triton.jit
def _row(ptr: tl.tensor, node: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return ptr + node.to(tl.int64) * COLUMNS


@triton.jit
def _vector(ptr: tl.tensor, mask: tl.tensor) -> Vec:
    return (
        tl.load(ptr, mask, other=0.0),
        tl.load(ptr + 1, mask, other=0.0),
        tl.load(ptr + 2, mask, other=0.0),
    )


@triton.jit
def _box(row_ptr: tl.tensor, mask: tl.tensor) -> tuple[Vec, Vec]:
    return _vector(row_ptr + layout.BOX_LOW, mask), _vector(row_ptr + layout.BOX_HIGH, mask)


@triton.jit
def _span(row_ptr: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(row_ptr + layout.NODE_START, mask, other=0)
    return start, tl.load(row_ptr + layout.NODE_STOP, mask, other=0)


@triton.jit
def _largest(a: Vec) -> tl.tensor:
    return tl.maximum(tl.maximum(a[0], a[1]), a[2])


@triton.jit
def _widen(
    low_ptr: tl.tensor, high_ptr: tl.tensor, values: tl.tensor, own: tl.tensor, margin: tl.tensor
) -> None:
    """Make an interval hold the `own` values. Unlike a sum, it does not depend on the order.

    Near the root all programs share a few intervals, and most find them wide enough already.
    """
    low = tl.min(tl.where(own, values, INF)) - margin
    high = tl.max(tl.where(own, values, -INF)) + margin
    tl.atomic_min(low_ptr, low, low < tl.load(low_ptr), sem="relaxed")
    tl.atomic_max(high_ptr, high, high > tl.load(high_ptr), sem="relaxed")


@triton.jit
def load_kernel(
    count: tl.tensor,
    given_ptr: tl.tensor,
    points_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Widen the points to float64, and number them."""
    at = own_rows(BLOCK)
    store_rows(points_ptr, at, load_rows(given_ptr, at, at < count), at < count)
    tl.store(rows_ptr + at, at, at < count)


@triton.jit
def boxes_kernel(
    count: tl.tensor,
    points_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Widen each owner's box to hold its points. A program's points have only a few owners."""
    at = own_rows(BLOCK)
    owner = tl.load(owners_ptr + at, at < count, other=-1)
    p = load_rows(points_ptr, at, owner >= 0)
    node = tl.max(owner)
    while node >= 0:
        own = owner == node
        for axis in tl.static_range(3):
            axis_ptr = _row(bounds_ptr, node, layout.BOUNDS) + axis
            _widen(axis_ptr + layout.BOX_LOW, axis_ptr + layout.BOX_HIGH, p[axis], own, 0.0)
        owner = tl.where(own, -1, owner)
        node = tl.max(owner)


@triton.jit
def _rough_normal(
    points_ptr: tl.tensor, start: tl.tensor, stop: tl.tensor, centre: Vec, size: tl.tensor
) -> Vec:
    """The direction in which a sample spreads least. Any unit vector gives a valid disc."""
    zero = tl.zeros(size.shape, tl.float64)
    taken = zero
    total = zero, zero, zero
    squares = total, total, total
    per_size = 1.0 / size
    step = tl.maximum((stop - start) // layout.DISC_SAMPLE, 1)
    j = start
    while tl.max(stop - j) > 0:
        offset = keep(j < stop, times(sub(load_rows(points_ptr, j, j < stop), centre), per_size))
        taken += (j < stop).to(tl.float64)
        total = add(total, offset)
        squares = add_outer(squares, offset, offset)
        j = tl.minimum(j + step, stop)
    x, y, z = add_outer(squares, total, times(total, -1.0 / taken))

    # It is the main eigenvector of the covariance's adjugate, which two power steps approach.
    a, b, c = cross(y, z), cross(z, x), cross(x, y)
    first = select(a[0] >= tl.maximum(b[1], c[2]), a, select(b[1] >= c[2], b, c))
    normal = apply((a, b, c), first)
    squared = dot(normal, normal)
    usable = (squared > 1e-36) & (squared < INF)
    return select(usable, times(normal, 1.0 / tl.sqrt(squared)), (zero, zero, zero + 1.0))


@triton.jit
def split_kernel(
    first: tl.tensor,
    last: tl.tensor,
    leaf_points: tl.tensor,
    points_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    made_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Give each node of a level an empty disc, and two children with empty boxes if it is large."""
    node = first + own_rows(BLOCK)
    mask = node < last
    row_ptr = _row(bounds_ptr, node, layout.BOUNDS)
    node_ptr = _row(nodes_ptr, node, layout.NODE)
    low, high = _box(row_ptr, mask)
    start, stop = _span(node_ptr, mask)
    size = _largest(sub(high, low))
    normal = _rough_normal(points_ptr, start, stop, times(add(low, high), 0.5), size)
    tl.store(row_ptr + layout.DISC_BOTTOM, INF, mask)
    tl.store(row_ptr + layout.DISC_TOP, -INF, mask)
    tl.store(row_ptr + layout.DISC_RADIUS, 0.0, mask)
    tl.store(node_ptr + layout.NODE_STOP, start + 1, mask & (size == 0))  # one stands for all

    splits = mask & (size > 0) & (stop - start > leaf_points)
    child = tl.where(splits, tl.atomic_add(made_ptr + 0 * node, 2, splits, sem="relaxed"), 0)
    tl.store(node_ptr + layout.NODE_CHILD, child, mask)
    for axis in tl.static_range(3):
        tl.store(row_ptr + layout.DISC_NORMAL + axis, normal[axis], mask)
        for side in tl.static_range(2):
            axis_ptr = _row(bounds_ptr, child + side, layout.BOUNDS) + axis
            tl.store(axis_ptr + layout.BOX_LOW, INF, splits)
            tl.store(axis_ptr + layout.BOX_HIGH, -INF, splits)


@triton.jit
def _is_below(p: Vec, low: Vec, high: Vec) -> tl.tensor:
    """Whether p is in the lower half of the box's longest side. Neither half is ever empty."""
    sides = sub(high, low)
    size = _largest(sides)
    x, y, z = (p[0], low[0], high[0]), (p[1], low[1], high[1]), (p[2], low[2], high[2])
    value, least, most = select(sides[0] == size, x, select(sides[1] == size, y, z))
    cut = (least + most) * 0.5
    return value <= tl.where(cut < most, cut, least)


@triton.jit
def sides_kernel(
    count: tl.tensor,
    points_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    below_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Widen each owner's disc to hold its points, and mark with 1 those below its cut."""
    at = own_rows(BLOCK)
    owner = tl.load(owners_ptr + at, at < count, other=-1)
    owned = owner >= 0
    p = load_rows(points_ptr, at, owned)
    owner_ptr = _row(bounds_ptr, owner, layout.BOUNDS)
    low, high = _box(owner_ptr, owned)
    tl.store(below_ptr + at, (owned & _is_below(p, low, high)).to(tl.int32), at < count)

    offset = sub(p, times(add(low, high), 0.5))
    height = dot(offset, _vector(owner_ptr + layout.DISC_NORMAL, owned))
    squared = dot(offset, offset)
    magnitude = tl.maximum(_largest(high), _largest(times(low, -1.0)))
    node = tl.max(owner)
    while node >= 0:
        own = owner == node
        row_ptr = _row(bounds_ptr, node, layout.BOUNDS)
        margin = layout.DISC_MARGIN * tl.max(tl.where(own, magnitude, 0.0))
        _widen(row_ptr + layout.DISC_BOTTOM, row_ptr + layout.DISC_TOP, height, own, margin)
        radius = tl.sqrt(tl.max(tl.where(own, squared, 0.0))) + margin
        radius_ptr = row_ptr + layout.DISC_RADIUS
        tl.atomic_max(radius_ptr, radius, radius > tl.load(radius_ptr), sem="relaxed")
        owner = tl.where(own, -1, owner)
        node = tl.max(owner)


@triton.jit
def partition_kernel(
    count: tl.tensor,
    points_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    new_points_ptr: tl.tensor,
    new_rows_ptr: tl.tensor,
    new_owners_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy each point to its child's span, in order. `sums` are the prefix sums of `below`."""
    at = own_rows(BLOCK)
    mask = at < count
    owner = tl.load(owners_ptr + at, mask, other=-1)
    node_ptr = _row(nodes_ptr, owner, layout.NODE)
    child = tl.load(node_ptr + layout.NODE_CHILD, owner >= 0, other=0)
    moves = child > 0
    start, stop = _span(node_ptr, moves)
    before = tl.load(sums_ptr + start, moves, other=0)
    middle = start + tl.load(sums_ptr + stop, moves, other=0) - before
    rank = tl.load(sums_ptr + at, moves, other=0) - before
    below = tl.load(sums_ptr + at + 1, moves, other=0) - before > rank
    place = tl.where(moves, tl.where(below, start + rank, middle + (at - start - rank)), at)
    store_rows(new_points_ptr, place, load_rows(points_ptr, at, mask), mask)
    tl.store(new_rows_ptr + place, tl.load(rows_ptr + at, mask, other=0), mask)
    tl.store(new_owners_ptr + place, tl.where(moves, tl.where(below, child, child + 1), -1), mask)

    ends = start, middle, stop
    for side in tl.static_range(2):
        child_ptr = _row(nodes_ptr, child + side, layout.NODE)
        tl.store(child_ptr + layout.NODE_START, ends[side], moves & (at == start))
        tl.store(child_ptr + layout.NODE_STOP, ends[side + 1], moves & (at == start))


@triton.jit
def _beyond(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.maximum(low - value, value - high), 0.0)


@triton.jit
def _to_node(bounds_ptr: tl.tensor, node: tl.tensor, mask: tl.tensor, p: Vec) -> tl.tensor:
    """The squared distance to the node's box or to its disc, whichever is further."""
    row_ptr = _row(bounds_ptr, node, layout.BOUNDS)
    low, high = _box(row_ptr, mask)
    gap = (
        _beyond(p[0], low[0], high[0]),
        _beyond(p[1], low[1], high[1]),
        _beyond(p[2], low[2], high[2]),
    )
    offset = sub(p, times(add(low, high), 0.5))
    height = dot(offset, _vector(row_ptr + layout.DISC_NORMAL, mask))
    bottom, top, radius = _vector(row_ptr + layout.DISC_BOTTOM, mask)
    over = _beyond(height, bottom, top)
    across = tl.sqrt(tl.maximum(dot(offset, offset) - height * height, 0.0))
    beside = tl.maximum(across - radius, 0.0)
    return tl.maximum(dot(gap, gap), over * over + beside * beside)


@triton.jit
def _scan_leaves(
    tree: Tuple, node: tl.tensor, p: Vec, above: tl.tensor, best: tl.tensor, winner: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    points_ptr, _, nodes_ptr = tree
    j, stop = _span(_row(nodes_ptr, node, layout.NODE), node >= 0)
    remaining = tl.max(stop - j)
    while remaining > 0:
        for k in tl.static_range(UNROLL):
            offset = sub(load_rows(points_ptr, j + k, j + k < stop), p)
            squared = dot(offset, offset)
            wins = (j + k < stop) & (squared > above) & (squared < best)
            best = tl.where(wins, squared, best)
            winner = tl.where(wins, j + k, winner)
        j += UNROLL
        remaining -= UNROLL
    return best, winner


@triton.jit
def _nearest(
    tree: Tuple, p: Vec, mask: tl.tensor, above: tl.tensor, stack: Tuple, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The squared distance and the place. A lane's `node` is -1 when it has none to visit.

    Lanes wait at their leaves until all are at one, so that they scan together.
    """
    _, bounds_ptr, nodes_ptr = tree
    stack_ptr, gaps_ptr = stack
    best = tl.full((BLOCK,), INF, tl.float64)
    winner = tl.zeros((BLOCK,), tl.int32)
    depth = tl.zeros((BLOCK,), tl.int32)
    node = tl.where(mask, 0, -1)
    while tl.max(node) >= 0:
        child = tl.load(_row(nodes_ptr, node, layout.NODE) + layout.NODE_CHILD, node >= 0, other=0)
        if tl.max(child) > 0:
            inner = child > 0
            one = _to_node(bounds_ptr, child, inner, p)
            other = _to_node(bounds_ptr, child + 1, inner, p)
            second_first = (other < one).to(tl.int32)
            further = tl.maximum(one, other)
            pushes = inner & (further < best)
            tl.store(stack_ptr + depth * BLOCK, child + 1 - second_first, pushes)
            tl.store(gaps_ptr + depth * BLOCK, further, pushes)
            depth += pushes.to(tl.int32)
            nearer = tl.where(tl.minimum(one, other) < best, child + second_first, -1)
            node = tl.where(inner, nearer, node)
        else:
            best, winner = _scan_leaves(tree, node, p, above, best, winner)
            node = tl.full((BLOCK,), -1, tl.int32)

        # Triton may give a lane's store and its load to different threads, hence the barriers.
        tl.debug_barrier()
        while tl.max(tl.where(node < 0, depth, 0)) > 0:
            pops = (node < 0) & (depth > 0)
            depth -= pops.to(tl.int32)
            resumes = pops & (tl.load(gaps_ptr + depth * BLOCK, pops, other=0.0) < best)
            node = tl.where(resumes, tl.load(stack_ptr + depth * BLOCK, pops, other=0), node)
        tl.debug_barrier()
    return best, winner


@triton.jit
def nearest_kernel(
    points_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    count: tl.tensor,
    above: tl.tensor,
    levels: tl.tensor,
    stack_ptr: tl.tensor,
    gaps_ptr: tl.tensor,
    found_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """For each query, the place and the distance of the nearest point whose square is over `above`.

    `stack` and `gaps` are scratch of (programs, `levels`, BLOCK) items. Without such a point, the
    distance is Inf.
    """
    tree = points_ptr, bounds_ptr, nodes_ptr
    own = tl.program_id(0).to(tl.int64) * levels * BLOCK + tl.arange(0, BLOCK)
    at = own_rows(BLOCK)
    while tl.min(at) < count:
        p = load_rows(queries_ptr, at, at < count)
        best, winner = _nearest(
            tree, p, at < count, above, (stack_ptr + own, gaps_ptr + own), BLOCK
        )
        tl.store(found_ptr + at, winner, at < count)
        tl.store(out_ptr + at, tl.sqrt(best), at < count)
        at += tl.num_programs(0) * BLOCK
