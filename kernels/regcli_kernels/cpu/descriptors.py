"""Descriptors on the CPU: the twin of `gpu/descriptors.py`."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.grid import Grid, bucket_of, cell_of
from regcli_kernels.cpu.tiles import aligned, get, put
from regcli_kernels.cpu.vec3 import Array, Vec, dot, fill, row, sub
from regcli_kernels.runtime.cpu_loop import helper, loop

_MOST = 4096  # neighbours; a solid ball of voxels holds fewer
_WIDTH = (
    _MOST + 16
)  # of a row of scratch; with a power of two, all rows would compete for the same cache lines
_OFFSET, _NORMAL, _PLACE = 0, 3, 6  # rows
_ONE, _HALF, _NEARLY = np.float32(1), np.float32(0.5), np.float32(0.9999)
_SLOPE, _SHELL = layout.ELEVATIONS, layout.ELEVATIONS * layout.SLOPES  # strides in a descriptor


@helper
def _gather(p: Vec, limit: np.float32, normals: Array, grid: Grid, near: Array) -> int:
    """Fill `near` with the offsets and normals of the points within the squared `limit`."""
    points, starts, shape = grid
    cell, count, reach = cell_of(p, shape), 0, layout.GRID_REACH
    for dz in range(-reach, reach + 1):
        for dy in range(-reach, reach + 1):
            bucket = bucket_of(cell, dy, dz, shape)
            for j in range(starts[bucket - reach], starts[bucket + reach + 1]):
                offset, normal = sub(row(points, j), p), row(normals, j)
                put(near, _WIDTH, _OFFSET, count, offset)
                put(near, _WIDTH, _NORMAL, count, normal)
                squared = dot(offset, offset)
                count += (
                    (squared < limit)
                    & (squared > 0)
                    & (dot(normal, normal) > 0)
                    & (count < _MOST - 1)
                )
    return count


def scratch() -> tuple[Array, Array]:
    return aligned(9 * _WIDTH, np.float32), np.empty(layout.DESCRIPTOR, np.float32)


@loop
def describe(
    queries: Array, query_normals: Array, radius: float, normals: Array, grid: Grid,
    scratch: tuple[Array, Array], out: Array, nonplanarity: Array,
) -> None:  # fmt: skip
    """A unit vector per query, or zeros, and its nonplanarity; see `layout.DESCRIPTOR`. Signs of normals do not matter."""
    (near, counts), per_radius = scratch, np.float32(1 / radius)
    for i in range(len(queries)):
        n = row(query_normals, i)
        count = (
            _gather(row(queries, i), np.float32(radius * radius), normals, grid, near)
            if dot(n, n) > 0
            else 0
        )
        height = np.float32(0)
        for j in range(count):
            d, m = get(near, _WIDTH, _OFFSET, j), get(near, _WIDTH, _NORMAL, j)
            length = np.sqrt(dot(d, d))
            half = _HALF / length
            height += dot(d, n)
            u = length * per_radius * (_NEARLY * np.float32(layout.SHELLS - 1))
            v = (dot(d, m) * (half if dot(n, m) >= 0 else -half) * _NEARLY + _HALF) * np.float32(
                layout.SLOPES - 1
            )
            w = (dot(d, n) * half * _NEARLY + _HALF) * np.float32(layout.ELEVATIONS - 1)
            put(near, _WIDTH, _PLACE, j, (u, v, w))
        fill(counts, 0)
        for j in range(count):
            u, v, w = get(near, _WIDTH, _PLACE, j)
            shell, slope, elevation = np.int32(u), np.int32(v), np.int32(w)
            u, v, w = u - np.float32(shell), v - np.float32(slope), w - np.float32(elevation)
            first = shell * _SHELL + slope * _SLOPE + elevation
            for corner in range(4):
                share = (u if corner & 2 else _ONE - u) * (v if corner & 1 else _ONE - v)
                at = np.uint64(first + (corner >> 1) * _SHELL + (corner & 1) * _SLOPE)
                counts[at] += share * (_ONE - w)
                counts[at + np.uint64(1)] += share * w
        flip = (
            _SHELL - 1 if height < 0 else 0
        )  # the normal is taken to point to the side where the neighbours lie
        each = _ONE / np.float32(max(count, 1))
        for k in range(layout.DESCRIPTOR):
            out[i, k] = np.sqrt(
                abs(counts[k ^ flip] * each)
            )  # a root that may fail is a call, and not vectorised
        flat = 0.0
        for k in range(_SLOPE + _SLOPE // 2 - 1, layout.DESCRIPTOR, _SHELL):
            flat += counts[k] + counts[k + 1] + counts[k + _SLOPE] + counts[k + _SLOPE + 1]
        nonplanarity[i] = (layout.PLANAR_SHARE - flat / max(count, 1)) ** 2
