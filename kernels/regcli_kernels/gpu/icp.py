"""The fused ICP pass: move, find the partner, weigh the error and sum the normal equations."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.moments import robust_weight
from regcli_kernels.gpu.search import moved, nearest
from regcli_kernels.gpu.vec3 import (
    Tuple,
    Vec,
    add,
    add_times,
    cross,
    dot,
    keep,
    load_rows,
    sub,
    times,
)

SUMS = tl.constexpr(layout.ICP_SUMS)


@triton.jit
def _metric(n: Vec, m: Vec, method: tl.tensor) -> Tuple:
    """W = a u u^T + b v v^T + c I, as (u, v, a, b, c). GICP's a and b come from inverting the summed covariances."""
    u, v, cosine = add(n, m), sub(keep(method != layout.PLANE, n), m), dot(n, m)
    flat: tl.constexpr = 1.0 - layout.THINNESS
    a = tl.where(
        method == layout.GICP, (layout.THINNESS * flat / 2) / (2.0 - flat * (1.0 + cosine)), 0.0
    )
    b = tl.where(
        method == layout.GICP, (layout.THINNESS * flat / 2) / (2.0 - flat * (1.0 - cosine)), 0.0
    )
    a = tl.where(method == layout.CROSSED, 0.25 * cosine, a)
    b = tl.where(method == layout.CROSSED, -0.25 * cosine, tl.where(method == layout.PLANE, 1.0, b))
    return (
        u,
        v,
        a,
        b,
        tl.where(
            method == layout.GICP, layout.TANGENT_WEIGHT, tl.where(method == layout.POINT, 1.0, 0.0)
        ),
    )


@triton.jit
def _weighed(metric: Tuple, x: Vec) -> Vec:
    u, v, a, b, c = metric
    return add_times(add_times(times(x, c), u, a * dot(u, x)), v, b * dot(v, x))


@triton.jit
def _plus_terms(sums: Tuple, arm: Vec, error: Vec, metric: Tuple, weight: tl.tensor) -> Tuple:
    """The scale's column is taken midway between the partners, so that shrinking the source earns nothing."""
    zero = weight * 0.0
    x, y, z = (zero + 1.0, zero, zero), (zero, zero + 1.0, zero), (zero, zero, zero + 1.0)
    columns = (
        cross(x, arm),
        cross(y, arm),
        cross(z, arm),
        x,
        y,
        z,
        add_times(arm, error, 0.5),
        error,
    )
    added = ()
    for r in tl.static_range(8):
        weighed = times(_weighed(metric, columns[r]), weight)
        for s in tl.static_range(r, 8):
            added = added + (sums[r * (15 - r) // 2 + s] + dot(weighed, columns[s]),)
    u, v, a, b, c = metric
    return added + (sums[SUMS - 1] + weight * (a * dot(u, u) + b * dot(v, v) + c),)


@triton.jit
def accumulate_kernel(
    points_ptr: tl.tensor, starts_ptr: tl.tensor, per_cell: tl.tensor, table_rows: tl.tensor, step_y: tl.tensor,
    step_z: tl.tensor, normals_ptr: tl.tensor, source_ptr: tl.tensor, source_normals_ptr: tl.tensor, count: tl.tensor,
    stride: tl.tensor, poses_ptr: tl.tensor, parts: tl.tensor, reach: tl.tensor, method: tl.tensor, loss: tl.tensor,
    width_share: tl.tensor, partials_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` programs to a pose, each with its row of `layout.ICP_SUMS` over every `stride`-th source point."""
    pose_ptr = poses_ptr + tl.program_id(0) // parts * layout.POSE
    if tl.load(pose_ptr + layout.POSE_STATUS) == layout.RUNNING:
        grid = points_ptr, starts_ptr, (per_cell, table_rows, step_y, step_z)
        width = width_share * tl.load(pose_ptr + layout.WIDTH).to(tl.float32)
        per_scale = (1.0 / tl.load(pose_ptr + layout.POSE_SCALE)).to(tl.float32)
        sums = (tl.zeros((BLOCK,), tl.float32),)
        for _ in tl.static_range(1, SUMS):
            sums = sums + (tl.zeros((BLOCK,), tl.float32),)
        first = tl.program_id(0) % parts * BLOCK
        while first * stride < count:
            rows = (first + tl.arange(0, BLOCK)) * stride
            p, arm = moved(pose_ptr, load_rows(source_ptr, rows, rows < count))
            j, _squared = nearest(p, (rows < count) & (p[0] == p[0]), reach, grid)
            _moved, n = moved(pose_ptr, load_rows(source_normals_ptr, rows, j >= 0))
            metric = _metric(times(n, per_scale), load_rows(normals_ptr, j, j >= 0), method)
            error = keep(j >= 0, sub(load_rows(points_ptr, j, j >= 0), p))
            weight = robust_weight(loss, dot(error, _weighed(metric, error)) / (width * width))
            sums = _plus_terms(
                sums, keep(j >= 0, arm), error, metric, tl.where(j >= 0, weight, 0.0)
            )
            first += parts * BLOCK
        for k in tl.static_range(SUMS):
            tl.store(partials_ptr + tl.program_id(0) * layout.ICP_STRIDE + k, tl.sum(sums[k]))
