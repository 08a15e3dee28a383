"""Descriptors on the CPU: the twin of `jit/descriptors.py`."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.compiled import helper, loop
from regcli_kernels.cpu.grid import Grid, bucket_of, cell_of
from regcli_kernels.cpu.vec3 import Array, Vec, dot, row, sub

_MOST = 4096  # neighbours; a solid ball of voxels holds fewer
_ONE, _HALF, _NEARLY = np.float32(1), np.float32(0.5), np.float32(0.9999)
_SLOPE, _SHELL = layout.ELEVATIONS, layout.ELEVATIONS * layout.SLOPES  # strides in a descriptor


@helper
def _gather(p: Vec, limit: np.float32, normals: Array, grid: Grid, near: Array) -> int:
    """Fill the columns of `near` with the offsets and normals of the points within the squared `limit`."""
    points, starts, shape = grid
    cell, count, reach = cell_of(p, shape), 0, layout.GRID_REACH
    for dz in range(-reach, reach + 1):
        for dy in range(-reach, reach + 1):
            bucket = bucket_of(cell, dy, dz, shape)
            for j in range(starts[bucket - reach], starts[bucket + reach + 1]):
                offset, normal, at = sub(row(points, j), p), row(normals, j), np.uint64(count)
                near[0, at], near[1, at], near[2, at] = offset
                near[3, at], near[4, at], near[5, at] = normal
                squared = dot(offset, offset)
                count += (squared < limit) & (squared > 0) & (dot(normal, normal) > 0) & (count < _MOST - 1)
    return count


@loop
def describe(
    queries: Array, query_normals: Array, radius: float, normals: Array, grid: Grid, out: Array, relief: Array
) -> None:
    """A unit vector per query, or zeros, and its relief; see `layout.DESCRIPTOR`. Signs of normals do not matter."""
    near, places = np.empty((6, _MOST), np.float32), np.empty((3, _MOST), np.float32)
    counts, per_radius = np.empty(layout.DESCRIPTOR, np.float32), np.float32(1 / radius)
    for i in range(len(queries)):
        n = row(query_normals, i)
        count = _gather(row(queries, i), np.float32(radius * radius), normals, grid, near) if dot(n, n) > 0 else 0
        height = np.float32(0)
        for j in range(count):
            d, m = (near[0, j], near[1, j], near[2, j]), (near[3, j], near[4, j], near[5, j])
            length = np.sqrt(dot(d, d))
            half = _HALF / length
            height += dot(d, n)
            places[0, j] = length * per_radius * (_NEARLY * np.float32(layout.SHELLS - 1))
            slope = dot(d, m) * (half if dot(n, m) >= 0 else -half)
            places[1, j] = (slope * _NEARLY + _HALF) * np.float32(layout.SLOPES - 1)
            places[2, j] = (dot(d, n) * half * _NEARLY + _HALF) * np.float32(layout.ELEVATIONS - 1)
        counts[:] = 0
        for j in range(count):
            shell, slope, elevation = np.int32(places[0, j]), np.int32(places[1, j]), np.int32(places[2, j])
            u, v = places[0, j] - np.float32(shell), places[1, j] - np.float32(slope)
            w, first = places[2, j] - np.float32(elevation), shell * _SHELL + slope * _SLOPE + elevation
            for corner in range(4):
                share = (u if corner & 2 else _ONE - u) * (v if corner & 1 else _ONE - v)
                at = np.uint64(first + (corner >> 1) * _SHELL + (corner & 1) * _SLOPE)
                counts[at] += share * (_ONE - w)
                counts[at + np.uint64(1)] += share * w
        flip = _SHELL - 1 if height < 0 else 0  # the normal is taken to point to the side where the neighbours lie
        for k in range(layout.DESCRIPTOR):
            out[i, k] = np.sqrt(counts[k ^ flip] / np.float32(max(count, 1)))
        flat = 0.0
        for k in range(_SLOPE + _SLOPE // 2 - 1, layout.DESCRIPTOR, _SHELL):
            flat += counts[k] + counts[k + 1] + counts[k + _SLOPE] + counts[k + _SLOPE + 1]
        relief[i] = (layout.FLAT_RELIEF - flat / max(count, 1)) ** 2
