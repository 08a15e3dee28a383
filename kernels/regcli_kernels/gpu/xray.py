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


# Triton 3.4 keeps it in `tl`.
_constexpr_function = getattr(triton, "constexpr_function", None) or tl.constexpr_function


@_constexpr_function
def _split(bits: int) -> float:
    return xray_series.SERIES[bits].split


@_constexpr_function
def _terms(bits: int, name: str) -> int:
    return len(getattr(xray_series.SERIES[bits], name))


@_constexpr_function
def _coefficient(bits: int, name: str, k: int) -> float:
    """Counted from the highest power, as Horner's rule takes them."""
    return getattr(xray_series.SERIES[bits], name)[-1 - k]


@triton.jit
def _polynomial(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    value = tl.full(x.shape, _coefficient(BITS, NAME, 0), x.dtype)
    for k in tl.static_range(1, _terms(BITS, NAME)):
        value = value * x + tl.full(x.shape, _coefficient(BITS, NAME, k), x.dtype)
    return value


@triton.jit
def _at_least(x: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """A maximum in which NaN stays NaN."""
    least = tl.full(x.shape, LEAST, x.dtype)
    return tl.where(x < least, least, x)


@triton.jit
def _likelihood(fo: tl.tensor, mean: tl.tensor, variance: tl.tensor, centric: tl.tensor) -> Tuple:
    """The negative log-likelihood of `fo`, and its derivative by `mean`.

    There are four cases: centric (Woolfson) or acentric (Rice), each with z near zero or far from
    it. They share one logarithm, one root and one quotient. `xray_series` has the polynomials.
    """
    SPLIT: tl.constexpr = _split(fo.dtype.primitive_bitwidth)
    weight = approximate.reciprocal(variance)
    factor = 2.0 * fo * weight
    residual = mean - fo
    z = factor * mean
    root = approximate.rsqrt(tl.where(centric, variance, z))
    decay = approximate.exp(-z)
    near = z < tl.where(centric, RISE_SPLIT, SPLIT)
    near_argument = z * z * (1.0 / (SPLIT * SPLIT))
    far_argument = root * root * SPLIT

    # The derivative needs I1/I0, or tanh(z/2) if centric. With ratio = numerator / denominator,
    # that is z * ratio near zero, and 1 - ratio elsewhere.
    centric_denominator = 1.0 + decay
    bessel = tl.where(near, _polynomial(near_argument, "i0"), _polynomial(far_argument, "p0"))
    denominator = tl.where(centric, centric_denominator, bessel)
    near_numerator = tl.where(centric, _polynomial(z, "rise"), _polynomial(near_argument, "i1"))
    far_numerator = tl.where(centric, 2.0 * decay, _polynomial(far_argument, "gap"))
    numerator = tl.where(near, near_numerator, far_numerator)
    leading_term = tl.where(near, mean, residual)
    ratio_factor = fo * tl.where(near, -z, 1.0)
    ratio = numerator * approximate.reciprocal(denominator)
    slope = leading_term + ratio_factor * ratio

    unscaled = near & ~centric  # the denominator is then I0 itself, without sqrt(z) exp(-z)
    density = tl.where(centric, GAUSSIAN, _at_least(factor, LEAST_FACTOR)) * denominator
    density *= tl.where(unscaled, 1.0, root)
    weight = tl.where(centric, 0.5 * weight, weight)
    quadratic = residual * weight * residual
    loss = quadratic + (tl.where(unscaled, z, 0.0) - approximate.log(density))
    return loss, 2.0 * weight * slope


@triton.jit
def _aligned(ptr: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Pointers marked as aligned, so that a thread takes four flags as it takes four float32s."""
    if ptr.dtype.element_ty.primitive_bitwidth == 8:
        ptrs = tl.multiple_of(ptr + rows, 4)
    else:
        ptrs = tl.multiple_of(ptr + rows, 16)
    return ptrs


@triton.jit
def _read(
    source: tl.tensor, rows: tl.tensor, count: tl.tensor, TYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """`source` is an array or one number. WHOLE says that the rows exist and are aligned."""
    if not source.dtype.is_ptr():
        values = tl.broadcast_to(source.to(TYPE), rows.shape)
    elif WHOLE:
        values = tl.load(_aligned(source, rows))
    else:
        values = tl.load(source + rows, rows < count, other=0)
    return values


@triton.jit
def _write(
    out: tl.tensor, rows: tl.tensor, count: tl.tensor, values: tl.tensor, WHOLE: tl.constexpr
) -> None:
    if out.dtype.is_ptr():
        if WHOLE:
            tl.store(_aligned(out, rows), values)
        else:
            tl.store(out + rows, values, rows < count)


@triton.jit
def _block(
    inputs: Tuple,
    losses: tl.tensor,
    gradient: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    MODEL_ERROR: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Write the losses and the gradient of `rows`, and return the sum of those losses."""
    fo_in, fc_in, sigma_in, alpha_in, beta_in, epsilon_in, centric_in, mask_in = inputs
    TYPE: tl.constexpr = fo_in.dtype.element_ty
    fo = _read(fo_in, rows, count, TYPE, WHOLE)
    fc = _read(fc_in, rows, count, TYPE, WHOLE)
    sigma = _read(sigma_in, rows, count, TYPE, WHOLE)
    alpha = _read(alpha_in, rows, count, TYPE, WHOLE)
    centric = _read(centric_in, rows, count, tl.uint8, WHOLE) != 0
    selected = _read(mask_in, rows, count, tl.uint8, WHOLE) != 0
    if not WHOLE:
        selected &= rows < count

    # An invalid row gives NaN. An infinite fo, fc or alpha shows in the loss without a check.
    valid = (fo >= 0) & (sigma >= 0) & (alpha >= 0)
    if MODEL_ERROR:
        beta = _read(beta_in, rows, count, TYPE, WHOLE)
        epsilon = _read(epsilon_in, rows, count, TYPE, WHOLE)
        valid &= (beta > 0) & (epsilon > 0)
        variance = epsilon * beta + tl.where(centric, sigma, 2.0 * sigma) * sigma
    else:
        variance = _at_least(sigma * sigma, LEAST_VARIANCE)
    valid &= variance < float("inf")
    fo = tl.where(valid, fo, float("nan"))

    loss, slope = _likelihood(fo, alpha * tl.abs(fc), variance, centric)
    loss = tl.where(selected, loss, 0.0)
    _write(losses, rows, count, loss, WHOLE)
    grad_fc = tl.where(fc < 0, -alpha, alpha) * slope
    _write(gradient, rows, count, tl.where(selected, grad_fc, 0.0), WHOLE)
    return tl.sum(loss.to(tl.float64))


@triton.jit
def loss_kernel(
    fo: tl.tensor,
    fc: tl.tensor,
    sigma: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.tensor,
    centric: tl.tensor,
    mask: tl.tensor,
    losses: tl.tensor,
    gradient: tl.tensor,
    partials_ptr: tl.tensor,
    whole_blocks: tl.tensor,
    count: tl.tensor,
    MODEL_ERROR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes its rows' losses and gradient, and its partial sum of the losses.

    Each input after `fc` is an array, or one number for all rows. An output that is a number is
    not written. The first `whole_blocks` programs assume that all their rows exist and that every
    array is aligned to 16 bytes.
    """
    inputs = (fo, fc, sigma, alpha, beta, epsilon, centric, mask)
    program = tl.program_id(0).to(tl.int64)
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
    sums = tl.zeros((BLOCK,), tl.float64)
    first = count * 0  # a zero of `count`'s type
    while first < count:
        rows = first + tl.arange(0, BLOCK)
        sums += tl.load(partials_ptr + rows, rows < count, other=0.0)
        first += BLOCK
    tl.store(total_ptr, tl.sum(sums))
