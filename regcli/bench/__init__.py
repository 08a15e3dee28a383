"""Benchmarks, each beside its peers and its physical limit. docs/benchmarks.md has the method and the figures."""
