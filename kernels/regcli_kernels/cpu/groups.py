"""Groups of mutually compatible matches on the CPU: the twin of `gpu/groups.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, Vec, column, dot, fill, sub
from regcli_kernels.runtime.cpu_loop import helper, loop, routine

_SLACK = np.float32(layout.ANGLE_SLACK)


@routine
def _compatible(
    matches: Array, i: int, count: int, scale: Any, tolerance: Any, stretch: Any, out: Array
) -> None:
    """Which of the first `count` matches keep their distance from match i, and the angles of their normals."""
    p, n, q, m = (
        column(matches, 0, i),
        column(matches, 3, i),
        column(matches, 6, i),
        column(matches, 9, i),
    )
    for j in range(count):
        u, v = sub(column(matches, 0, j), p), sub(column(matches, 6, j), q)
        own_n, own_m = column(matches, 3, j), column(matches, 9, j)
        a, b = np.sqrt(dot(u, u)), np.sqrt(dot(v, v))
        slack = _SLACK * a * b
        out[j] = (
            (abs(scale * a - b) < tolerance + stretch * b)
            & (b > tolerance + tolerance)
            & (abs(abs(dot(n, own_n)) - abs(dot(m, own_m))) < _SLACK)
            & (abs(abs(dot(n, u)) * b - abs(dot(m, v)) * a) < slack)
            & (abs(abs(dot(own_n, u)) * b - abs(dot(own_m, v)) * a) < slack)
        )


@helper
def _add_moments(s: Vec, t: Vec, sums: Array) -> None:
    sums[layout.WEIGHT] += 1
    sums[layout.SOURCE_SQUARES] += dot(s, s)
    sums[layout.TARGET_SQUARES] += dot(t, t)
    for axis in range(3):
        sums[layout.SOURCE_SUM + axis] += s[axis]
        sums[layout.TARGET_SUM + axis] += t[axis]
        for other in range(3):
            sums[layout.CROSS + 3 * axis + other] += t[axis] * s[other]


def scratch(count: int, most: int) -> tuple[Array, ...]:
    return np.empty((layout.MATCH, most), np.float32), *(
        np.empty(size, np.int32) for size in (count, most, most)
    )


@loop
def grow(
    matches: Array, seeds: Array, scales: Array, tolerance: float, stretch: float, scratch: tuple[Array, ...],
    moments: Array,
) -> None:  # fmt: skip
    """Adds the `layout.MOMENTS` of a group around each seed.

    The seed's first `most` compatible matches form a graph. Its best-connected members become pivots, one by one,
    and whatever is not compatible with a pivot leaves the group.
    """
    local, flags, degrees, member = scratch
    count, most, slack, give = len(flags), len(member), np.float32(tolerance), np.float32(stretch)
    for g in range(len(seeds)):
        _compatible(matches, seeds[g], count, scales[g], slack, give, flags)
        size = 0
        for j in range(count):
            if flags[j] and size < most:
                for k in range(layout.MATCH):
                    local[k, size] = matches[k, j]
                size += 1
        fill(degrees, 1)
        fill(member, 1)
        for i in range(size):
            _compatible(local, i, i, scales[g], slack, give, flags)
            total = np.int32(0)
            for j in range(i):
                degrees[j] += flags[j]
                total += flags[j]
            degrees[i] += total
        for _ in range(layout.PIVOTS):
            pivot, best = -1, 0
            for j in range(size):
                if degrees[j] * member[j] > best:
                    pivot, best = j, degrees[j]
            if pivot >= 0:
                _compatible(local, pivot, size, scales[g], slack, give, flags)
                flags[pivot], degrees[pivot] = 1, 0
                for j in range(size):
                    member[j] &= flags[j]
        _add_moments(column(matches, 0, seeds[g]), column(matches, 6, seeds[g]), moments[g])
        for j in range(size):
            if member[j]:
                _add_moments(column(local, 0, j), column(local, 6, j), moments[g])
