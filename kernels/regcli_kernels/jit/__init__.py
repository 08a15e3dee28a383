"""Triton kernels. `Device.launch("moments.accumulate", ...)` runs `accumulate_kernel` of `moments.py`."""
