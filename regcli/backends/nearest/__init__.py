"""Exact nearest points at any distance, in float64: one k-d tree, in Numba and in Triton."""
