"""A descriptor per point: a soft histogram of its neighbours; see `layout.DESCRIPTOR`."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import Grid, bucket_of, cell_of
from regcli_kernels.cpu.vec3 import Array, Vec, dot, empty_tile, fill, row, sub, tile_get, tile_put
from regcli_kernels.runtime.cpu_loop import helper, loop

_MAX_NEIGHBOURS = 4096  # a solid ball of voxels holds fewer
# With a power of two as the tile's width, all its rows would compete for the same cache lines.
_WIDTH = _MAX_NEIGHBOURS + 16
_OFFSET, _NORMAL, _POSITION, _TILE_ROWS = 0, 3, 6, 9

_SLOPE_STRIDE = layout.ELEVATIONS
_SHELL_STRIDE = layout.ELEVATIONS * layout.SLOPES
# The first of the innermost shell's two middle slopes and elevations.
_FIRST_PLANAR_BIN = _SLOPE_STRIDE + layout.ELEVATIONS // 2 - 1

_ONE = np.float32(1)
_HALF = np.float32(0.5)
_NEARLY_ONE = np.float32(0.9999)  # keeps a position below the last bin, so the next bin exists


@helper
def _gather(p: Vec, limit: np.float32, normals: Array, grid: Grid, tile: Array) -> int:
    """Put the offsets and normals of the points within the squared `limit` in the tile."""
    points, starts, shape = grid
    cell = cell_of(p, shape)
    cells = layout.GRID_REACH
    count = 0
    for dz in range(-cells, cells + 1):
        for dy in range(-cells, cells + 1):
            bucket = bucket_of(cell, dy, dz, shape)
            for j in range(starts[bucket - cells], starts[bucket + cells + 1]):
                # Every point is written, and only a wanted one is counted: that needs no branch.
                offset = sub(row(points, j), p)
                normal = row(normals, j)
                tile_put(tile, _WIDTH, _OFFSET, count, offset)
                tile_put(tile, _WIDTH, _NORMAL, count, normal)
                squared = dot(offset, offset)
                wanted = (squared < limit) & (squared > 0) & (dot(normal, normal) > 0)
                count += wanted & (count < _MAX_NEIGHBOURS - 1)
    return count


@helper
def _locate(n: Vec, per_radius: np.float32, count: int, tile: Array) -> np.float32:
    """Put each neighbour's position on the three axes of bins in the tile.

    Returns the sum of their heights along the normal n.
    """
    height = np.float32(0)
    for j in range(count):
        offset = tile_get(tile, _WIDTH, _OFFSET, j)
        m = tile_get(tile, _WIDTH, _NORMAL, j)
        length = np.sqrt(dot(offset, offset))
        half = _HALF / length  # maps a projection to [-0.5, 0.5]
        height += dot(offset, n)
        shell = length * per_radius * (_NEARLY_ONE * np.float32(layout.SHELLS - 1))
        slope = dot(offset, m) * (half if dot(n, m) >= 0 else -half) * _NEARLY_ONE + _HALF
        slope *= np.float32(layout.SLOPES - 1)
        elevation = dot(offset, n) * half * _NEARLY_ONE + _HALF
        elevation *= np.float32(layout.ELEVATIONS - 1)
        tile_put(tile, _WIDTH, _POSITION, j, (shell, slope, elevation))
    return height


@helper
def _histogram(count: int, tile: Array, counts: Array) -> None:
    """Share each neighbour among the eight bins around its position, by trilinear weights."""
    fill(counts, 0)
    for j in range(count):
        u, v, w = tile_get(tile, _WIDTH, _POSITION, j)
        shell, slope, elevation = np.int32(u), np.int32(v), np.int32(w)
        u, v, w = u - np.float32(shell), v - np.float32(slope), w - np.float32(elevation)
        first = shell * _SHELL_STRIDE + slope * _SLOPE_STRIDE + elevation
        for corner in range(4):
            share = (u if corner & 2 else _ONE - u) * (v if corner & 1 else _ONE - v)
            at = np.uint64(first + (corner >> 1) * _SHELL_STRIDE + (corner & 1) * _SLOPE_STRIDE)
            counts[at] += share * (_ONE - w)
            counts[at + np.uint64(1)] += share * w


def scratch() -> tuple[Array, Array]:
    """The tile and the histogram of `describe`."""
    return empty_tile(_TILE_ROWS * _WIDTH, np.float32), np.empty(layout.DESCRIPTOR, np.float32)


@loop
def describe(
    queries: Array,
    query_normals: Array,
    radius: float,
    normals: Array,
    grid: Grid,
    scratch: tuple[Array, Array],
    out: Array,
    nonplanarity: Array,
) -> None:
    """Each query's descriptor and non-planarity. The signs of the normals do not matter.

    A descriptor is a unit vector, or zeros if the query has no normal.
    """
    tile, counts = scratch
    per_radius = np.float32(1 / radius)
    for i in range(len(queries)):
        n = row(query_normals, i)
        count = 0
        if dot(n, n) > 0:
            count = _gather(row(queries, i), np.float32(radius * radius), normals, grid, tile)
        height = _locate(n, per_radius, count, tile)
        _histogram(count, tile, counts)

        # Orient the normal towards the neighbours. Flipping it reverses the slopes and elevations.
        flip = _SHELL_STRIDE - 1 if height < 0 else 0
        per_neighbour = _ONE / np.float32(max(count, 1))
        for k in range(layout.DESCRIPTOR):
            # Without abs the root might fail, so it would be a call and would not vectorise.
            out[i, k] = np.sqrt(abs(counts[k ^ flip] * per_neighbour))

        planar = 0.0
        for k in range(_FIRST_PLANAR_BIN, layout.DESCRIPTOR, _SHELL_STRIDE):
            above = k + _SLOPE_STRIDE
            planar += counts[k] + counts[k + 1] + counts[above] + counts[above + 1]
        nonplanarity[i] = (layout.PLANAR_SHARE - planar / max(count, 1)) ** 2
