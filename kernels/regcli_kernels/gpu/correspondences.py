"""Correspondences between the most similar descriptors, and their table; see `layout.MATCH`."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import Tuple, Vec, dot, load_rows, own_rows

WIDTH = tl.constexpr(layout.DESCRIPTOR)
INT32_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def _load_descriptors(ptr: tl.tensor, rows: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Rows past the end repeat the last."""
    row_ptrs = ptr + tl.minimum(rows, count - 1).to(tl.int64)[:, None] * WIDTH
    ptrs = row_ptrs + tl.arange(0, WIDTH)[None, :]
    return tl.load(tl.multiple_of(ptrs, (16, 16)))


@triton.jit
def best_kernel(
    queries_ptr: tl.tensor,
    count: tl.tensor,
    others_ptr: tl.tensor,
    other_count: tl.tensor,
    part_size: tl.tensor,
    best_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """For each query, the other descriptor with the greatest dot product.

    A program compares BLOCK queries with `part_size` others. `best` starts as zeros. An entry holds
    the similarity's bits above INT32_MAX - row, so that its maximum names the first best row.
    """
    parts = tl.cdiv(other_count, part_size)
    rows = tl.program_id(0) // parts * BLOCK + tl.arange(0, BLOCK)
    first = tl.program_id(0) % parts * part_size
    queries = _load_descriptors(queries_ptr, rows, count)
    end = tl.minimum(first + part_size, other_count)
    top = tl.full((BLOCK, BLOCK), -1.0, tl.float32)
    top_row = tl.zeros((BLOCK, BLOCK), tl.int32)
    while first < end:
        columns = first + tl.arange(0, BLOCK)
        similarity = tl.dot(queries, tl.trans(_load_descriptors(others_ptr, columns, other_count)))
        new_top = tl.maximum(top, similarity)
        top_row = tl.where(similarity > top, columns[None, :], top_row)
        top = new_top
        first += BLOCK
    high = top.to(tl.int32, bitcast=True).to(tl.int64) << 32
    entry = high + (INT32_MAX - tl.minimum(top_row, other_count - 1))
    tl.atomic_max(best_ptr + rows, tl.max(entry, 1), rows < count, sem="relaxed")


@triton.jit
def table_kernel(
    source_ptr: tl.tensor,
    source_normals_ptr: tl.tensor,
    source_count: tl.tensor,
    target_ptr: tl.tensor,
    target_normals_ptr: tl.tensor,
    best_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    offset: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Column k is the correspondence of query `first + (k * step + offset) % count`.

    The source's points are the first queries. A column that lacks either normal is NaN.
    """
    k = own_rows(BLOCK)
    query = first + (k * step + offset) % count
    other = INT32_MAX - (tl.load(best_ptr + query) & 0xFFFFFFFF)
    i = tl.where(query < source_count, query, other)
    j = tl.where(query < source_count, other, query - source_count)
    n = load_rows(source_normals_ptr, i, k < count)
    m = load_rows(target_normals_ptr, j, k < count)
    vectors = load_rows(source_ptr, i, k < count), n, load_rows(target_ptr, j, k < count), m
    for row in tl.static_range(tl.constexpr(layout.MATCH)):
        value = tl.where(dot(n, n) * dot(m, m) > 0, vectors[row // 3][row % 3], float("nan"))
        tl.store(out_ptr + row * count + k, value, k < count)


@triton.jit
def _load_vector(ptr: tl.tensor, count: tl.tensor, mask: tl.tensor) -> Vec:
    nan = float("nan")
    x = tl.load(ptr, mask, other=nan)
    y = tl.load(ptr + count, mask, other=nan)
    z = tl.load(ptr + 2 * count, mask, other=nan)
    return x, y, z


@triton.jit
def load_columns(
    table_ptr: tl.tensor, count: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> Tuple:
    """Correspondences as (source point, its normal, target point, its normal); NaN where masked."""
    ptr = table_ptr + columns
    p = _load_vector(ptr, count, mask)
    n = _load_vector(ptr + 3 * count, count, mask)
    q = _load_vector(ptr + 6 * count, count, mask)
    m = _load_vector(ptr + 9 * count, count, mask)
    return p, n, q, m
