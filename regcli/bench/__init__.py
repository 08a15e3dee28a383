"""Benchmarks, each beside its peers and its physical limit.

docs/benchmarks.md has the method and the figures. The CLI imports this file to build `--help`.
"""

# Each name has a module here, whose `run(bench)` returns its size in points and its rows.
NAMES = ("align", "icp", "global", "compare", "io", "batch", "spline", "ml-loss", "hash", "qkan")
