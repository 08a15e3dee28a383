"""A k-d tree in float64, and exact nearest points in it at any distance; see `layout.BOUNDS`."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels.cpu.vec3 import Array, Vec, dot, row, sub, times
from regcli_kernels.layout import (
    BOX_HIGH,
    BOX_LOW,
    DISC_BOTTOM,
    DISC_MARGIN,
    DISC_NORMAL,
    DISC_RADIUS,
    DISC_SAMPLE,
    DISC_TOP,
    LEAF_POINTS,
    NODE_CHILD,
    NODE_START,
    NODE_STOP,
)
from regcli_kernels.runtime.cpu_loop import helper, loop, routine

Tree = tuple[Array, Array, Array]  # the points in the tree's order, bounds, nodes

# A split halves a box along one axis, and there are 1,175 halvings from `layout.HUGE` to zero.
MAX_DEPTH = 4096


@helper
def _vector(bounds: Array, node: Any, first: int) -> Vec:
    at = np.uint64(node)
    return bounds[at, first], bounds[at, first + 1], bounds[at, first + 2]


@helper
def _store(bounds: Array, node: Any, first: int, vector: Vec) -> None:
    bounds[node, first], bounds[node, first + 1], bounds[node, first + 2] = vector


@helper
def _centre(bounds: Array, node: Any) -> Vec:
    low, high = _vector(bounds, node, BOX_LOW), _vector(bounds, node, BOX_HIGH)
    return (low[0] + high[0]) / 2, (low[1] + high[1]) / 2, (low[2] + high[2]) / 2


@routine
def _fit_box(points: Array, bounds: Array, node: int) -> None:
    x0, y0, z0 = x1, y1, z1 = row(points, 0)
    for i in range(len(points)):
        x, y, z = row(points, i)
        x0, y0, z0 = min(x0, x), min(y0, y), min(z0, z)
        x1, y1, z1 = max(x1, x), max(y1, y), max(z1, z)
    _store(bounds, node, BOX_LOW, (x0, y0, z0))
    _store(bounds, node, BOX_HIGH, (x1, y1, z1))


@routine
def _rough_normal(points: Array, centre: Vec, per_size: float) -> Vec:
    """The direction in which a sample spreads least. Any unit vector gives a valid disc."""
    count = sx = sy = sz = xx = xy = xz = yy = yz = zz = 0.0
    for i in range(0, len(points), max(len(points) // DISC_SAMPLE, 1)):
        x, y, z = times(sub(row(points, i), centre), per_size)
        count, sx, sy, sz = count + 1, sx + x, sy + y, sz + z
        xx, xy, xz = xx + x * x, xy + x * y, xz + x * z
        yy, yz, zz = yy + y * y, yz + y * z, zz + z * z
    xx, xy, xz = xx - sx * sx / count, xy - sx * sy / count, xz - sx * sz / count
    yy, yz, zz = yy - sy * sy / count, yz - sy * sz / count, zz - sz * sz / count

    # It is the main eigenvector of the covariance's adjugate, which two power steps approach.
    a = (yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy)
    b = (a[1], xx * zz - xz * xz, xy * xz - xx * yz)
    c = (a[2], b[2], xx * yy - xy * xy)
    first = a if a[0] >= max(b[1], c[2]) else b if b[1] >= c[2] else c
    normal = (dot(a, first), dot(b, first), dot(c, first))
    squared = dot(normal, normal)
    return times(normal, 1 / np.sqrt(squared)) if 1e-200 < squared < np.inf else (0.0, 0.0, 1.0)


@routine
def _fit_disc(points: Array, bounds: Array, node: int, size: float) -> None:
    centre = _centre(bounds, node)
    normal = _rough_normal(points, centre, 1 / size)
    bottom, top, squared = np.inf, -np.inf, 0.0
    for i in range(len(points)):
        offset = sub(row(points, i), centre)
        height = dot(offset, normal)
        bottom, top = min(bottom, height), max(top, height)
        squared = max(squared, dot(offset, offset))
    _store(bounds, node, DISC_NORMAL, normal)
    margin = DISC_MARGIN * (max(abs(centre[0]), abs(centre[1]), abs(centre[2])) + size / 2)
    _store(bounds, node, DISC_BOTTOM, (bottom - margin, top + margin, np.sqrt(squared) + margin))


@routine
def _partition(points: Array, rows: Array, axis: int, cut: float) -> int:
    """Moves the points at or below `cut` to the front, and counts them.

    Every point is swapped, because a branch here would be mispredicted half of the time.
    """
    end = np.uint64(0)
    for i in range(len(points)):
        below = points[i, np.uint64(axis)] <= cut
        point, number = row(points, i), rows[i]
        points[i, 0], points[i, 1], points[i, 2] = row(points, end)
        points[end, 0], points[end, 1], points[end, 2] = point
        rows[i] = rows[end]
        rows[end] = number
        end += np.uint64(below)
    return int(np.int64(end))


@loop
def grow(points: Array, rows: Array, bounds: Array, nodes: Array, used: Array) -> None:
    """Bounds and splits nodes from the first on, while `nodes` has room for two children.

    `points` and `rows` are reordered alike. `used` gets the numbers of nodes finished and made.
    """
    node, made = 0, 1
    while node < made and made + 2 <= len(nodes):
        start, stop = nodes[node, NODE_START], nodes[node, NODE_STOP]
        own = points[start:stop]
        _fit_box(own, bounds, node)
        x, y, z = sub(_vector(bounds, node, BOX_HIGH), _vector(bounds, node, BOX_LOW))
        size = max(x, y, z)
        _fit_disc(own, bounds, node, size)
        nodes[node, NODE_CHILD] = 0
        if size == 0:
            nodes[node, NODE_STOP] = start + 1  # one stands for all
        elif stop - start > LEAF_POINTS:
            axis = 0 if x == size else 1 if y == size else 2
            low, high = bounds[node, BOX_LOW + axis], bounds[node, BOX_HIGH + axis]
            cut = (low + high) / 2
            middle = start + _partition(own, rows[start:stop], axis, cut if cut < high else low)
            nodes[node, NODE_CHILD] = made
            nodes[made, NODE_START], nodes[made, NODE_STOP] = start, middle
            nodes[made + 1, NODE_START], nodes[made + 1, NODE_STOP] = middle, stop
            made += 2
        node += 1
    used[0], used[1] = node, made


@helper
def _to_box(bounds: Array, node: Any, p: Vec) -> Any:
    """The squared distance, as in the functions below."""
    below, above = sub(_vector(bounds, node, BOX_LOW), p), sub(p, _vector(bounds, node, BOX_HIGH))
    gap = (max(below[0], above[0], 0.0), max(below[1], above[1], 0.0), max(below[2], above[2], 0.0))
    return dot(gap, gap)


@helper
def _to_disc(bounds: Array, node: Any, p: Vec) -> Any:
    at = np.uint64(node)
    offset = sub(p, _centre(bounds, node))
    height = dot(offset, _vector(bounds, node, DISC_NORMAL))
    across = np.sqrt(max(dot(offset, offset) - height * height, 0.0))
    over = max(bounds[at, DISC_BOTTOM] - height, height - bounds[at, DISC_TOP], 0.0)
    beside = max(across - bounds[at, DISC_RADIUS], 0.0)
    return over * over + beside * beside


@helper
def _to_node(bounds: Array, node: Any, p: Vec, best: float) -> Any:
    """The disc costs more than the box, and is not tried where the box settles it."""
    squared = _to_box(bounds, node, p)
    if squared < best and best > 0.01 * bounds[np.uint64(node), DISC_RADIUS] ** 2:
        return max(squared, _to_disc(bounds, node, p))
    return squared


@helper
def _to_point(points: Array, j: Any, p: Vec) -> Any:
    offset = sub(row(points, j), p)
    return dot(offset, offset)


@loop
def nearest(
    tree: Tree, queries: Array, above: float, stack: Array, gaps: Array, found: Array, out: Array
) -> None:
    """For each query, the place and the distance of the nearest point whose square is over `above`.

    A search starts from the answer before it, so neighbouring queries should follow each other.
    `stack` and `gaps` are scratch of `MAX_DEPTH` items. Without such a point, the distance is Inf.
    """
    points, bounds, nodes = tree
    winner = np.uint64(0)
    for i in range(len(queries)):
        p = row(queries, i)
        best = _to_point(points, winner, p)
        if best <= above:
            best = np.inf
        stack[0], gaps[0] = 0, 0.0
        depth = 1
        while depth:
            depth -= 1
            node, gap = stack[np.uint64(depth)], gaps[np.uint64(depth)]
            while gap < best:
                child = nodes[np.uint64(node), NODE_CHILD]
                if child == 0:
                    start = nodes[np.uint64(node), NODE_START]
                    stop = nodes[np.uint64(node), NODE_STOP]
                    for j in range(np.uint64(start), np.uint64(stop)):
                        squared = _to_point(points, j, p)
                        if above < squared < best:
                            best, winner = squared, np.uint64(j)
                    break
                one, other = _to_node(bounds, child, p, best), _to_node(bounds, child + 1, p, best)
                second_first = np.int64(other < one)
                node, gap = child + second_first, min(one, other)
                stack[np.uint64(depth)] = child + 1 - second_first
                gaps[np.uint64(depth)] = max(one, other)
                depth += max(one, other) < best
        found[i], out[i] = winner, np.sqrt(best)
