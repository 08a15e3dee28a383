"""A range image of what a sensor saw, and the points of another cloud that its rays pass through.

See `layout.CUBE_SIDE` and `layout.SIGHT`. A pixel is an int64. Its high half grows as the range
falls, so that one atomic maximum keeps the nearest return, and its low half is that return's row.
An empty pixel is 0.
"""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import Vec, dot, load_rows, own_rows, sub, transform

INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _pixel(ray: Vec, valid: tl.tensor) -> tl.tensor:
    """The ray's pixel on the cube; 0 where it is not valid."""
    x, y, z = ray
    along_x = (tl.abs(x) >= tl.abs(y)) & (tl.abs(x) >= tl.abs(z))
    along_y = tl.abs(y) >= tl.abs(z)
    depth = tl.where(along_x, x, tl.where(along_y, y, z))
    u = tl.where(along_x, y, tl.where(along_y, z, x))
    v = tl.where(along_x, z, tl.where(along_y, x, y))
    face = tl.where(along_x, 0, tl.where(along_y, 2, 4)) + (depth < 0).to(tl.int32)
    size = tl.where(valid, tl.abs(depth), 1.0)
    column = ((tl.where(valid, u, 0.0) / size + 1.0) * (layout.CUBE_SIDE / 2)).to(tl.int32)
    line = ((tl.where(valid, v, 0.0) / size + 1.0) * (layout.CUBE_SIDE / 2)).to(tl.int32)
    column = tl.minimum(column, layout.CUBE_SIDE - 1)
    line = tl.minimum(line, layout.CUBE_SIDE - 1)
    return tl.where(valid, (face * layout.CUBE_SIDE + line) * layout.CUBE_SIDE + column, 0)


@triton.jit
def render_kernel(
    points_ptr: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    sensor_x: tl.tensor,
    sensor_y: tl.tensor,
    sensor_z: tl.tensor,
    image_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Enter `count` points, `stride` rows apart."""
    taken = own_rows(BLOCK)
    rows = taken * stride
    ray = sub(load_rows(points_ptr, rows, taken < count), (sensor_x, sensor_y, sensor_z))
    squared = dot(ray, ray)
    valid = (taken < count) & (squared > 0) & (squared < layout.HUGE)
    nearness = INT32_MAX - tl.where(valid, squared, 0.0).to(tl.int32, bitcast=True)
    entry = (nearness.to(tl.int64) << 32) + rows
    tl.atomic_max(image_ptr + _pixel(ray, valid), entry, valid, sem="relaxed")


@triton.jit
def sight_kernel(
    points_ptr: tl.tensor,
    normals_ptr: tl.tensor,
    on_surface_ptr: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    poses_ptr: tl.tensor,
    returns_ptr: tl.tensor,
    sensor_x: tl.tensor,
    sensor_y: tl.tensor,
    sensor_z: tl.tensor,
    image_ptr: tl.tensor,
    voxel: tl.tensor,
    counts_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The `layout.SIGHT` counts of every `stride`-th point. A program takes one pose."""
    pose_ptr = poses_ptr + tl.program_id(0) * layout.POSE
    sensor = sensor_x, sensor_y, sensor_z
    range_margin = layout.RANGE_MARGIN * voxel
    scale = tl.load(pose_ptr + layout.POSE_SCALE).to(tl.float32)
    plane_margin = layout.PLANE_MARGIN * voxel * scale
    in_view = tl.zeros((BLOCK,), tl.int32)
    seen_through = tl.zeros((BLOCK,), tl.int32)
    hidden = tl.zeros((BLOCK,), tl.int32)
    first = 0
    while first * stride < count:
        rows = (first + tl.arange(0, BLOCK)) * stride
        moved, _rotated = transform(pose_ptr, load_rows(points_ptr, rows, rows < count))
        _shifted, normal = transform(pose_ptr, load_rows(normals_ptr, rows, rows < count))
        ray = sub(moved, sensor)
        valid = (rows < count) & (dot(ray, ray) > 0)
        entry = tl.load(image_ptr + _pixel(ray, valid), valid, other=0)
        found = entry > 0
        measured = sub(load_rows(returns_ptr, entry & INT32_MAX, found), sensor)
        # How far the return lies beyond the point: along the ray, and across its tangent plane.
        further = tl.sqrt(dot(measured, measured)) - tl.sqrt(dot(ray, ray))
        on_surface = tl.load(on_surface_ptr + rows, found, other=0.0) > 0
        across = dot(sub(measured, ray), normal)
        beyond = tl.where(dot(ray, normal) > 0, across, -across)
        in_view += (found & (further >= -range_margin)).to(tl.int32)
        passed = (further > range_margin) & (beyond > plane_margin)
        seen_through += (on_surface & passed).to(tl.int32)
        hidden += (found & (further < -range_margin) & (beyond < -plane_margin)).to(tl.int32)
        first += BLOCK
    own_ptr = counts_ptr + tl.program_id(0) * layout.SIGHT
    tl.store(own_ptr + layout.IN_VIEW, tl.sum(in_view))
    tl.store(own_ptr + layout.SEEN_THROUGH, tl.sum(seen_through))
    tl.store(own_ptr + layout.HIDDEN, tl.sum(hidden))
