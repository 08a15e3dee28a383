"""Pose hypotheses from groups of mutually compatible correspondences, and their scores.

A group grows around a seed correspondence in the compatibility graph. The neighbours that another
correspondence shares with the seed are all among the seed's own, so only that subgraph is built.
A pose is scored by its inliers among the correspondences, and by the consistency of the surfaces.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.correspondences import load_columns
from regcli_kernels.gpu.grid import nearest
from regcli_kernels.gpu.procrustes import solve, store_moments
from regcli_kernels.gpu.vec3 import (
    Tuple,
    add,
    add_outer,
    apply,
    cast,
    dot,
    keep,
    load3,
    load_rows,
    own_rows,
    store3,
    store33,
    sub,
    times,
    times33,
    transform,
)


@triton.jit
def _compatible(one: Tuple, other: Tuple, rule: Tuple) -> tl.tensor:
    """Whether two correspondences have the same length and angles in the source and the target."""
    p, n, q, m = one
    other_p, other_n, other_q, other_m = other
    scale, tolerance, stretch = rule
    u = sub(other_p, p)
    v = sub(other_q, q)
    u_length = tl.sqrt(dot(u, u))
    v_length = tl.sqrt(dot(v, v))
    slack = layout.ANGLE_SLACK * u_length * v_length  # for cosines times both lengths
    ok = tl.abs(scale * u_length - v_length) < tolerance + stretch * v_length
    ok &= v_length > 2.0 * tolerance
    ok &= tl.abs(tl.abs(dot(n, other_n)) - tl.abs(dot(m, other_m))) < layout.ANGLE_SLACK
    ok &= tl.abs(tl.abs(dot(n, u)) * v_length - tl.abs(dot(m, v)) * u_length) < slack
    ok &= tl.abs(tl.abs(dot(other_n, u)) * v_length - tl.abs(dot(other_m, v)) * u_length) < slack
    return ok


@triton.jit
def grow_kernel(
    table_ptr: tl.tensor,
    count: tl.tensor,
    scales_ptr: tl.tensor,
    tolerance: tl.tensor,
    stretch: tl.tensor,
    lists_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    MAX_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The `layout.MOMENTS` of the group around each seed, with one program to a seed.

    The seed's first MAX_SIZE compatible correspondences form a graph. Its best-connected members
    become pivots, one by one, and whatever is not compatible with a pivot leaves the group.
    """
    group = tl.program_id(0)
    rule = tl.load(scales_ptr + group), tolerance, stretch
    list_ptr = lists_ptr + group.to(tl.int64) * MAX_SIZE
    seed = load_columns(table_ptr, count, group % count, count > 0)

    # List the seed's neighbours in the scratch memory.
    size = 0
    done = 0
    while (done < count) & (size < MAX_SIZE):
        columns = done + tl.arange(0, BLOCK)
        fits = _compatible(seed, load_columns(table_ptr, count, columns, columns < count), rule)
        place = size + tl.cumsum(fits.to(tl.int32), 0) - 1
        tl.store(list_ptr + place, columns, fits & (place < MAX_SIZE))
        size += tl.sum(fits.to(tl.int32))
        done += BLOCK
    size = tl.minimum(size, MAX_SIZE)
    tl.debug_barrier()

    # Count their degrees within the list.
    places = tl.arange(0, MAX_SIZE)
    member = places < size
    listed = load_columns(table_ptr, count, tl.load(list_ptr + places, member, other=0), member)
    degrees = tl.full((MAX_SIZE,), 1, tl.int32)
    done = 0
    while done < size:
        for k in tl.static_range(2):
            column = tl.load(list_ptr + done + k, done + k < size, other=0)
            other = load_columns(table_ptr, count, column, done + k < size)
            degrees += _compatible(other, listed, rule).to(tl.int32)
        done += 2

    for _ in tl.static_range(tl.constexpr(layout.PIVOTS)):
        # One maximum finds the highest degree and, among equals, the first place.
        best = tl.max(tl.where(member, degrees * MAX_SIZE + MAX_SIZE - 1 - places, 0))
        pivot = MAX_SIZE - 1 - best % MAX_SIZE
        found = best >= MAX_SIZE
        chosen = load_columns(table_ptr, count, tl.load(list_ptr + pivot, found, other=0), found)
        member &= _compatible(chosen, listed, rule) | (places == pivot) | ~found
        degrees = tl.where(places == pivot, 0, degrees)

    # The moments are taken about the seed, which then adds only its weight.
    s = cast(keep(member, sub(listed[0], seed[0])), tl.float64)
    t = cast(keep(member, sub(listed[2], seed[2])), tl.float64)
    weight = member.to(tl.float64) + (places == 0).to(tl.float64)
    zero = tl.zeros((MAX_SIZE,), tl.float64)
    ts = add_outer(((zero, zero, zero), (zero, zero, zero), (zero, zero, zero)), t, s)
    store_moments(moments_ptr + group * layout.MOMENTS, (weight, dot(s, s), dot(t, t)), s, t, ts)


@triton.jit
def fit_kernel(
    table_ptr: tl.tensor,
    count: tl.tensor,
    moments_ptr: tl.tensor,
    groups: tl.tensor,
    scale_low: tl.tensor,
    scale_high: tl.tensor,
    umeyama: tl.tensor,
    up: tl.tensor,
    poses_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A pose per group, or NaN if it determines none. `poses` must have room for whole blocks."""
    rows = own_rows(BLOCK)
    group = tl.minimum(rows, groups - 1)
    sums_ptr = moments_ptr + group * layout.MOMENTS
    linear, scale, s, t, _, _, determined = solve(sums_ptr, (scale_low, scale_high, umeyama, up))
    seed = load_columns(table_ptr, count, group % count, group >= 0)
    target_centre = add(t, cast(seed[2], tl.float64))
    source_centre = add(s, cast(seed[0], tl.float64))
    shift = sub(target_centre, apply(linear, source_centre))
    determined &= tl.load(sums_ptr + layout.WEIGHT) >= 3
    one_or_nan = tl.where(determined, 1.0, float("nan")).to(tl.float64)
    pose_ptr = poses_ptr + rows * layout.POSE
    store33(pose_ptr, times33(linear, one_or_nan))
    store3(pose_ptr + layout.SHIFT, times(shift, one_or_nan))
    tl.store(pose_ptr + layout.POSE_SCALE, scale * one_or_nan)


@triton.jit
def inliers_kernel(
    table_ptr: tl.tensor,
    count: tl.tensor,
    poses_ptr: tl.tensor,
    radius: tl.tensor,
    masks_ptr: tl.tensor,
    write_masks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Count the correspondences that a pose brings within `radius`, with parallel normals if any.

    One program to a pose. The count is stored in the pose's `layout.POSE_STEPS`.
    """
    index = tl.program_id(0).to(tl.int64)
    pose_ptr = poses_ptr + index * layout.POSE
    linear = (
        cast(load3(pose_ptr), tl.float32),
        cast(load3(pose_ptr + 3), tl.float32),
        cast(load3(pose_ptr + 6), tl.float32),
    )
    shift = cast(load3(pose_ptr + layout.SHIFT), tl.float32)
    scale = tl.load(pose_ptr + layout.POSE_SCALE).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.int32)
    done = 0
    while (done < count) & ((scale > 0) | (write_masks != 0)):  # a NaN pose has no inliers
        columns = done + tl.arange(0, BLOCK)
        p, n, q, m = load_columns(table_ptr, count, columns, columns < count)
        error = sub(add(apply(linear, p), shift), q)
        parallel = tl.abs(dot(apply(linear, n), m)) >= layout.AGREEING_COSINE * scale * dot(m, m)
        inlier = ((dot(error, error) < radius * radius) & parallel).to(tl.int32)
        tl.store(masks_ptr + index * count + columns, inlier, columns < count * write_masks)
        total += inlier
        done += BLOCK
    tl.store(pose_ptr + layout.POSE_STEPS, tl.sum(total))


@triton.jit
def consistency_kernel(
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
    voxel: tl.tensor,
    on_surface_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The `layout.CONTACT` sums over every `stride`-th source point.

    There are `parts` programs to a pose, and each writes its own row of `partials`.
    """
    grid = points_ptr, starts_ptr, (per_cell, table_rows, step_y, step_z)
    pose_ptr = poses_ptr + tl.program_id(0) // parts * layout.POSE
    rows = (tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)) * stride
    p, _ = transform(pose_ptr, load_rows(source_ptr, rows, rows < count))
    _, n = transform(pose_ptr, load_rows(source_normals_ptr, rows, rows < count))
    j, squared = nearest(p, dot(n, n) > 0, layout.CELL_VOXELS * voxel, grid)
    m = load_rows(normals_ptr, j, j >= 0)

    # Squared distances in voxels, from the target point's tangent plane and from its normal line.
    height = dot(sub(load_rows(points_ptr, j, j >= 0), p), m) / voxel
    from_plane = height * height
    from_line = squared / (voxel * voxel) - from_plane

    covered = ((dot(m, m) > 0) & (from_line < 1.0)).to(tl.float32)
    scaled_cosine = tl.abs(dot(n, m))
    scale = tl.load(pose_ptr + layout.POSE_SCALE).to(tl.float32)
    parallel = scaled_cosine > layout.HIT_COSINE * scale
    near: tl.constexpr = layout.HIT_HEIGHT * layout.HIT_HEIGHT
    hit = tl.where(parallel, covered * tl.maximum(1.0 - from_plane / near, 0.0), 0.0)
    conflict = tl.where(from_plane > 1, covered, 0.0)
    on_surface = tl.load(on_surface_ptr + rows, rows < count, other=0.0)
    sums = covered, on_surface * hit, on_surface * conflict
    for k in tl.static_range(tl.constexpr(layout.CONTACT)):
        tl.store(partials_ptr + tl.program_id(0) * layout.CONTACT + k, tl.sum(sums[k]))
