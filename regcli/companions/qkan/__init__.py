"""QKAN activations, a one-qubit circuit on each edge of a layer. See docs/qkan.md."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from regcli.backends.device import Device
from regcli.backends.tensors import is_tensor
from regcli.companions import dispatch
from regcli.companions.dispatch import tensor_module
from regcli.companions.qkan import cpu, gpu, inputs
from regcli.companions.qkan.inputs import LAYER_DEFAULTS, Gradients, Job, ansatz_named
from regcli.core.arrays import Array
from regcli.core.errors import InputError

__all__ = ["Gradients", "activations", "flash_exact_solver", "gradients", "layer"]

LARGE = 60_000_000  # outputs times rounds that NumPy does in about the time CUDA needs to start


def activations(
    x: Any,
    theta: Any,
    w: Any = None,
    b: Any = None,
    *,
    ansatz: str = "pz",
    fast_measure: bool = True,
    outputs: int | None = None,
    dtype: Any = None,
    device: str | None = None,
) -> Any:
    """y of (samples, outputs, inputs), for x of (samples, inputs).

    Tensors give a differentiable tensor on their own device. Arrays give an array, computed where
    `device` says.
    """
    if is_tensor(x) or is_tensor(theta) or is_tensor(w) or is_tensor(b):
        if device is not None:
            raise InputError(
                "device is for arrays, and tensors are worked on where they are; "
                "move them with .to()"
            )
        tensors = tensor_module(__name__)
        return tensors.activations(x, theta, w, b, ansatz, fast_measure, outputs, dtype)
    job = Job.of(x, theta, w, b, ansatz, fast_measure, outputs, dtype)
    request = dispatch.request(device)
    return dispatch.run(lambda device: forward_on(device, job), request, is_large(job))


def gradients(
    x: Any,
    theta: Any,
    w: Any = None,
    b: Any = None,
    *,
    gy: Any = None,
    ansatz: str = "pz",
    fast_measure: bool = True,
    outputs: int | None = None,
    dtype: Any = None,
    device: str | None = None,
) -> Gradients:
    """The gradients of the sum of gy * y, as NumPy arrays. `gy` is all ones by default."""
    if outputs is None and np.ndim(gy) == 3:
        outputs = np.shape(gy)[1]
    job = Job.of(x, theta, w, b, ansatz, fast_measure, outputs, dtype)
    upstream = job.upstream(gy)
    request = dispatch.request(device)
    return dispatch.run(lambda device: backward_on(device, job, upstream), request, is_large(job))


def layer(
    x: Any,
    theta: Any,
    w: Any = None,
    b: Any = None,
    *,
    post_w: Any = 1.0,
    post_b: Any = 0.0,
    base_w: Any = 0.5,
    mask: Any = 1.0,
    **options: Any,
) -> Any:
    """The sum over the inputs of mask * (post_w * (y + post_b) + base_w * silu(x)).

    `options` go to `activations`.
    """
    y = activations(x, theta, w, b, **options)
    weights = {"post_w": post_w, "post_b": post_b, "base_w": base_w, "mask": mask}
    return sum_edges(x, y, weights)


def flash_exact_solver(
    x: Any,
    theta: Any,
    preacts_weight: Any,
    preacts_bias: Any,
    reps: int,
    *,
    ansatz: str = "pz_encoding",
    preacts_trainable: bool = False,
    fast_measure: bool = True,
    out_dim: int | None = None,
    dtype: Any = None,
    **_: Any,
) -> Any:
    """`activations` with the signature of QKAN's solvers, which ignore each other's keywords."""
    gates = ansatz_named(ansatz)
    sets = reps + gates.closing_sets
    shape: Any = getattr(theta, "shape", ())
    if len(shape) > 2 and shape[-2] != sets:
        raise InputError(
            f"theta: reps={reps} expects {sets} on the last axis but one, and got {tuple(shape)}; "
            "check reps"
        )
    w = b = None
    if preacts_trainable or gates.name == "rpz":
        w, b = preacts_weight, preacts_bias
    return activations(
        x, theta, w, b, ansatz=ansatz, fast_measure=fast_measure, outputs=out_dim, dtype=dtype
    )


def is_large(job: Job) -> bool:
    return math.prod(job.circuit.shape) * job.circuit.rounds >= LARGE


def forward_on(device: Device, job: Job) -> Array:
    if device.gpu:
        return gpu.forward(device.gpu, job)
    y = cpu.forward(job.circuit, *job.arrays)
    return inputs.from_bfloat16(inputs.bfloat16_bits(y)) if job.precision == "bfloat16" else y


def backward_on(device: Device, job: Job, gy: Array) -> Gradients:
    if device.gpu:
        return Gradients(*gpu.backward(device.gpu, job, gy))
    return Gradients(*cpu.backward(job.circuit, gy, *job.arrays))


def sum_edges(x: Any, y: Any, weights: dict[str, Any]) -> Any:
    """A layer's output from its activations y, where x and y are both arrays or both tensors.

    Each weight is a number, or has one value per edge.
    """
    weights = LAYER_DEFAULTS | weights
    library: Any = np if isinstance(y, np.ndarray) else sys.modules["torch"]
    if library is np:
        x = inputs.finite_array("x", x, y.dtype.name)
        for role, value in weights.items():
            weights[role] = inputs.finite_array(role, value, y.dtype.name)
    else:
        dtype = library.promote_types(y.dtype, library.float32)
        x, y = x.to(dtype), y.to(dtype)
        for role, value in weights.items():
            weights[role] = library.as_tensor(value, dtype=dtype, device=y.device)

    edges = tuple(y.shape[1:])
    for role, value in weights.items():
        if tuple(value.shape) not in ((), edges):
            raise InputError(
                f"{role}: expected a number or the shape {edges}, and got {tuple(value.shape)}; "
                "give a value per edge"
            )
        weights[role] = library.broadcast_to(value, edges)

    gain = weights["mask"] * weights["post_w"]
    bias = (gain * weights["post_b"]).sum(1)
    silu = x * (0.5 + 0.5 * library.tanh(0.5 * x))
    return (y * gain).sum(2) + bias + silu @ (weights["mask"] * weights["base_w"]).T
