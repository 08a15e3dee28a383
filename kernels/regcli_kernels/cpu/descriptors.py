"""A descriptor per point: a soft histogram of its neighbours; see `layout.DESCRIPTOR`."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import Grid, bucket_of, cell_of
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
)
from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime.cpu_lanes import WIDTH
from regcli_kernels.runtime.cpu_loop import helper, parallel_loop

_MAX_CANDIDATES = 7168  # a solid ball of voxels about a cell holds fewer
# With a power of two as a tile's width, all its rows would compete for the same cache lines.
_TILE = _MAX_CANDIDATES + WIDTH
_POINT, _NORMAL = 0, 3  # rows of the candidates' tile
_SHELL, _SLOPE, _ELEVATION = range(3)  # rows of the neighbours' tile
_HALF_DIAGONAL = 0.87  # of a cell

_SLOPE_STRIDE = layout.ELEVATIONS
_SHELL_STRIDE = layout.ELEVATIONS * layout.SLOPES
# The first of the innermost shell's two middle slopes and elevations.
_FIRST_PLANAR_BIN = _SLOPE_STRIDE + layout.ELEVATIONS // 2 - 1
# A row of partial counts has a lane for each elevation of two slopes in a row. Neighbours take
# turns among copies of the rows, so that one addition need not wait for the last.
_COPIES = 4
_ROWS = layout.SHELLS * layout.SLOPES

_NEARLY_ONE = 0.9999  # keeps a position below the last bin, so the next bin exists


@helper
def _gather(centre: Vec, reach: float, normals: Array, grid: Grid, tile: Array) -> int:
    """Put the points with normals within `reach` in the tile, and then a lane's width of NaN."""
    columns, starts, shape = grid
    cell = cell_of(centre, shape)
    cells = layout.GRID_REACH
    limit = np.float32(reach * reach)
    count = 0
    for dz in range(-cells, cells + 1):
        for dy in range(-cells, cells + 1):
            bucket = bucket_of(cell, dy, dz, shape)
            for j in range(starts[bucket - cells], starts[bucket + cells + 1]):
                # Every point is written, and only a wanted one is counted: that needs no branch.
                p, normal = column(columns, 0, j), row(normals, j)
                put_column(tile, _POINT, count, p)
                put_column(tile, _NORMAL, count, normal)
                offset = sub(p, centre)
                wanted = (dot(offset, offset) < limit) & (dot(normal, normal) > 0)
                count += wanted & (count < _MAX_CANDIDATES - 1)
    lanes.store(lanes.splat(np.nan), tile, _POINT, count)
    return count


@helper
def _locate(
    p: Vec, n: Vec, radius: float, candidates: Array, count: int, positions: Array
) -> tuple[int, float]:
    """Put the position on the three axes of bins of each candidate within `radius`.

    Returns their number, and the sum of their heights along the normal n.
    """
    found = 0
    heights = lanes.splat(0.0)
    for j in range(0, count, WIDTH):
        offset = sub(lanes_at(candidates, _POINT, j), p)
        m = lanes_at(candidates, _NORMAL, j)
        squared = dot(offset, offset)
        near = (squared < radius * radius) & (squared > 0)
        length = lanes.sqrt(squared)
        half = (0.5 * _NEARLY_ONE) / length  # maps a projection to [-0.5, 0.5]
        height = dot(offset, n)
        heights = lanes.where(near, heights + height, heights)
        shell = length * (_NEARLY_ONE * (layout.SHELLS - 1) / radius)
        slope = dot(offset, m) * lanes.where(dot(m, n) >= 0, half, 0 - half) + 0.5
        elevation = (height * half + 0.5) * (layout.ELEVATIONS - 1)
        lanes.store(lanes.compress(near, shell), positions, _SHELL, found)
        lanes.store(lanes.compress(near, slope * (layout.SLOPES - 1)), positions, _SLOPE, found)
        lanes.store(lanes.compress(near, elevation), positions, _ELEVATION, found)
        found += lanes.count(near)
    return found, lanes.total(heights)


@helper
def _histogram(count: int, positions: Array, rows: Array, partial: Array, counts: Array) -> None:
    """Share each neighbour among the eight bins around its position, by trilinear weights."""
    copy = (lanes.numbers() & (_COPIES - 1)) * _ROWS
    for j in range(0, count, WIDTH):
        shell, slope = lanes.load(positions, _SHELL, j), lanes.load(positions, _SLOPE, j)
        whole_shell, whole_slope = lanes.to_int(shell), lanes.to_int(slope)
        lanes.store(shell - lanes.to_float(whole_shell), positions, _SHELL, j)
        lanes.store(slope - lanes.to_float(whole_slope), positions, _SLOPE, j)
        lanes.store((copy + whole_shell * layout.SLOPES + whole_slope) * WIDTH, rows, j)

    fill(partial, 0)
    elevations = lanes.to_float(lanes.numbers() & (layout.ELEVATIONS - 1))
    first_slope = lanes.where(lanes.numbers() < layout.ELEVATIONS, lanes.splat(1.0), 0.0)
    for j in range(count):
        by_elevation = lanes.maximum(1 - abs(elevations - positions[_ELEVATION, j]), 0.0)
        weights = by_elevation * abs(first_slope - positions[_SLOPE, j])
        outer = weights * positions[_SHELL, j]
        inner_at, outer_at = rows[j], rows[j] + layout.SLOPES * WIDTH
        lanes.store(lanes.load(partial, inner_at) + (weights - outer), partial, inner_at)
        lanes.store(lanes.load(partial, outer_at) + outer, partial, outer_at)

    fill(counts, 0)
    for k in range(_ROWS - 1):
        added = lanes.load(counts, k * _SLOPE_STRIDE)
        for copy_row in range(k, _COPIES * _ROWS, _ROWS):
            added += lanes.load(partial, copy_row * WIDTH)
        lanes.store(added, counts, k * _SLOPE_STRIDE)


@parallel_loop
def describe(
    task: int,
    size: int,
    radius: float,
    normals: Array,
    grid: Grid,
    out: Array,
    nonplanarity: Array,
) -> None:
    """Each point's descriptor and non-planarity. The signs of the normals do not matter.

    A descriptor is a unit vector, or zeros if the point has no normal. A cell's points follow on
    each other, and share their candidates.
    """
    columns, _, (per_cell, _, _, _) = grid
    candidates = lanes.scratch((6, _TILE), np.float32)
    positions = lanes.scratch((3, _TILE), np.float32)
    rows = lanes.scratch((_TILE,), np.int32)
    partial = lanes.scratch((_COPIES * _ROWS * WIDTH,), np.float32)
    counts = lanes.scratch((layout.DESCRIPTOR,), np.float32)
    gathered = 0
    corner = np.float32(np.nan), np.float32(np.nan), np.float32(np.nan)
    first, end = block(task, size, len(out))
    for i in range(first, end):
        p, n = column(columns, 0, i), row(normals, i)
        x, y, z = times(p, per_cell)
        own = np.floor(x), np.floor(y), np.floor(z)
        if (own[0] != corner[0]) | (own[1] != corner[1]) | (own[2] != corner[2]):
            corner = own
            half = np.float32(0.5)
            centre = times(sub(corner, (-half, -half, -half)), np.float32(1) / per_cell)
            gathered = _gather(
                centre, radius + _HALF_DIAGONAL / per_cell, normals, grid, candidates
            )
        count, height = _locate(p, n, radius, candidates, gathered * (dot(n, n) > 0), positions)
        _histogram(count, positions, rows, partial, counts)

        # Orient the normal towards the neighbours. Flipping it reverses the slopes and elevations.
        flip = _SHELL_STRIDE - 1 if height < 0 else 0
        for k in range(layout.DESCRIPTOR):
            partial[k] = counts[np.uint64(k ^ flip)]
        for k in range(0, layout.DESCRIPTOR, WIDTH):
            lanes.store(lanes.sqrt(abs(lanes.load(partial, k)) * (1 / max(count, 1))), out, i, k)

        planar = 0.0
        for k in range(_FIRST_PLANAR_BIN, layout.DESCRIPTOR, _SHELL_STRIDE):
            above = k + _SLOPE_STRIDE
            planar += counts[k] + counts[k + 1] + counts[above] + counts[above + 1]
        nonplanarity[i] = (layout.PLANAR_SHARE - planar / max(count, 1)) ** 2
