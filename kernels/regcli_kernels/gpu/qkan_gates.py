"""One qubit as a unit vector of three reals, on which a gate is a turn about an axis.

A turn is the pair of its angle's cosine and sine. bfloat16 travels as its bits in uint16.
"""

import triton
import triton.language as tl

from regcli_kernels.gpu.vec3 import Tuple, Vec

COMPILED = tl.constexpr(
    not triton.knobs.runtime.interpret
)  # the interpreter has no inline assembly
# The special-function unit is good to 5e-7 within half a turn, so whole turns are taken off first: adding 1.5 * 2^23
# rounds to an integer, and 2 pi is subtracted in two parts.
_COSINE_AND_SINE = tl.constexpr("""{
    .reg .f32 turns, rest;
    fma.rn.f32 turns, $2, 0f3E22F983, 0f4B400000;
    sub.rn.f32 turns, turns, 0f4B400000;
    fma.rn.f32 rest, turns, 0fC0C90FDB, $2;
    fma.rn.f32 rest, turns, 0f343BBD2E, rest;
    cos.approx.ftz.f32 $0, rest;
    sin.approx.ftz.f32 $1, rest;
}""")


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = tl.load(pointer, mask, other=0)
    if value.dtype == tl.uint16:
        value = (value.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value


@triton.jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty == tl.uint16:
        bits = value.to(tl.uint32, bitcast=True)
        value = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(
            tl.uint16
        )
    tl.store(pointer, value, mask)


@triton.jit
def turn_of(angle: tl.tensor) -> Tuple:
    if COMPILED and angle.dtype == tl.float32:
        cosine, sine = tl.inline_asm_elementwise(
            _COSINE_AND_SINE, "=f,=f,f", [angle], (tl.float32, tl.float32), is_pure=True, pack=1
        )
    else:
        cosine, sine = tl.cos(angle), tl.sin(angle)
    return cosine, sine


@triton.jit
def joined(a: Tuple, b: Tuple) -> Tuple:
    return a[0] * b[0] - a[1] * b[1], a[1] * b[0] + a[0] * b[1]


@triton.jit
def turned(r: Vec, turn: Tuple, AXIS: tl.constexpr, BACK: tl.constexpr = False) -> Vec:
    """About x, y or z for an AXIS of 0, 1 or 2. A negative one stands for no gate."""
    cosine, sine = turn
    x, y, z = r
    if BACK:
        sine = sine * -1.0
    if AXIS == 0:
        y, z = joined((y, z), (cosine, sine))
    if AXIS == 1:
        z, x = joined((z, x), (cosine, sine))
    if AXIS == 2:
        x, y = joined((x, y), (cosine, sine))
    return x, y, z


@triton.jit
def inverse_root(square: tl.tensor) -> tl.tensor:
    """0 at 0, so that a kink gives no gradient."""
    return tl.where(square > 1e-30, tl.rsqrt(square), 0.0)


@triton.jit
def measured(r: Vec, FAST: tl.constexpr) -> tl.tensor:
    y = r[2]
    if FAST:
        square = r[0] * r[0] + r[1] * r[1]
        y *= tl.rsqrt(1.0 + square * inverse_root(square))
    return y


@triton.jit
def torque(r: Vec, gy: tl.tensor, FAST: tl.constexpr) -> Vec:
    """The loss's derivatives by one more turn about each axis."""
    if FAST:
        square = r[0] * r[0] + r[1] * r[1]
        inverse = inverse_root(square)
        lifted = 1.0 + square * inverse
        gy *= 0.5 * inverse * lifted * tl.rsqrt(lifted)
    return gy * r[1], gy * r[0] * -1.0, tl.zeros_like(gy)
