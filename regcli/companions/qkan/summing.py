"""A whole QKAN layer: the edges' activations, weighted, plus a SiLU branch, summed over the inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli.companions.qkan.arrays import numbers
from regcli.core.errors import InputError

DEFAULTS = {"post_w": 1.0, "post_b": 0.0, "base_w": 0.5, "mask": 1.0}


def summed(x: Any, y: Any, weights: dict[str, Any]) -> Any:
    """x and y are both arrays or both tensors. Each weight is a number, or has one value per edge."""
    if isinstance(y, np.ndarray):
        library: Any = np
        x = numbers("x", x, y.dtype.name)
        weights = {
            role: numbers(role, value, y.dtype.name) for role, value in (DEFAULTS | weights).items()
        }
    else:
        import torch as library  # type: ignore[no-redef]

        x, y = (each.to(library.promote_types(y.dtype, library.float32)) for each in (x, y))
        weights = {
            role: library.as_tensor(value, dtype=y.dtype, device=y.device)
            for role, value in (DEFAULTS | weights).items()
        }
    edges = tuple(y.shape[1:])
    for role, value in weights.items():
        if (shape := tuple(value.shape)) not in ((), edges):
            raise InputError(
                f"{role}: expected a number or the shape {edges}, and got {shape}; give a value per edge"
            )
    post_w, post_b, base_w, mask = (library.broadcast_to(weights[role], edges) for role in DEFAULTS)
    silu, gain = x * (0.5 + 0.5 * library.tanh(0.5 * x)), mask * post_w
    return (y * gain).sum(2) + (gain * post_b).sum(1) + silu @ (mask * base_w).T
