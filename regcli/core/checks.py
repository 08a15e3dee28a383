"""Checking a flag's value."""

from __future__ import annotations

import math
from typing import Any

from regcli.core.errors import InputError


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def positive(name: str, value: Any, alternative: str = "") -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{flag_of(name)} must be a positive number{alternative}, and not {value!r}")
