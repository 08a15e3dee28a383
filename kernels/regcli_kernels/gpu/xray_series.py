"""The constants of the X-ray loss, shared by the kernel and its NumPy twin. Triton is not imported here.

Polynomials are listed from the constant term up. With z the Bessel argument and s its `split`:

    i0, i1     I0(z) and I1(z)/z in (z/s)^2, for z < s
    p0, gap    sqrt(z) exp(-z) times I0(z) and times I0(z) - I1(z), in s/z, for z >= s
    rise       (1 - exp(-z))/z in z, for z < RISE_SPLIT
"""

from __future__ import annotations

from math import factorial, pi, prod, sqrt
from typing import NamedTuple

LEAST_VARIANCE = 1e-6  # of sigma squared
LEAST_FACTOR = 1e-12  # of 2 Fo / v, which keeps an acentric Fo = 0 finite
RISE_SPLIT = 0.5

Polynomial = tuple[float, ...]


class Series(NamedTuple):
    split: float
    i0: Polynomial
    i1: Polynomial
    p0: Polynomial
    gap: Polynomial
    rise: Polynomial


def _series(
    split: float, i0: Polynomial, i1: Polynomial, p0: Polynomial, p1: Polynomial, rise_terms: int
) -> Series:
    rise = tuple((-1) ** k / factorial(k + 1) for k in range(rise_terms))
    return Series(split, i0, i1, p0, tuple(a - b for a, b in zip(p0, p1, strict=True)), rise)


def _ascending(order: int, split: float, terms: int) -> Polynomial:
    return tuple(
        (split / 2) ** (2 * k) / (2**order * factorial(k) * factorial(k + order))
        for k in range(terms)
    )


def _asymptotic(order: int, split: float, terms: int) -> Polynomial:
    steps = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k * split) for k in range(1, terms)]
    return tuple(prod(steps[:k]) / sqrt(2 * pi) for k in range(terms))


# By the bits of the type. Float32 has Abramowitz and Stegun's fits 9.8.1 to 9.8.4, which hold seven digits.
# Float64 has the series themselves: at 20, both reach its rounding error.
SERIES = {
    32: _series(
        3.75,
        (1.0, 3.5156229, 3.0899424, 1.2067492, 0.2659732, 0.0360768, 0.0045813),
        (0.5, 0.87890594, 0.51498869, 0.15084934, 0.02658733, 0.00301532, 0.00032411),
        (0.39894228, 0.01328592, 0.00225319, -0.00157565, 0.00916281, -0.02057706, 0.02635537, -0.01647633, 0.00392377),
        (0.39894228, -0.03988024, -0.00362018, 0.00163801, -0.01031555, 0.02282967, -0.02895312, 0.01787654,
         -0.00420059),
        8,
    ),
    64: _series(
        20.0, _ascending(0, 20.0, 35), _ascending(1, 20.0, 35), _asymptotic(0, 20.0, 26), _asymptotic(1, 20.0, 26), 15
    ),
}  # fmt: skip
