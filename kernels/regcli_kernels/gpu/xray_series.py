"""The constants of the X-ray loss. The kernel's NumPy twin reads them too, so Triton stays out.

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


def _rise(terms: int) -> Polynomial:
    return tuple((-1) ** k / factorial(k + 1) for k in range(terms))


def _difference(first: Polynomial, second: Polynomial) -> Polynomial:
    return tuple(a - b for a, b in zip(first, second, strict=True))


def _ascending(order: int, split: float, terms: int) -> Polynomial:
    """The power series of I_order(z) / z^order."""
    return tuple(
        (split / 2) ** (2 * k) / (2**order * factorial(k) * factorial(k + order))
        for k in range(terms)
    )


def _asymptotic(order: int, split: float, terms: int) -> Polynomial:
    """The expansion of sqrt(z) exp(-z) I_order(z) for large z."""
    steps = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k * split) for k in range(1, terms)]
    return tuple(prod(steps[:k]) / sqrt(2 * pi) for k in range(terms))


def _for_float32() -> Series:
    """Abramowitz and Stegun's fits 9.8.1 to 9.8.4, which hold seven digits."""
    i0 = (1.0, 3.5156229, 3.0899424, 1.2067492, 0.2659732, 0.0360768, 0.0045813)
    i1 = (0.5, 0.87890594, 0.51498869, 0.15084934, 0.02658733, 0.00301532, 0.00032411)
    p0 = (
        0.39894228,
        0.01328592,
        0.00225319,
        -0.00157565,
        0.00916281,
        -0.02057706,
        0.02635537,
        -0.01647633,
        0.00392377,
    )
    p1 = (
        0.39894228,
        -0.03988024,
        -0.00362018,
        0.00163801,
        -0.01031555,
        0.02282967,
        -0.02895312,
        0.01787654,
        -0.00420059,
    )
    return Series(3.75, i0, i1, p0, _difference(p0, p1), _rise(8))


def _for_float64() -> Series:
    """The series themselves. Split at 20, both reach float64's rounding error."""
    split = 20.0
    i0 = _ascending(0, split, 35)
    i1 = _ascending(1, split, 35)
    p0 = _asymptotic(0, split, 26)
    p1 = _asymptotic(1, split, 26)
    return Series(split, i0, i1, p0, _difference(p0, p1), _rise(15))


SERIES = {32: _for_float32(), 64: _for_float64()}  # by the bits of the type
