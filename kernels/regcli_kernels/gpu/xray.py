"""The Rice and Woolfson losses of X-ray amplitudes, with their gradient, in one pass."""

import math

import triton
import triton.language as tl

from regcli_kernels.gpu import approximate, xray_series
from regcli_kernels.gpu.vec3 import Tuple

LEAST_VARIANCE = tl.constexpr(xray_series.LEAST_VARIANCE)
LEAST_FACTOR = tl.constexpr(xray_series.LEAST_FACTOR)
RISE_SPLIT = tl.constexpr(xray_series.RISE_SPLIT)
GAUSSIAN = tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.constexpr_function
def _split(bits: int) -> float:
    return xray_series.SERIES[bits].split


@triton.constexpr_function
def _terms(bits: int, name: str) -> int:
    return len(getattr(xray_series.SERIES[bits], name))


@triton.constexpr_function
def _from_top(bits: int, name: str, k: int) -> float:
    return getattr(xray_series.SERIES[bits], name)[-1 - k]


@triton.jit
def _polynomial(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    value = tl.full(x.shape, _from_top(BITS, NAME, 0), x.dtype)
    for k in tl.static_range(1, _terms(BITS, NAME)):
        value = value * x + tl.full(x.shape, _from_top(BITS, NAME, k), x.dtype)
    return value


@triton.jit
def _at_least(x: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    least = tl.full(x.shape, LEAST, x.dtype)
    return tl.where(x < least, least, x)


@triton.jit
def _likelihood(fo: tl.tensor, m: tl.tensor, v: tl.tensor, centric: tl.tensor) -> Tuple:
    """The loss and its derivative in m. The four cases share one logarithm, one root and one quotient."""
    SPLIT: tl.constexpr = _split(fo.dtype.primitive_bitwidth)
    weight = approximate.reciprocal(v)
    factor, miss = 2.0 * fo * weight, m - fo
    z = factor * m
    root, decay = approximate.rsqrt(tl.where(centric, v, z)), approximate.exp(-z)
    near = z < tl.where(centric, RISE_SPLIT, SPLIT)
    t, u = z * z * (1.0 / (SPLIT * SPLIT)), root * root * SPLIT

    # I1/I0, or tanh(z/2), is z above/below where z is near zero and 1 - above/below elsewhere.
    below = tl.where(
        centric, 1.0 + decay, tl.where(near, _polynomial(t, "i0"), _polynomial(u, "p0"))
    )
    above = tl.where(
        near,
        tl.where(centric, _polynomial(z, "rise"), _polynomial(t, "i1")),
        tl.where(centric, 2.0 * decay, _polynomial(u, "gap")),
    )
    slope = tl.where(near, m, miss) + fo * tl.where(near, -z, 1.0) * (
        above * approximate.reciprocal(below)
    )

    unscaled = near & ~centric  # `below` is then I0 itself, without its exp(-z)
    density = (
        tl.where(centric, GAUSSIAN, _at_least(factor, LEAST_FACTOR))
        * below
        * tl.where(unscaled, 1.0, root)
    )
    weight = tl.where(centric, 0.5 * weight, weight)
    return miss * weight * miss + (
        tl.where(unscaled, z, 0.0) - approximate.log(density)
    ), 2.0 * weight * slope


@triton.jit
def _packed(ptr: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Aligned pointers, such that a thread takes four rows of flags as it does of float32."""
    if ptr.dtype.element_ty.primitive_bitwidth == 8:
        ptrs = tl.multiple_of(ptr + rows, 4)
    else:
        ptrs = tl.multiple_of(ptr + rows, 16)
    return ptrs


@triton.jit
def _read(
    source: tl.tensor, rows: tl.tensor, count: tl.tensor, TYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    if not source.dtype.is_ptr():
        values = tl.broadcast_to(source.to(TYPE), rows.shape)
    elif WHOLE:
        values = tl.load(_packed(source, rows))
    else:
        values = tl.load(source + rows, rows < count, other=0)
    return values


@triton.jit
def _write(
    out: tl.tensor, rows: tl.tensor, count: tl.tensor, values: tl.tensor, WHOLE: tl.constexpr
) -> None:
    if out.dtype.is_ptr():
        if WHOLE:
            tl.store(_packed(out, rows), values)
        else:
            tl.store(out + rows, values, rows < count)


@triton.jit
def _block(
    inputs: Tuple, losses: tl.tensor, gradient: tl.tensor, rows: tl.tensor, count: tl.tensor,
    MODEL_ERROR: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    TYPE: tl.constexpr = inputs[0].dtype.element_ty
    fo, fc = _read(inputs[0], rows, count, TYPE, WHOLE), _read(inputs[1], rows, count, TYPE, WHOLE)
    sigma, alpha = (
        _read(inputs[2], rows, count, TYPE, WHOLE),
        _read(inputs[3], rows, count, TYPE, WHOLE),
    )
    centric = _read(inputs[6], rows, count, tl.uint8, WHOLE) != 0
    chosen = _read(inputs[7], rows, count, tl.uint8, WHOLE) != 0
    if not WHOLE:
        chosen &= rows < count
    usable = (
        (fo >= 0) & (sigma >= 0) & (alpha >= 0)
    )  # an infinite fo, fc or alpha shows in the loss by itself
    if MODEL_ERROR:
        beta, epsilon = (
            _read(inputs[4], rows, count, TYPE, WHOLE),
            _read(inputs[5], rows, count, TYPE, WHOLE),
        )
        usable &= (beta > 0) & (epsilon > 0)
        v = epsilon * beta + tl.where(centric, sigma, 2.0 * sigma) * sigma
    else:
        v = _at_least(sigma * sigma, LEAST_VARIANCE)
    usable &= v < float("inf")
    loss, slope = _likelihood(tl.where(usable, fo, float("nan")), alpha * tl.abs(fc), v, centric)
    loss = tl.where(chosen, loss, 0.0)
    _write(losses, rows, count, loss, WHOLE)
    _write(
        gradient, rows, count, tl.where(chosen, tl.where(fc < 0, -alpha, alpha) * slope, 0.0), WHOLE
    )
    return tl.sum(loss.to(tl.float64))


@triton.jit
def loss_kernel(
    fo: tl.tensor, fc: tl.tensor, sigma: tl.tensor, alpha: tl.tensor, beta: tl.tensor, epsilon: tl.tensor,
    centric: tl.tensor, mask: tl.tensor, losses: tl.tensor, gradient: tl.tensor, partials_ptr: tl.tensor,
    whole_blocks: tl.tensor, count: tl.tensor, MODEL_ERROR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each input after `fc` is an array or one number for all rows; an output that is a number is not written.

    The first `whole_blocks` programs take it that their rows exist and that every array is aligned to 16 bytes.
    """
    inputs, program = (
        (fo, fc, sigma, alpha, beta, epsilon, centric, mask),
        tl.program_id(0).to(tl.int64),
    )
    rows = program * BLOCK + tl.arange(0, BLOCK)
    if program < whole_blocks:
        total = _block(inputs, losses, gradient, rows, count, MODEL_ERROR, True)
    else:
        total = _block(inputs, losses, gradient, rows, count, MODEL_ERROR, False)
    tl.store(partials_ptr + program, total)


@triton.jit
def total_kernel(
    partials_ptr: tl.tensor, total_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program adds in a fixed order, so the total repeats bit for bit."""
    sums, first = tl.zeros((BLOCK,), tl.float64), count * 0
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        sums += tl.load(partials_ptr + rows, rows < count, other=0.0)
        first += BLOCK
    tl.store(total_ptr, tl.sum(sums))
