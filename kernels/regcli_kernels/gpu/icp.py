"""ICP for a batch of poses.

A step is two launches: `accumulate_kernel` finds the correspondences and sums the normal equations,
and `update_kernel` solves them and moves the pose. Both skip a pose that has stopped, so the host
can queue steps without waiting for their results.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.grid import nearest
from regcli_kernels.gpu.losses import robust_weight
from regcli_kernels.gpu.vec3 import (
    Tuple,
    Vec,
    add,
    add_times,
    cross,
    dot,
    keep,
    load3,
    load33,
    load_rows,
    select,
    store3,
    store33,
    sub,
    times,
    transform,
)

SUMS = tl.constexpr(layout.ICP_SUMS)
STRIDE = tl.constexpr(layout.ICP_STRIDE)


@triton.jit
def _metric(n: Vec, m: Vec, method: tl.tensor) -> Tuple:
    """The weight matrix W = a u u^T + b v v^T + c I of an error, as (u, v, a, b, c).

    n is the source's normal and m is the target's. A code without a formula gives NaN.
    """
    u = add(n, m)
    v = sub(keep(method != layout.PLANE, n), m)
    cosine = dot(n, m)

    # u and v are eigenvectors of the two surfaces' summed covariance, which gives its inverse.
    flat: tl.constexpr = 1.0 - layout.THINNESS
    gicp_a = (layout.THINNESS * flat / 2) / (2.0 - flat * (1.0 + cosine))
    gicp_b = (layout.THINNESS * flat / 2) / (2.0 - flat * (1.0 - cosine))

    zero = tl.zeros_like(cosine)  # Triton 3.6 cannot pass a tuple that holds a plain number
    one = zero + 1.0
    nan = zero + float("nan")
    abc = nan, nan, nan
    abc = select(method == layout.POINT, (zero, zero, one), abc)
    abc = select(method == layout.PLANE, (zero, one, zero), abc)
    abc = select(method == layout.GICP, (gicp_a, gicp_b, one * layout.TANGENT_WEIGHT), abc)
    abc = select(method == layout.CROSSED, (0.25 * cosine, -0.25 * cosine, zero), abc)
    return u, v, abc[0], abc[1], abc[2]


@triton.jit
def _apply_metric(metric: Tuple, x: Vec) -> Vec:
    u, v, a, b, c = metric
    return add_times(add_times(times(x, c), u, a * dot(u, x)), v, b * dot(v, x))


@triton.jit
def _add_terms(sums: Tuple, arm: Vec, error: Vec, metric: Tuple, weight: tl.tensor) -> Tuple:
    """Add one correspondence per lane to the `layout.ICP_SUMS`.

    `arm` runs from the centre of rotation to the source point. The scale's column is taken midway
    between the two points, so that shrinking the source does not lower the cost.
    """
    zero = weight * 0.0
    one = zero + 1.0
    x, y, z = (one, zero, zero), (zero, one, zero), (zero, zero, one)
    rotation = cross(x, arm), cross(y, arm), cross(z, arm)
    columns = rotation + (x, y, z, add_times(arm, error, 0.5), error)
    added = ()
    for r in tl.static_range(8):
        weighted = times(_apply_metric(metric, columns[r]), weight)
        for s in tl.static_range(r, 8):
            added = added + (sums[r * (15 - r) // 2 + s] + dot(weighted, columns[s]),)
    u, v, a, b, c = metric
    return added + (sums[SUMS - 1] + weight * (a * dot(u, u) + b * dot(v, v) + c),)


@triton.jit
def accumulate_kernel(
    points_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    per_cell: tl.tensor,
    table_rows: tl.tensor,
    step_y: tl.tensor,
    step_z: tl.tensor,
    normals_ptr: tl.tensor,
    source_ptr: tl.tensor,
    source_normals_ptr: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    poses_ptr: tl.tensor,
    parts: tl.tensor,
    max_distance: tl.tensor,
    method: tl.tensor,
    loss: tl.tensor,
    delta_share: tl.tensor,
    partials_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The `layout.ICP_SUMS` over every `stride`-th source point.

    There are `parts` programs to a pose, and each writes its own row of `partials`.
    """
    pose_ptr = poses_ptr + tl.program_id(0) // parts * layout.POSE
    if tl.load(pose_ptr + layout.POSE_STATUS) == layout.RUNNING:
        grid = points_ptr, starts_ptr, (per_cell, table_rows, step_y, step_z)
        delta = delta_share * tl.load(pose_ptr + layout.WIDTH).to(tl.float32)
        per_scale = (1.0 / tl.load(pose_ptr + layout.POSE_SCALE)).to(tl.float32)
        sums = (tl.zeros((BLOCK,), tl.float32),)
        for _ in tl.static_range(1, SUMS):
            sums = sums + (tl.zeros((BLOCK,), tl.float32),)
        first = tl.program_id(0) % parts * BLOCK
        while first * stride < count:
            rows = (first + tl.arange(0, BLOCK)) * stride
            p, arm = transform(pose_ptr, load_rows(source_ptr, rows, rows < count))
            j, _squared = nearest(p, (rows < count) & (p[0] == p[0]), max_distance, grid)
            found = j >= 0
            _moved, n = transform(pose_ptr, load_rows(source_normals_ptr, rows, found))
            metric = _metric(times(n, per_scale), load_rows(normals_ptr, j, found), method)
            error = keep(found, sub(load_rows(points_ptr, j, found), p))
            squared_error = dot(error, _apply_metric(metric, error))
            weight = robust_weight(loss, squared_error / (delta * delta))
            sums = _add_terms(sums, keep(found, arm), error, metric, tl.where(found, weight, 0.0))
            first += parts * BLOCK
        for k in tl.static_range(SUMS):
            tl.store(partials_ptr + tl.program_id(0) * layout.ICP_STRIDE + k, tl.sum(sums[k]))


@triton.jit
def _entry(vector: tl.tensor, k: tl.constexpr) -> tl.tensor:
    """vector[k], which Triton cannot index."""
    return tl.sum(tl.where(tl.arange(0, 8) == k, vector, 0.0))


@triton.jit
def _solve(system: tl.tensor) -> tl.tensor:
    """Gauss-Jordan elimination of [H g], an 8 x 8 matrix whose last row is zero.

    H is positive definite, so it needs no pivoting.
    """
    r = tl.arange(0, 8)[:, None]
    s = tl.arange(0, 8)[None, :]
    for k in tl.static_range(tl.constexpr(layout.UNKNOWNS)):
        row = tl.sum(tl.where(r == k, system, 0.0), 0)
        column = tl.sum(tl.where(s == k, system, 0.0), 1)
        row = (row / _entry(row, k))[None, :]
        system = tl.where(r == k, row, system - column[:, None] * row)
    return tl.sum(tl.where(s == 7, system, 0.0), 1)


@triton.jit
def _rotate_and_scale(x: Vec, v: Vec, factor: tl.tensor) -> Vec:
    """Rotate x by the quaternion (v, 1), and multiply it by `factor`."""
    vx = cross(v, x)
    return times(add_times(x, add(vx, cross(v, vx)), 2.0 / (1.0 + dot(v, v))), factor)


@triton.jit
def _clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def update_kernel(
    partials_ptr: tl.tensor,
    parts: tl.tensor,
    sums_ptr: tl.tensor,
    poses_ptr: tl.tensor,
    free: tl.tensor,
    scale_low: tl.tensor,
    scale_high: tl.tensor,
    min_width: tl.tensor,
    max_width: tl.tensor,
    tolerance: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One damped Gauss-Newton step, the loss's next width, and the test for convergence.

    One program to a pose. Bit k of `free` says whether unknown k may change. `sums` is scratch.
    """
    pose_ptr = poses_ptr + tl.program_id(0) * layout.POSE
    own_ptr = sums_ptr + tl.program_id(0) * STRIDE
    if tl.load(pose_ptr + layout.POSE_STATUS) == layout.RUNNING:
        columns = tl.arange(0, STRIDE)
        sums = tl.zeros((ROWS, STRIDE), tl.float64)
        first = 0
        while first < parts:
            rows = first + tl.arange(0, ROWS)[:, None]
            wanted = (rows < parts) & (columns < layout.ICP_SUMS)[None, :]
            rows_ptr = partials_ptr + (tl.program_id(0) * parts + rows) * STRIDE
            sums += tl.load(rows_ptr + columns[None, :], wanted, other=0.0)
            first += ROWS
        tl.store(own_ptr + columns, tl.sum(sums, 0))
        old = load33(pose_ptr)
        shift = load3(pose_ptr + layout.SHIFT)
        scale, width, steps = load3(pose_ptr + layout.POSE_SCALE)
        tl.debug_barrier()

        # Unpack the upper triangle, damp it, drop the unknowns that are held, and solve.
        r = tl.arange(0, 8)[:, None]
        s = tl.arange(0, 8)[None, :]
        low = tl.minimum(r, s)
        system = tl.load(own_ptr + low * (15 - low) // 2 + tl.maximum(r, s))
        rotation_trace = tl.sum(tl.where((r == s) & (r < 3), system, 0.0))
        shift_trace = tl.sum(tl.where((r == s) & (r >= 3) & (r < 6), system, 0.0))
        cost = tl.load(own_ptr + layout.ICP_WEIGHT - 1)
        weight = tl.load(own_ptr + layout.ICP_WEIGHT)
        diagonal = (r == s) & (r < 7)
        trace = tl.where((r >= 3) & (r < 6), shift_trace, rotation_trace)
        damping = tl.where(diagonal, layout.DAMPING * trace, 0.0)
        kept = (free >> r) & ((free | 128) >> s) & 1 != 0  # bit 7 keeps the right-hand side
        step = _solve(tl.where(kept, system, 0.0) + damping)

        rotation = _entry(step, 0), _entry(step, 1), _entry(step, 2)
        translation = _entry(step, 3), _entry(step, 4), _entry(step, 5)
        new_scale = scale * (1.0 + tl.minimum(tl.maximum(_entry(step, 6), -0.1), 0.1))
        new_scale = _clip(new_scale, scale_low, scale_high)
        half = times(rotation, 0.5)
        growth = new_scale / scale
        x = _rotate_and_scale((old[0][0], old[1][0], old[2][0]), half, growth)
        y = _rotate_and_scale((old[0][1], old[1][1], old[2][1]), half, growth)
        z = _rotate_and_scale((old[0][2], old[1][2], old[2][2]), half, growth)

        wanted_width = _clip(layout.WIDTH_PER_RMS * tl.sqrt(cost / weight), min_width, max_width)
        new_width = _clip(wanted_width, layout.WIDTH_DECAY * width, width)

        # The ratio of the traces is about the points' mean squared arm.
        squared_angle = dot(rotation, rotation) + (growth - 1.0) * (growth - 1.0)
        squared_motion = squared_angle * rotation_trace / shift_trace
        squared_motion += dot(translation, translation)
        # As correspondences change, steps within the pose's standard error can go on for ever.
        gain = tl.sum(step * tl.sum(tl.where(s == 7, system, 0.0), 1)) * weight
        within_noise = (gain < cost) & (steps >= layout.PATIENCE) & (tolerance > 0)
        small_step = (squared_motion < tolerance * tolerance) | within_noise
        converged = small_step & (new_width > 0.9 * width)

        if (weight >= 3) & (rotation_trace > 0):
            store33(pose_ptr, ((x[0], y[0], z[0]), (x[1], y[1], z[1]), (x[2], y[2], z[2])))
            store3(pose_ptr + layout.SHIFT, add(shift, translation))
            store3(pose_ptr + layout.POSE_SCALE, (new_scale, new_width, steps + 1.0))
            status = tl.where(converged, layout.CONVERGED, layout.RUNNING)
            tl.store(pose_ptr + layout.POSE_STATUS, status)
        else:
            tl.store(pose_ptr + layout.POSE_STATUS, layout.STALLED)
