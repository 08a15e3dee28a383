"""How the CPU loops are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered into vector lanes; NaN and Inf keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz", "arcp"}}


def loop(function: F) -> F:
    """Compiled on first use, and kept on disk wherever Numba finds a writable folder."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # it found none
        return numba.njit(**_OPTIONS)(function)


def helper(function: F) -> F:
    """Compiled into the loops that call it."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)
