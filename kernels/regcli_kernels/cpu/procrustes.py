"""The closed-form fit of a similarity to weighted moments, with one problem at a time."""

from __future__ import annotations

import numpy as np

from regcli_kernels import layout
from regcli_kernels.cpu.vec3 import Array, Vec, add_times, cross, dot, fill, rotate, row, times
from regcli_kernels.runtime.cpu_loop import helper

# The lowest and the highest scale, whether it is Umeyama's, and the axis of a yaw-only fit or -1.
Model = tuple[float, float, bool, int]

_MOST_SWEEPS = 12
_SQUARED_TOLERANCE = layout.RANK_TOLERANCE**2


@helper
def _put(matrix: Array, r: int, a: Vec) -> None:
    matrix[r, 0], matrix[r, 1], matrix[r, 2] = a


@helper
def _orthogonalise(h: Array, i: int, j: int) -> bool:
    """Apply the Jacobi rotation that makes rows i and j orthogonal to them, and to those 3 further.

    It leaves the longer in row i. Returns whether the rotation was a large one.
    """
    a, b = row(h, i), row(h, j)
    aa, bb, ab = dot(a, a), dot(b, b), dot(a, b)
    cosine, sine = 1.0, 0.0
    if ab * ab > 1e-34 * aa * bb:
        gap = aa - bb
        inverse = 1 / np.sqrt(gap * gap + 4 * ab * ab)
        cosine = np.sqrt(0.5 + 0.5 * abs(gap) * inverse)
        sine = (ab if gap >= 0 else -ab) * inverse / cosine
    if aa < bb:
        cosine, sine = -sine, cosine
    for shift in (0, 3):
        a, b = row(h, i + shift), row(h, j + shift)
        _put(h, i + shift, add_times(times(a, cosine), b, sine))
        _put(h, j + shift, add_times(times(b, cosine), a, -sine))
    return (ab * ab > 1e-16 * aa * bb) & (min(aa, bb) > 1e-40) | (aa < bb)


@helper
def _best_rotation(h: Array, out: Array) -> bool:
    """The R that maximises trace(R^T H), and whether H has the rank 2 that determines it.

    H is the first three of six rows. Its SVD is found by one-sided Jacobi rotations.
    """
    for r in range(3):
        _put(h, 3 + r, (1.0 * (r == 0), 1.0 * (r == 1), 1.0 * (r == 2)))
    for _ in range(_MOST_SWEEPS):
        large = False
        for pair in range(3):
            large |= _orthogonalise(h, pair // 2, min(pair + 1, 2))
        if not large:  # convergence is quadratic
            break
    a, b, u, v = row(h, 0), row(h, 1), row(h, 3), row(h, 4)
    determined = dot(b, b) > _SQUARED_TOLERANCE * dot(a, a)
    a, b = times(a, 1 / np.sqrt(dot(a, a))), times(b, 1 / np.sqrt(dot(b, b)))
    # Taking both third vectors as cross products rules out a reflection and covers rank 2.
    c, w = cross(a, b), cross(u, v)
    for r in range(3):
        line = add_times(add_times(times(a, u[r]), b, v[r]), c, w[r])
        out[3 * r], out[3 * r + 1], out[3 * r + 2] = line
    return determined


@helper
def _best_yaw(h: Array, up: int, out: Array) -> bool:
    """As `_best_rotation`, among the rotations about axis number `up`."""
    i, j = (up + 1) % 3, (up + 2) % 3
    cosine, sine = h[i, i] + h[j, j], h[j, i] - h[i, j]
    norm = np.sqrt(cosine * cosine + sine * sine)
    out[4 * up] = 1
    out[4 * i] = out[4 * j] = cosine / norm
    out[3 * j + i], out[3 * i + j] = sine / norm, -sine / norm
    return norm > layout.RANK_TOLERANCE


@helper
def solve(sums: Array, model: Model, h: Array, pose: Array) -> bool:
    """Write the `layout.POSE` that fits a row of `layout.MOMENTS`, and say if it is determined.

    `h` is scratch of six rows of three.
    """
    scale_low, scale_high, umeyama, up = model
    per_weight = 1 / sums[layout.WEIGHT]
    at = layout.SOURCE_SUM
    s = times((sums[at], sums[at + 1], sums[at + 2]), per_weight)
    at = layout.TARGET_SUM
    t = times((sums[at], sums[at + 1], sums[at + 2]), per_weight)
    source_variance = sums[layout.SOURCE_SQUARES] * per_weight - dot(s, s)
    target_variance = sums[layout.TARGET_SQUARES] * per_weight - dot(t, t)
    if not (source_variance > 0 and target_variance > 0):
        return False

    # The cross-covariance, scaled to about unit size.
    norm = 1 / np.sqrt(source_variance * target_variance)
    for k in range(9):
        h[k // 3, k % 3] = (sums[layout.CROSS + k] * per_weight - t[k // 3] * s[k % 3]) * norm
    fill(pose, 0)
    determined = _best_rotation(h, pose) if up < 0 else _best_yaw(h, up, pose)

    agreement = 0.0
    for k in range(9):
        agreement += pose[k] * (sums[layout.CROSS + k] * per_weight - t[k // 3] * s[k % 3]) * norm
    scale = target_variance * norm * (agreement if umeyama else 1.0)
    scale = pose[layout.POSE_SCALE] = min(max(scale, scale_low), scale_high)
    for k in range(9):
        pose[k] *= scale
    shift = add_times(t, rotate(pose, s), -1.0)
    pose[layout.SHIFT], pose[layout.SHIFT + 1], pose[layout.SHIFT + 2] = shift
    return determined and scale > 0
