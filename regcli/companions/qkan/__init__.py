"""QKAN activations: a one-qubit circuit on each edge of a layer, for NumPy arrays and torch tensors."""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any

import numpy as np

from regcli.companions.qkan.arrays import Job
from regcli.companions.qkan.circuit import Gradients, ansatz_named
from regcli.companions.qkan.summing import summed
from regcli.core.errors import InputError

__all__ = ["Gradients", "activations", "flash_exact_solver", "gradients", "layer"]


@functools.cache
def _for_tensors() -> Any:
    """That module imports torch."""
    from regcli.companions.qkan import tensors

    return tensors.activations


def activations(
    x: Any, theta: Any, w: Any = None, b: Any = None, *, ansatz: str = "pz", fast_measure: bool = True,
    outputs: int | None = None, dtype: Any = None, device: str | None = None,
) -> Any:  # fmt: skip
    """y of (samples, outputs, inputs), for x of (samples, inputs).

    Tensors give a differentiable tensor on their own device. Arrays give an array, computed where `device` says.
    """
    if (torch := sys.modules.get("torch")) and (
        isinstance(x, torch.Tensor)
        or any(isinstance(value, torch.Tensor) for value in (theta, w, b))
    ):
        if device is not None:
            raise InputError(
                "device is for arrays, and tensors are worked on where they are; move them with .to()"
            )
        return _for_tensors()(x, theta, w, b, ansatz, fast_measure, outputs, dtype)
    job = Job.of(x, theta, w, b, ansatz, fast_measure, outputs, dtype)
    return job.run(job.forward, device, lambda _: None, warnings.warn)


def gradients(
    x: Any, theta: Any, w: Any = None, b: Any = None, *, gy: Any = None, ansatz: str = "pz", fast_measure: bool = True,
    outputs: int | None = None, dtype: Any = None, device: str | None = None,
) -> Gradients:  # fmt: skip
    """The gradients of the sum of gy * y, as NumPy arrays. `gy` is all ones by default."""
    if outputs is None and np.ndim(gy) == 3:
        outputs = np.shape(gy)[1]
    job = Job.of(x, theta, w, b, ansatz, fast_measure, outputs, dtype)
    upstream = job.upstream(gy)
    return job.run(
        lambda place: job.backward(place, upstream), device, lambda _: None, warnings.warn
    )


def layer(
    x: Any, theta: Any, w: Any = None, b: Any = None, *, post_w: Any = 1.0, post_b: Any = 0.0, base_w: Any = 0.5,
    mask: Any = 1.0, **options: Any,
) -> Any:  # fmt: skip
    """The sum over the inputs of mask * (post_w * (y + post_b) + base_w * silu(x)). `options` go to `activations`."""
    y = activations(x, theta, w, b, **options)
    return summed(x, y, {"post_w": post_w, "post_b": post_b, "base_w": base_w, "mask": mask})


def flash_exact_solver(
    x: Any, theta: Any, preacts_weight: Any, preacts_bias: Any, reps: int, *, ansatz: str = "pz_encoding",
    preacts_trainable: bool = False, fast_measure: bool = True, out_dim: int | None = None, dtype: Any = None,
    **_: Any,
) -> Any:  # fmt: skip
    """`activations` under the signature of QKAN's solvers, which ignore keywords that are meant for the others."""
    kind = ansatz_named(ansatz)
    sets = reps + (not kind.sinusoid)
    shape: Any = getattr(theta, "shape", ())
    if len(shape) > 2 and shape[-2] != sets:
        raise InputError(
            f"theta: reps={reps} expects {sets} on the last axis but one, and got {tuple(shape)}; check reps"
        )
    pre = (
        (preacts_weight, preacts_bias) if preacts_trainable or kind.name == "rpz" else (None, None)
    )
    return activations(
        x, theta, *pre, ansatz=ansatz, fast_measure=fast_measure, outputs=out_dim, dtype=dtype
    )
