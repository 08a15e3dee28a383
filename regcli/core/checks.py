"""Checking a flag's value."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from regcli.core.errors import InputError


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raises as Python does for a keyword that a function lacks."""
    for name in given:
        if name not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def positive(name: str, value: Any, alternative: str = "") -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{flag_of(name)} must be a positive number{alternative}, and not {value!r}")


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InputError(f"{flag_of(name)} must be a whole number, 0 or more, and not {value!r}")
