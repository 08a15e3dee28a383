"""Drop-in replacements for other projects' functions."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from regcli.backends import device as devices
from regcli.backends import tensors
from regcli.backends.paired.base import Pairs, State
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.losses import LOSSES
from regcli.core.options import Options
from regcli.core.sim3 import Sim3
from regcli.registration.inputs import Inputs, load_points, load_weights
from regcli.registration.paired.irls import irls


def robust_weighted_estimate_sim3_triton(
    src: Any,
    tgt: Any,
    init_weights: Any,
    delta: float = 0.1,
    max_iters: int = 20,
    tol: float = 1e-9,
    align_method: str = "sim3",
) -> tuple[Any, Array, Array]:
    """Depth-Anything-3's function of this name: a weighted fit, then Huber refits.

    Returns `(s, R, t)` with `tgt = s R src + t`, in float32. `s` is a 0-d array for "sim3" and 1.0
    otherwise; for "scale+se3" the caller has scaled `src` already. Like the original it gives no
    verdict, which `regcli.align` does. docs/python.md lists the differences.
    """
    return estimate(src, tgt, init_weights, delta, max_iters, tol, align_method)


def estimate(
    src: Any,
    tgt: Any,
    init_weights: Any,
    delta: float,
    max_iters: int,
    tol: float,
    align_method: str = "sim3",
    device: str | None = None,
) -> tuple[Any, Array, Array]:
    """The same with a choice of device, which the original's signature has no room for."""
    if align_method not in ("sim3", "se3", "scale+se3"):
        raise InputError(
            f"align_method cannot be {align_method!r}; choose from sim3, se3, scale+se3"
        )
    scaled = align_method == "sim3"
    model = "sim3" if scaled else "se3"
    options = Options(model=model, delta=delta, max_iters=max_iters, tol=tol, device=device)
    request = tensors.follow_tensors(devices.Request.parse(options.device), src, tgt)
    if len(src) == len(tgt) == 0:  # a confidence mask kept nothing, which is the same as no weight
        src = tgt = np.zeros((1, 3))
        init_weights = np.zeros(1)
    source = load_points(src, "src", request)
    target = load_points(tgt, "tgt", request)
    if len(source) != len(target):
        raise InputError(
            f"src and tgt have different numbers of rows ({len(source):,} and {len(target):,})"
        )
    weights = load_weights(Inputs(src, tgt, init_weights), len(source), request)
    pairs = Pairs(source, target, weights)

    def job(chosen: devices.Device) -> State:
        backend = chosen.pairs(pairs)
        backend.holes = (False, False)
        some_weights = backend.some_weights(1024)
        huber = LOSSES["huber"]
        state = irls(backend, None, huber, float(delta), options.transforms, max_iters, tol)
        if (some_weights() < 0).any():
            raise InputError(
                "init_weights has negative weights; if they are logits, pass their exponential"
            )
        return state

    large = len(pairs) >= devices.LARGE_ROWS
    state = devices.run(job, request, large, lambda _: None, warnings.warn)
    if scaled and state.first_weight < 1e-6:
        raise InputError("the total weight is too small for an estimate (under 1e-6)")
    if state.transform is None and state.first_weight > 0:
        raise InputError("the points coincide or are collinear, so they determine no rotation")
    found = state.transform or Sim3()
    scale = np.array(found.scale, np.float32) if scaled else 1.0
    return scale, found.rotation.astype(np.float32), found.translation.astype(np.float32)
