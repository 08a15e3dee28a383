"""Torch's current GPU and stream, for calls so short that the public way to them takes as long as their launch."""

import functools
from typing import Any

import torch

from regcli_kernels.runtime.gpu import Gpu

current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
_gpu_on = functools.lru_cache(64)(Gpu)


def gpu_of(tensor: Any) -> Gpu:
    """The GPU of a CUDA tensor, working in torch's current stream."""
    ordinal = tensor.get_device()
    return _gpu_on(ordinal, current_stream(ordinal))
