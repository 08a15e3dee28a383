"""regcli's kernels and the launcher that runs them.

`gpu/` holds the Triton source, one operation to a file, and is imported only to compile or interpret it.
`cpu/` holds the Numba loops. The launcher around them imports neither torch nor triton.
"""
