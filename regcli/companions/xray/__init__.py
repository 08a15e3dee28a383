"""The maximum-likelihood loss of X-ray amplitudes, on NumPy arrays and torch tensors. See docs/ml-loss.md."""

from __future__ import annotations

import functools
from typing import Any

from regcli.backends.tensors import is_tensor
from regcli.companions.xray import host
from regcli.companions.xray.terms import Evaluation, Terms, gather
from regcli.core.errors import InputError

__all__ = ["Evaluation", "evaluate", "loss"]


def evaluate(
    fo: Any, fc: Any, sigma: Any = None, centric: Any = None, mask: Any = None, *,
    alpha: Any = None, beta: Any = None, epsilon: Any = None,
    gradient: bool = True, losses: bool = False, check: bool = True, device: str | None = None,
) -> Evaluation:  # fmt: skip
    """The total over `mask` and, from the same pass, its `gradient` in fc and the `losses` of each reflection.

    `fo` and `fc` have shape (N,); every other input has that shape or is one number. The variance is sigma squared;
    or, with `beta`, epsilon times beta plus twice sigma squared (once if centric). The result holds tensors if `fc`
    is one, outside autograd.

    A missing or impossible value inside the mask raises `InputError`. With `check=False` it makes the total NaN or
    infinite instead, and a call on CUDA tensors does not wait for the GPU.
    """
    terms = gather(fo, fc, sigma, centric, mask, alpha, beta, epsilon)
    return (_tensors().evaluate if is_tensor(fc) else _on_host)(
        terms, gradient, losses, check, device
    )


def loss(
    fo: Any, fc: Any, sigma: Any = None, centric: Any = None, mask: Any = None, *,
    alpha: Any = None, beta: Any = None, epsilon: Any = None, check: bool = True, device: str | None = None,
) -> Any:  # fmt: skip
    """The total alone, for `evaluate`'s inputs: a float, or a tensor that autograd can differentiate in `fc`.

    Where a CUDA `fc` requires a gradient, the call does not wait for the GPU: a bad value inside the mask makes the
    total NaN or infinite, and the backward pass raises the `InputError`.
    """
    terms = gather(fo, fc, sigma, centric, mask, alpha, beta, epsilon)
    if is_tensor(fc):
        return _tensors().loss(terms, check, device)
    return _on_host(terms, False, False, check, device).total


@functools.cache
def _tensors() -> Any:
    from regcli.companions.xray import tensors

    return tensors


def _on_host(
    terms: Terms, gradient: bool, losses: bool, check: bool, device: str | None
) -> Evaluation:
    if is_tensor(terms.fo) and terms.fo.is_cuda:
        raise InputError(
            f"fc: expected a tensor on {terms.fo.device} as fo is, and got {type(terms.fc).__name__}"
        )
    return host.evaluate(terms, gradient, losses, check, device)[0]
