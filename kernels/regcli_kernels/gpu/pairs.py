"""Reading paired rows, and deciding which of them count."""

import triton
import triton.language as tl

from regcli_kernels import layout
from regcli_kernels.gpu.vec3 import Vec, load_rows


@triton.jit
def load_pairs(
    source_ptr: tl.tensor, target_ptr: tl.tensor, weights_ptr: tl.tensor, rows: tl.tensor, mask: tl.tensor,
    WEIGHTED: tl.constexpr,
) -> tuple[Vec, Vec, tl.tensor]:  # fmt: skip
    """A masked row has weight zero."""
    if WEIGHTED:
        weight = tl.load(weights_ptr + rows, mask, other=0.0)
    else:
        weight = mask.to(tl.float32)
    return load_rows(source_ptr, rows, mask), load_rows(target_ptr, rows, mask), weight


@triton.jit
def classify(
    s: Vec, t: Vec, weight: tl.tensor, source_holes: tl.tensor, target_holes: tl.tensor
) -> tl.tensor:
    """`layout.USED`, or why the row is left out. The `holes` flags say whether (0, 0, 0) means no return."""
    source_size = tl.abs(s[0]) + tl.abs(s[1]) + tl.abs(s[2])
    target_size = tl.abs(t[0]) + tl.abs(t[1]) + tl.abs(t[2])
    hole = ((source_size == 0) & (source_holes != 0)) | ((target_size == 0) & (target_holes != 0))
    cause = tl.where(hole, layout.NO_RETURN, tl.where(weight == 0, layout.ZERO_WEIGHT, layout.USED))
    cause = tl.where(
        source_size + target_size + tl.abs(weight) < layout.HUGE, cause, layout.NON_FINITE
    )
    return tl.where(weight < 0, layout.NEGATIVE_WEIGHT, cause)


@triton.jit
def gather_kernel(
    values_ptr: tl.tensor, rows_ptr: tl.tensor, out_ptr: tl.tensor, count: tl.tensor, width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out = values[rows], for an array `width` wide."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count * width
    row = tl.load(rows_ptr + at // width, mask, other=0)
    tl.store(out_ptr + at, tl.load(values_ptr + row * width + at % width, mask), mask)
