"""A descriptor per point: a soft histogram of its neighbours; see `layout.DESCRIPTOR`.

The histogram is summed as a matrix product: (shell and slope, neighbour) by (neighbour, elevation).
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.grid import bucket_of, cell_of
from regcli_kernels.gpu.vec3 import dot, load3, load_rows, sub

SIDE = tl.constexpr(2 * layout.GRID_REACH + 1)  # of the cube of cells around a point


@triton.jit
def _bin_weights(position: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """Linear interpolation between the two nearest bins."""
    return tl.maximum(1.0 - tl.abs(position - bins), 0.0)


@triton.jit
def describe_kernel(
    points_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    per_cell: tl.tensor,
    table_rows: tl.tensor,
    step_y: tl.tensor,
    step_z: tl.tensor,
    normals_ptr: tl.tensor,
    radius: tl.tensor,
    out_ptr: tl.tensor,
    nonplanarity_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program to a point. Its descriptor is a unit vector, or zeros if it has no normal.

    The signs of the normals do not matter.
    """
    point = tl.program_id(0).to(tl.int64)
    shape = per_cell, table_rows, step_y, step_z
    p = load3(points_ptr + 3 * point)
    n = load3(normals_ptr + 3 * point)
    runs = tl.arange(0, 64)
    bins = tl.arange(0, 16)
    cell = cell_of(p, shape)
    dy = runs % SIDE - layout.GRID_REACH
    dz = runs // SIDE - layout.GRID_REACH
    bucket = bucket_of(cell, dy, dz, shape)
    wanted = runs < tl.where(dot(n, n) > 0, SIDE * SIDE, 0)
    starts = tl.load(starts_ptr + bucket - layout.GRID_REACH, wanted, other=0)
    sizes = tl.load(starts_ptr + bucket + layout.GRID_REACH + 1, wanted, other=0) - starts

    # The runs are walked as if they were laid end to end.
    ends = tl.cumsum(sizes, 0)
    total = tl.sum(sizes)
    counts = tl.zeros((16, 16), tl.float32)
    found = tl.zeros((BLOCK,), tl.float32)
    height = tl.zeros((BLOCK,), tl.float32)
    done = 0
    while done < total:
        at = done + tl.arange(0, BLOCK)
        in_run = (at[:, None] < ends[None, :]) & (at[:, None] >= (ends - sizes)[None, :])
        j = (at + tl.sum(tl.where(in_run, (starts + sizes - ends)[None, :], 0), 1)).to(tl.int64)
        offset = sub(load_rows(points_ptr, j, at < total), p)
        m = load_rows(normals_ptr, j, at < total)
        squared = dot(offset, offset)
        near = (squared < radius * radius) & (squared > 0) & (dot(m, m) > 0)

        # Positions on the three axes of bins. A shell of -2 is in no bin.
        half = 0.5 * tl.rsqrt(tl.where(near, squared, 1.0))  # maps a projection to [-0.5, 0.5]
        shell = tl.where(near, 2.0 * squared * half / radius * (layout.SHELLS - 1), -2.0)
        slope = (dot(offset, m) * tl.where(dot(n, m) >= 0, half, -half) + 0.5) * (layout.SLOPES - 1)
        elevation = (dot(offset, n) * half + 0.5) * (layout.ELEVATIONS - 1)

        by_shell = _bin_weights(shell[None, :], (bins // layout.SLOPES)[:, None])
        by_slope = _bin_weights(slope[None, :], (bins % layout.SLOPES)[:, None])
        by_both = (by_shell * by_slope).to(tl.float16)
        by_elevation = _bin_weights(elevation[:, None], bins[None, :]).to(tl.float16)
        counts = tl.dot(by_both, by_elevation, counts)
        found += near.to(tl.float32)
        height += tl.where(near, dot(offset, n), 0.0)
        done += BLOCK

    # Orient the normal towards the neighbours. Flipping it reverses the slopes and elevations.
    flip = tl.where(tl.sum(height) < 0, layout.SLOPES * layout.ELEVATIONS - 1, 0)
    place = (bins[:, None] * layout.ELEVATIONS + bins[None, :]) ^ flip
    shares = counts / tl.maximum(tl.sum(found), 1.0)
    descriptor_ptr = out_ptr + point * layout.DESCRIPTOR + place
    tl.store(descriptor_ptr, tl.sqrt(shares), (bins < layout.ELEVATIONS)[None, :])

    # Each of these is 1 in the two middle bins of its axis, and larger elsewhere.
    slope_offset = tl.abs(2 * (bins % layout.SLOPES) + 1 - layout.SLOPES)[:, None]
    elevation_offset = tl.abs(2 * bins + 1 - layout.ELEVATIONS)
    planar = tl.sum(tl.where(slope_offset * elevation_offset == 1, shares, 0.0))
    rest = layout.PLANAR_SHARE - planar
    tl.store(nonplanarity_ptr + point, rest * rest)
