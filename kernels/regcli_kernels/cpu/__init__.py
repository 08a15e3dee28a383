"""Loops that Numba compiles.

Each works on one block of rows and releases the GIL, so that threads can share a job. Many indices
are cast to uint64: a signed one needs a test for a negative value, which stops vectorisation.
"""
