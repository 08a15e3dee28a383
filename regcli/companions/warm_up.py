"""Small jobs that use the compiled forms that the companions need with their default settings.

QKAN has none: its kernels depend on the shape of the layer.
"""

from __future__ import annotations

import functools

import numpy as np

from regcli.companions import xray
from regcli.companions.hashtable import HashTable, reserve_slots
from regcli.companions.spline import Splines
from regcli.jobs.warm_up import Jobs


def jobs(device: str) -> Jobs:
    found: Jobs = {"slot reservation": functools.partial(_slots, device)}
    for bits in (32, 64):
        for title, job in (("hash table", _table), ("splines", _splines), ("X-ray loss", _loss)):
            found[f"{bits}-bit {title}"] = functools.partial(job, device, bits)
    return found


def _slots(device: str) -> None:
    reserve_slots(
        np.zeros(8, np.uint32), np.arange(8), np.ones(8, int), bucket_size=2, device=device
    )


def _table(device: str, bits: int) -> None:
    table, keys = HashTable(8, f"int{bits}", device=device), np.arange(8, dtype=f"int{bits}")
    table.insert(keys)
    table.probe_lengths(keys)
    table.lookup(keys)


def _splines(device: str, bits: int) -> None:
    knots = np.arange(16, dtype=f"float{bits}")
    splines = Splines(knots, np.ones((2, 15, 4), knots.dtype), device=device)
    for queries in (1, 64):  # the GPU has one kernel for few queries to a spline, and one for many
        splines(np.ones((2, queries), knots.dtype))


def _loss(device: str, bits: int) -> None:
    ones = np.ones(8, f"float{bits}")
    for gradient in (False, True):  # as the command calls it
        xray.evaluate(
            ones, ones, ones, ones < 0, ones > 0, gradient=gradient, losses=True, device=device
        )
