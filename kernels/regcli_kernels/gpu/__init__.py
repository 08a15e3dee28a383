"""Triton kernels.

`KernelDevice.launch("pairs.accumulate", ...)` runs `accumulate_kernel` of `pairs.py`. A program is
Triton's word for a CUDA thread block, and a lane is one element of its blocks of values.
"""
