"""Scoring poses: by the matches that agree with them, and by how they make two surfaces meet."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.matches import load_matches
from regcli_kernels.gpu.search import moved, nearest
from regcli_kernels.gpu.vec3 import add, apply, cast, dot, load3, load_rows, sub


@triton.jit
def agreeing_kernel(
    matches_ptr: tl.tensor, count: tl.tensor, poses_ptr: tl.tensor, radius: tl.tensor, flags_ptr: tl.tensor,
    flagged: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The matches that a pose brings within `radius`, with their normals (if any) along each other.

    One program to a pose. Their number takes the place of its steps; if `flagged`, they are marked in `flags` too.
    """
    own = tl.program_id(0).to(tl.int64)
    ptr = poses_ptr + own * layout.POSE
    linear = (
        cast(load3(ptr), tl.float32),
        cast(load3(ptr + 3), tl.float32),
        cast(load3(ptr + 6), tl.float32),
    )
    shift, scale = (
        cast(load3(ptr + layout.SHIFT), tl.float32),
        tl.load(ptr + layout.POSE_SCALE).to(tl.float32),
    )
    total, done = tl.zeros((BLOCK,), tl.int32), 0
    while (done < count) & ((scale > 0) | (flagged != 0)):
        columns = done + tl.arange(0, BLOCK)
        p, n, q, m = load_matches(matches_ptr, count, columns, columns < count)
        error = sub(add(apply(linear, p), shift), q)
        along = tl.abs(dot(apply(linear, n), m)) >= layout.AGREEING_COSINE * scale * dot(m, m)
        agrees = ((dot(error, error) < radius * radius) & along).to(tl.int32)
        tl.store(flags_ptr + own * count + columns, agrees, columns < count * flagged)
        total += agrees
        done += BLOCK
    tl.store(ptr + layout.POSE_STEPS, tl.sum(total))


@triton.jit
def contact_kernel(
    points_ptr: tl.tensor, starts_ptr: tl.tensor, per_cell: tl.tensor, table_rows: tl.tensor, step_y: tl.tensor,
    step_z: tl.tensor, normals_ptr: tl.tensor, source_ptr: tl.tensor, source_normals_ptr: tl.tensor, count: tl.tensor,
    stride: tl.tensor, poses_ptr: tl.tensor, parts: tl.tensor, voxel: tl.tensor, relief_ptr: tl.tensor,
    reliefs: tl.tensor, partials_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` programs to a pose, each with its `layout.CONTACT` sums over every `stride`-th source point."""
    grid = points_ptr, starts_ptr, (per_cell, table_rows, step_y, step_z)
    pose_ptr = poses_ptr + tl.program_id(0) // parts * layout.POSE
    rows = (tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)) * stride
    p, _ = moved(pose_ptr, load_rows(source_ptr, rows, rows < count))
    _, n = moved(pose_ptr, load_rows(source_normals_ptr, rows, rows < count))
    j, squared = nearest(p, dot(n, n) > 0, layout.CELL_VOXELS * voxel, grid)
    m = load_rows(normals_ptr, j, j >= 0)
    height = dot(sub(load_rows(points_ptr, j, j >= 0), p), m) / voxel
    height *= height
    aside = squared / (voxel * voxel) - height
    covered = ((dot(m, m) > 0) & (aside < 1.0)).to(tl.float32)
    facing = tl.abs(dot(n, m)) > layout.HIT_COSINE * tl.load(pose_ptr + layout.POSE_SCALE).to(
        tl.float32
    )
    near: tl.constexpr = layout.HIT_HEIGHT * layout.HIT_HEIGHT
    hit, clash = (
        tl.where(facing, covered * tl.maximum(1.0 - height / near, 0.0), 0.0),
        tl.where(height > 1, covered, 0.0),
    )
    weight = tl.load(relief_ptr + rows, (rows < reliefs) & (aside < near), other=0.0)
    sums = covered, hit, clash, weight * hit, weight * clash
    for k in tl.static_range(tl.constexpr(layout.CONTACT)):
        tl.store(partials_ptr + tl.program_id(0) * layout.CONTACT + k, tl.sum(sums[k]))
