"""Small jobs that compile the kernels which the companions use with their default settings.

QKAN has no warm-up, because its kernels depend on the shape of the layer.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from regcli.companions import xray
from regcli.companions.hashtable import HashTable, reserve_slots
from regcli.companions.spline import Splines
from regcli.jobs.warm_up import Jobs


def jobs(device: str) -> Jobs:
    warm_ups: Jobs = {"slot reservation": partial(_slots, device)}
    for bits in (32, 64):
        warm_ups[f"{bits}-bit hash table"] = partial(_table, device, bits)
        warm_ups[f"{bits}-bit splines"] = partial(_splines, device, bits)
        warm_ups[f"{bits}-bit X-ray loss"] = partial(_loss, device, bits)
    return warm_ups


def _slots(device: str) -> None:
    occupancy = np.zeros(8, np.uint32)
    reserve_slots(occupancy, np.arange(8), np.ones(8, int), bucket_size=2, device=device)


def _table(device: str, bits: int) -> None:
    keys = np.arange(8, dtype=f"int{bits}")
    table = HashTable(8, keys.dtype, device=device)
    table.insert(keys)
    table.probe_lengths(keys)
    table.lookup(keys)


def _splines(device: str, bits: int) -> None:
    knots = np.arange(16, dtype=f"float{bits}")
    splines = Splines(knots, np.ones((2, 15, 4), knots.dtype), device=device)
    for queries in (1, 64):  # the GPU has one kernel for few queries per spline, and one for many
        splines(np.ones((2, queries), knots.dtype))


def _loss(device: str, bits: int) -> None:
    ones = np.ones(8, f"float{bits}")
    centric = np.zeros(8, bool)
    mask = np.ones(8, bool)
    for gradient in (False, True):  # the command without -o, and with it
        xray.evaluate(
            ones, ones, ones, centric, mask, gradient=gradient, losses=True, device=device
        )
