"""The maximum-likelihood loss of X-ray amplitudes, on arrays and tensors. See docs/ml-loss.md."""

from __future__ import annotations

import math
from typing import Any

from regcli.backends.device import Device
from regcli.backends.tensors import is_tensor
from regcli.companions import dispatch
from regcli.companions.dispatch import tensor_module, works_in_place
from regcli.companions.xray import cpu, gpu
from regcli.companions.xray.inputs import Evaluation, Terms, gather, host_terms, why_not_finite
from regcli.core.errors import InputError
from regcli.core.stages import Listener

__all__ = ["Evaluation", "evaluate", "loss"]

LARGE_ROWS = 10_000_000  # NumPy does this many in about the time that CUDA needs to start


def evaluate(
    fo: Any,
    fc: Any,
    sigma: Any = None,
    centric: Any = None,
    mask: Any = None,
    *,
    alpha: Any = None,
    beta: Any = None,
    epsilon: Any = None,
    gradient: bool = True,
    losses: bool = False,
    check: bool = True,
    device: str | None = None,
) -> Evaluation:
    """The total over `mask` and, from the same pass, its `gradient` in fc and each row's `losses`.

    `fo` and `fc` have shape (N,); every other input has that shape or is one number. The variance
    is sigma squared; or, with `beta`, epsilon times beta plus twice sigma squared (once if
    centric). The result holds tensors if `fc` is one, outside autograd.

    A missing or impossible value inside the mask raises `InputError`. With `check=False` it makes
    the total NaN or infinite instead, and a call on CUDA tensors does not wait for the GPU.
    """
    terms = gather(fo, fc, sigma, centric, mask, alpha, beta, epsilon)
    if is_tensor(fc) and works_in_place(fc, device):
        return tensor_module(__name__).evaluate(terms, gradient, losses, check)
    return _through_host(terms, gradient, losses, check, device)


def loss(
    fo: Any,
    fc: Any,
    sigma: Any = None,
    centric: Any = None,
    mask: Any = None,
    *,
    alpha: Any = None,
    beta: Any = None,
    epsilon: Any = None,
    check: bool = True,
    device: str | None = None,
) -> Any:
    """The total alone, for `evaluate`'s inputs: a float, or a tensor differentiable in `fc`.

    Where a CUDA `fc` requires a gradient, the call does not wait for the GPU: a bad value inside
    the mask makes the total NaN or infinite, and the backward pass raises the `InputError`.
    """
    terms = gather(fo, fc, sigma, centric, mask, alpha, beta, epsilon)
    if not is_tensor(fc):
        return _through_host(terms, False, False, check, device).total
    if works_in_place(fc, device):
        return tensor_module(__name__).loss(terms, check, None)
    return tensor_module(__name__).loss(
        terms, check, lambda gradient: _through_host(terms, gradient, False, check, device)
    )


def _through_host(
    terms: Terms, gradient: bool, losses: bool, check: bool, device: str | None
) -> Evaluation:
    """Evaluate as NumPy arrays. If fc is a tensor, the results become tensors beside it."""
    if not is_tensor(terms.fc) and is_tensor(terms.fo) and terms.fo.is_cuda:
        raise InputError(
            f"fc: expected a tensor on {terms.fo.device} as fo is, "
            f"and got {type(terms.fc).__name__}"
        )
    result, _ = evaluate_arrays(terms, gradient, losses, check, device)
    if is_tensor(terms.fc):
        return tensor_module(__name__).from_arrays(result, terms.fc.device)
    return result


def evaluate_arrays(
    terms: Terms,
    gradient: bool,
    losses: bool,
    check: bool,
    device: str | None,
    tell: Listener = dispatch.silent,
    warn: Listener | None = None,
) -> tuple[Evaluation, str]:
    """The result in NumPy arrays, and the name of the device that computed it."""
    terms = host_terms(terms)

    def job(device: Device) -> tuple[Evaluation, str]:
        if device.gpu:
            return gpu.evaluate(device.gpu, terms, gradient, losses), device.name
        return cpu.evaluate(terms, gradient, losses), device.name

    large = len(terms.fo) >= LARGE_ROWS
    result, device_name = dispatch.run(job, dispatch.request(device), large, tell, warn)
    if check and not math.isfinite(result.total):
        raise why_not_finite(terms)
    return result, device_name
