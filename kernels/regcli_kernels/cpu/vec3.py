"""Three-vectors as tuples, which Numba keeps in registers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from regcli_kernels.runtime.cpu_loop import helper

Array = NDArray[Any]
Vec = tuple[Any, Any, Any]


@helper
def row(points: Array, i: Any) -> Vec:
    at = np.uint64(i)  # unsigned, to spare the test for a negative index
    return points[at, 0], points[at, 1], points[at, 2]


@helper
def column(table: Array, first: int, j: int) -> Vec:
    at = np.uint64(j)
    return table[first, at], table[first + 1, at], table[first + 2, at]


@helper
def fill(values: Array, value: Any) -> None:
    """Slice assignment takes far longer to compile."""
    for i in range(len(values)):
        values[i] = value


@helper
def sub(a: Vec, b: Vec) -> Vec:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@helper
def times(a: Vec, k: Any) -> Vec:
    return a[0] * k, a[1] * k, a[2] * k


@helper
def add_times(a: Vec, b: Vec, k: Any) -> Vec:
    return a[0] + b[0] * k, a[1] + b[1] * k, a[2] + b[2] * k


@helper
def dot(a: Vec, b: Vec) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@helper
def cross(a: Vec, b: Vec) -> Vec:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@helper
def turned(pose: Array, a: Vec) -> Vec:
    """By the linear part of a `layout.POSE`."""
    return (
        dot((pose[0], pose[1], pose[2]), a),
        dot((pose[3], pose[4], pose[5]), a),
        dot((pose[6], pose[7], pose[8]), a),
    )


@helper
def moved(pose: Array, a: Vec) -> Vec:
    x, y, z = turned(pose, a)
    return np.float32(x + pose[9]), np.float32(y + pose[10]), np.float32(z + pose[11])
