"""Float32 functions as one GPU instruction each, good to two or three units in the last place.

Triton's own functions spend several more instructions on subnormal numbers, which count as zero
here. Float64 and the interpreter use Triton's own.
"""

import math

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter has no assembly
LN2 = tl.constexpr(math.log(2))
LOG2_E = tl.constexpr(1 / math.log(2))


@triton.jit
def _instruction(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(
        NAME + ".approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return _instruction(x, "rcp") if COMPILED and x.dtype == tl.float32 else 1.0 / x


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return _instruction(x, "rsqrt") if COMPILED and x.dtype == tl.float32 else tl.rsqrt(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return _instruction(x * LOG2_E, "ex2") if COMPILED and x.dtype == tl.float32 else tl.exp(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """Near 1 the error is absolute, and under 2e-7."""
    return _instruction(x, "lg2") * LN2 if COMPILED and x.dtype == tl.float32 else tl.log(x)
