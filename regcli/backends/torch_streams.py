"""Torch's current GPU and stream.

Torch's public functions for them take as long as a short kernel's launch, so its private ones are
used where they exist.
"""

import functools
from typing import Any

import torch

from regcli_kernels.runtime.gpu import Gpu


def _public_current_stream(ordinal: int) -> int:
    return torch.cuda.current_stream(ordinal).cuda_stream


current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)
_gpu_on = functools.lru_cache(64)(Gpu)


def gpu_of(tensor: Any) -> Gpu:
    """The GPU of a CUDA tensor, working in torch's current stream."""
    ordinal = tensor.get_device()
    return _gpu_on(ordinal, current_stream(ordinal))
