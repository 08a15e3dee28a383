"""Torch's current CUDA stream, for calls so short that the public way to it takes as long as their launch."""

import functools

import torch

from regcli_kernels.gpu import Gpu

current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
gpu_on = functools.lru_cache(64)(Gpu)  # of an ordinal and a stream
