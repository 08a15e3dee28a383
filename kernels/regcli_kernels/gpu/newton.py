"""The step between two ICP passes: add the partial sums, solve, move the pose and test for convergence."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import (
    Vec,
    add,
    add_times,
    cross,
    dot,
    load3,
    load33,
    store3,
    store33,
    times,
)

STRIDE = tl.constexpr(layout.ICP_STRIDE)


@triton.jit
def _entry(vector: tl.tensor, k: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, 8) == k, vector, 0.0))


@triton.jit
def _solved(system: tl.tensor) -> tl.tensor:
    """Gauss-Jordan on the first seven rows, which are positive definite and need no pivoting. The eighth is zero."""
    r, s = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    for k in tl.static_range(tl.constexpr(layout.UNKNOWNS)):
        row, column = (
            tl.sum(tl.where(r == k, system, 0.0), 0),
            tl.sum(tl.where(s == k, system, 0.0), 1),
        )
        row = (row / _entry(row, k))[None, :]
        system = tl.where(r == k, row, system - column[:, None] * row)
    return tl.sum(tl.where(s == 7, system, 0.0), 1)


@triton.jit
def _turned(x: Vec, v: Vec, growth: tl.tensor) -> Vec:
    """By the quaternion (v, 1), and scaled."""
    once = cross(v, x)
    return times(add_times(x, add(once, cross(v, once)), 2.0 / (1.0 + dot(v, v))), growth)


@triton.jit
def update_kernel(
    partials_ptr: tl.tensor, parts: tl.tensor, sums_ptr: tl.tensor, poses_ptr: tl.tensor, free: tl.tensor,
    scale_low: tl.tensor, scale_high: tl.tensor, narrowest: tl.tensor, widest: tl.tensor, tolerance: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program to a pose. Bit k of `free` says whether unknown k may change."""
    pose_ptr, own_ptr = (
        poses_ptr + tl.program_id(0) * layout.POSE,
        sums_ptr + tl.program_id(0) * STRIDE,
    )
    if tl.load(pose_ptr + layout.POSE_STATUS) == layout.RUNNING:
        columns = tl.arange(0, STRIDE)
        sums, first = tl.zeros((ROWS, STRIDE), tl.float64), 0
        while first < parts:
            rows = first + tl.arange(0, ROWS)[:, None]
            wanted = (rows < parts) & (columns < layout.ICP_SUMS)[None, :]
            sums += tl.load(
                partials_ptr + (tl.program_id(0) * parts + rows) * STRIDE + columns[None, :],
                wanted,
                other=0.0,
            )
            first += ROWS
        tl.store(own_ptr + columns, tl.sum(sums, 0))
        old, shift = load33(pose_ptr), load3(pose_ptr + layout.SHIFT)
        scale, width, steps = load3(pose_ptr + layout.POSE_SCALE)
        tl.debug_barrier()

        r, s = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
        low = tl.minimum(r, s)
        system = tl.load(own_ptr + low * (15 - low) // 2 + tl.maximum(r, s))
        turns = tl.sum(tl.where((r == s) & (r < 3), system, 0.0))
        shifts = tl.sum(tl.where((r == s) & (r >= 3) & (r < 6), system, 0.0))
        cost, weight = (
            tl.load(own_ptr + layout.ICP_WEIGHT - 1),
            tl.load(own_ptr + layout.ICP_WEIGHT),
        )
        damping = tl.where(
            (r == s) & (r < 7), layout.DAMPING * tl.where((r >= 3) & (r < 6), shifts, turns), 0.0
        )
        step = _solved(tl.where((free >> r) & ((free | 128) >> s) & 1 != 0, system, 0.0) + damping)

        turn, slide = (
            (_entry(step, 0), _entry(step, 1), _entry(step, 2)),
            (_entry(step, 3), _entry(step, 4), _entry(step, 5)),
        )
        grown = scale * (1.0 + tl.minimum(tl.maximum(_entry(step, 6), -0.1), 0.1))
        grown = tl.minimum(tl.maximum(grown, scale_low), scale_high)
        half, growth = times(turn, 0.5), grown / scale
        x = _turned((old[0][0], old[1][0], old[2][0]), half, growth)
        y = _turned((old[0][1], old[1][1], old[2][1]), half, growth)
        z = _turned((old[0][2], old[1][2], old[2][2]), half, growth)
        wanted_width = tl.minimum(
            tl.maximum(layout.WIDTH_PER_RMS * tl.sqrt(cost / weight), narrowest), widest
        )
        next_width = tl.minimum(tl.maximum(wanted_width, layout.WIDTH_DECAY * width), width)
        moved = (dot(turn, turn) + (growth - 1.0) * (growth - 1.0)) * turns / shifts + dot(
            slide, slide
        )
        gain = tl.sum(step * tl.sum(tl.where(s == 7, system, 0.0), 1)) * weight
        lost_in_noise = (gain < cost) & (steps >= layout.PATIENCE) & (tolerance > 0)
        settled = ((moved < tolerance * tolerance) | lost_in_noise) & (next_width > 0.9 * width)
        if (weight >= 3) & (turns > 0):
            store33(pose_ptr, ((x[0], y[0], z[0]), (x[1], y[1], z[1]), (x[2], y[2], z[2])))
            store3(pose_ptr + layout.SHIFT, add(shift, slide))
            store3(pose_ptr + layout.POSE_SCALE, (grown, next_width, steps + 1.0))
            tl.store(
                pose_ptr + layout.POSE_STATUS, tl.where(settled, layout.CONVERGED, layout.RUNNING)
            )
        else:
            tl.store(pose_ptr + layout.POSE_STATUS, layout.STALLED)
