"""regcli's kernels and the launcher that runs them.

`gpu/` holds the Triton source, and is imported only to compile or interpret it. `cpu/` holds the
Numba loops. Files of the same name in the two compute the same thing. `layout` has the constants
that they share. `runtime/` compiles, caches and launches both kinds; with a warm cache it imports
neither torch nor Triton.
"""
