"""Loops that Numba compiles. Each works on one block of rows and releases the GIL, so that threads can share a job."""
