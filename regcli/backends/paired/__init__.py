"""Backends for paired rows: the NumPy reference, Numba on the CPU and Triton on the GPU."""
