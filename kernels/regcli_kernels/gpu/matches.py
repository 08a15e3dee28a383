"""Matching descriptors by their dot products, and the table of matches."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import Tuple, Vec, dot, load_rows, own_rows

WIDE = tl.constexpr(layout.DESCRIPTOR)


@triton.jit
def _load_descriptors(ptr: tl.tensor, rows: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Rows past the end repeat the last."""
    ptrs = (
        ptr + tl.minimum(rows, count - 1).to(tl.int64)[:, None] * WIDE + tl.arange(0, WIDE)[None, :]
    )
    return tl.load(tl.multiple_of(ptrs, (16, 16)))


@triton.jit
def best_kernel(
    queries_ptr: tl.tensor, count: tl.tensor, others_ptr: tl.tensor, others: tl.tensor, share: tl.tensor,
    best_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program compares BLOCK queries with `share` others.

    `best` starts at zero and gets the similarity's bits above the row's complement: its maximum is the first best row.
    """
    shares = tl.cdiv(others, share)
    rows, first = (
        tl.program_id(0) // shares * BLOCK + tl.arange(0, BLOCK),
        tl.program_id(0) % shares * share,
    )
    queries, last = _load_descriptors(queries_ptr, rows, count), tl.minimum(first + share, others)
    top, at = tl.full((BLOCK, BLOCK), -1.0, tl.float32), tl.zeros((BLOCK, BLOCK), tl.int32)
    while first < last:
        columns = first + tl.arange(0, BLOCK)
        similar = tl.dot(queries, tl.trans(_load_descriptors(others_ptr, columns, others)))
        top, at = tl.maximum(top, similar), tl.where(similar > top, columns[None, :], at)
        first += BLOCK
    entry = (top.to(tl.int32, bitcast=True).to(tl.int64) << 32) + (
        2147483647 - tl.minimum(at, others - 1)
    )
    tl.atomic_max(best_ptr + rows, tl.max(entry, 1), rows < count, sem="relaxed")


@triton.jit
def table_kernel(
    source_ptr: tl.tensor, source_normals_ptr: tl.tensor, sources: tl.tensor,
    target_ptr: tl.tensor, target_normals_ptr: tl.tensor, best_ptr: tl.tensor,
    first: tl.tensor, count: tl.tensor, step: tl.tensor, offset: tl.tensor, out_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Column k is the match of query `first + (k step + offset) % count`; the source's points query first."""
    k = own_rows(BLOCK)
    query = first + (k * step + offset) % count
    other = 2147483647 - (tl.load(best_ptr + query) & 0xFFFFFFFF)
    i, j = (
        tl.where(query < sources, query, other),
        tl.where(query < sources, other, query - sources),
    )
    n, m = load_rows(source_normals_ptr, i, k < count), load_rows(target_normals_ptr, j, k < count)
    match = load_rows(source_ptr, i, k < count), n, load_rows(target_ptr, j, k < count), m
    for row in tl.static_range(tl.constexpr(layout.MATCH)):
        value = tl.where(dot(n, n) * dot(m, m) > 0, match[row // 3][row % 3], float("nan"))
        tl.store(out_ptr + row * count + k, value, k < count)


@triton.jit
def _load_vector(ptr: tl.tensor, count: tl.tensor, mask: tl.tensor) -> Vec:
    nan = float("nan")
    return (
        tl.load(ptr, mask, other=nan),
        tl.load(ptr + count, mask, other=nan),
        tl.load(ptr + 2 * count, mask, other=nan),
    )


@triton.jit
def load_matches(
    matches_ptr: tl.tensor, count: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> Tuple:
    """(p, n, q, m), with NaN where masked."""
    ptr = matches_ptr + columns
    p, n = _load_vector(ptr, count, mask), _load_vector(ptr + 3 * count, count, mask)
    return (
        p,
        n,
        _load_vector(ptr + 6 * count, count, mask),
        _load_vector(ptr + 9 * count, count, mask),
    )
