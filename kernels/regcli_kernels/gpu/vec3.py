"""Three-vectors as tuples of scalars or of blocks; a matrix is a tuple of its rows."""

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from regcli_kernels import layout

if TYPE_CHECKING:
    Vec = tuple[tl.tensor, tl.tensor, tl.tensor]
    Mat = tuple[Vec, Vec, Vec]
    Tuple = tuple[Any, ...]
else:  # Triton evaluates annotations, and accepts only its own types
    Vec = Mat = Tuple = tl.tuple


@triton.jit
def own_rows(BLOCK: tl.constexpr) -> tl.tensor:
    """The BLOCK consecutive row numbers of this program."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load3(ptr: tl.tensor) -> Vec:
    return tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2)


@triton.jit
def load33(ptr: tl.tensor) -> Mat:
    return load3(ptr), load3(ptr + 3), load3(ptr + 6)


@triton.jit
def load_rows(ptr: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> Vec:
    """Rows of an (N, 3) array; zeros where masked."""
    first = ptr + rows.to(tl.int64) * 3
    return (
        tl.load(first, mask, other=0.0),
        tl.load(first + 1, mask, other=0.0),
        tl.load(first + 2, mask, other=0.0),
    )


@triton.jit
def store_rows(ptr: tl.tensor, rows: tl.tensor, a: Vec, mask: tl.tensor) -> None:
    for axis in tl.static_range(3):
        tl.store(ptr + rows.to(tl.int64) * 3 + axis, a[axis], mask)


@triton.jit
def store3(ptr: tl.tensor, a: Vec) -> None:
    tl.store(ptr, a[0])
    tl.store(ptr + 1, a[1])
    tl.store(ptr + 2, a[2])


@triton.jit
def store33(ptr: tl.tensor, m: Mat) -> None:
    store3(ptr, m[0])
    store3(ptr + 3, m[1])
    store3(ptr + 6, m[2])


@triton.jit
def cast(a: Vec, dtype: tl.constexpr) -> Vec:
    return a[0].to(dtype), a[1].to(dtype), a[2].to(dtype)


@triton.jit
def add(a: Vec, b: Vec) -> Vec:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@triton.jit
def sub(a: Vec, b: Vec) -> Vec:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@triton.jit
def times(a: Vec, k: tl.tensor) -> Vec:
    return a[0] * k, a[1] * k, a[2] * k


@triton.jit
def add_times(a: Vec, b: Vec, k: tl.tensor) -> Vec:
    """a + k b."""
    return a[0] + b[0] * k, a[1] + b[1] * k, a[2] + b[2] * k


@triton.jit
def dot(a: Vec, b: Vec) -> tl.tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def cross(a: Vec, b: Vec) -> Vec:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def select(condition: tl.tensor, a: Vec, b: Vec) -> Vec:
    return (
        tl.where(condition, a[0], b[0]),
        tl.where(condition, a[1], b[1]),
        tl.where(condition, a[2], b[2]),
    )


@triton.jit
def keep(condition: tl.tensor, a: Vec) -> Vec:
    """Zeros where `condition` is false."""
    return (
        tl.where(condition, a[0], 0.0),
        tl.where(condition, a[1], 0.0),
        tl.where(condition, a[2], 0.0),
    )


@triton.jit
def total(a: Vec) -> Vec:
    """The sum of each block, in float64."""
    return tl.sum(a[0].to(tl.float64)), tl.sum(a[1].to(tl.float64)), tl.sum(a[2].to(tl.float64))


@triton.jit
def apply(m: Mat, a: Vec) -> Vec:
    """The product m a."""
    return dot(m[0], a), dot(m[1], a), dot(m[2], a)


@triton.jit
def add_outer(m: Mat, a: Vec, b: Vec) -> Mat:
    """m + a b^T."""
    return add_times(m[0], b, a[0]), add_times(m[1], b, a[1]), add_times(m[2], b, a[2])


@triton.jit
def inner(m: Mat, n: Mat) -> tl.tensor:
    """The Frobenius inner product."""
    return dot(m[0], n[0]) + dot(m[1], n[1]) + dot(m[2], n[2])


@triton.jit
def cast33(m: Mat, dtype: tl.constexpr) -> Mat:
    return cast(m[0], dtype), cast(m[1], dtype), cast(m[2], dtype)


@triton.jit
def times33(m: Mat, k: tl.tensor) -> Mat:
    return times(m[0], k), times(m[1], k), times(m[2], k)


@triton.jit
def transform(pose_ptr: tl.tensor, p: Vec) -> tuple[Vec, Vec]:
    """The image of p under a `layout.POSE`, with and without its translation; both in float32."""
    rotated = apply(load33(pose_ptr), cast(p, tl.float64))
    moved = add(rotated, load3(pose_ptr + layout.SHIFT))
    return cast(moved, tl.float32), cast(rotated, tl.float32)
