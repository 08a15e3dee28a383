"""Backends for clouds without pairs: Numba on the CPU and Triton on the GPU."""
