"""Whole jobs, each a list of stages."""
