"""A descriptor per point: a soft histogram of its neighbours, summed as a product of two small matrices."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.grid import bucket_of, cell_of
from regcli_kernels.gpu.vec3 import dot, load3, load_rows, sub

SIDE = tl.constexpr(2 * layout.GRID_REACH + 1)


@triton.jit
def _shares(place: tl.tensor, bins: tl.tensor) -> tl.tensor:
    return tl.maximum(1.0 - tl.abs(place - bins), 0.0)


@triton.jit
def describe_kernel(
    points_ptr: tl.tensor, starts_ptr: tl.tensor, per_cell: tl.tensor, table_rows: tl.tensor, step_y: tl.tensor,
    step_z: tl.tensor, normals_ptr: tl.tensor, radius: tl.tensor, out_ptr: tl.tensor, relief_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program to a point. Gives a unit vector or zeros; see `layout.DESCRIPTOR`. Signs of normals do not matter."""
    own, shape = tl.program_id(0).to(tl.int64), (per_cell, table_rows, step_y, step_z)
    p, n = load3(points_ptr + 3 * own), load3(normals_ptr + 3 * own)
    runs, bins = tl.arange(0, 64), tl.arange(0, 16)
    bucket = bucket_of(
        cell_of(p, shape), runs % SIDE - layout.GRID_REACH, runs // SIDE - layout.GRID_REACH, shape
    )
    wanted = runs < tl.where(dot(n, n) > 0, SIDE * SIDE, 0)
    firsts = tl.load(starts_ptr + bucket - layout.GRID_REACH, wanted, other=0)
    sizes = tl.load(starts_ptr + bucket + layout.GRID_REACH + 1, wanted, other=0) - firsts
    ends, total = tl.cumsum(sizes, 0), tl.sum(sizes)

    counts, found, height = (
        tl.zeros((16, 16), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    done = 0
    while done < total:  # the runs are walked as if laid end to end
        at = done + tl.arange(0, BLOCK)
        within = (at[:, None] < ends[None, :]) & (at[:, None] >= (ends - sizes)[None, :])
        j = (at + tl.sum(tl.where(within, (firsts + sizes - ends)[None, :], 0), 1)).to(tl.int64)
        d, m = sub(load_rows(points_ptr, j, at < total), p), load_rows(normals_ptr, j, at < total)
        squared = dot(d, d)
        near = (squared < radius * radius) & (squared > 0) & (dot(m, m) > 0)
        half = 0.5 * tl.rsqrt(tl.where(near, squared, 1.0))
        shell = tl.where(near, 2.0 * squared * half / radius * (layout.SHELLS - 1), -2.0)
        slope = (dot(d, m) * tl.where(dot(n, m) >= 0, half, -half) + 0.5) * (layout.SLOPES - 1)
        elevation = (dot(d, n) * half + 0.5) * (layout.ELEVATIONS - 1)
        left = _shares(shell[None, :], (bins // layout.SLOPES)[:, None]) * _shares(
            slope[None, :], (bins % layout.SLOPES)[:, None]
        )
        counts = tl.dot(
            left.to(tl.float16), _shares(elevation[:, None], bins[None, :]).to(tl.float16), counts
        )
        found, height = found + near.to(tl.float32), height + tl.where(near, dot(d, n), 0.0)
        done += BLOCK

    # The normal is taken to point to the side where the neighbours lie.
    flip = tl.where(tl.sum(height) < 0, layout.SLOPES * layout.ELEVATIONS - 1, 0)
    place = (bins[:, None] * layout.ELEVATIONS + bins[None, :]) ^ flip
    shares = counts / tl.maximum(tl.sum(found), 1.0)
    tl.store(
        out_ptr + own * layout.DESCRIPTOR + place,
        tl.sqrt(shares),
        (bins < layout.ELEVATIONS)[None, :],
    )
    level = tl.abs(2 * (bins % layout.SLOPES) + 1 - layout.SLOPES)[:, None] * tl.abs(
        2 * bins + 1 - layout.ELEVATIONS
    )
    uneven = layout.PLANAR_SHARE - tl.sum(tl.where(level == 1, shares, 0.0))
    tl.store(relief_ptr + own, uneven * uneven)
