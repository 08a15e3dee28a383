"""Triton kernels. `KernelDevice.launch("moments.accumulate", ...)` runs `accumulate_kernel` of `moments.py`."""
