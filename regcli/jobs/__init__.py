"""Whole jobs. A job's folder holds its run, its own algorithms, its files and its report."""
