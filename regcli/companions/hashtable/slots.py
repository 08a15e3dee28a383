"""Reserving slots in buckets, without keys."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np

from regcli.backends import device as choice
from regcli.backends import tensors
from regcli.companions.hashtable import on_cpu, on_gpu
from regcli.companions.hashtable.columns import (
    Exchange,
    column,
    converted,
    dtype_of,
    like,
    on_host,
    unsigned,
)
from regcli.companions.hashtable.geometry import Geometry
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.options import Options

_MANY_ROUNDS = (
    4096  # NumPy makes a round for each probe, and the last free slots take a circuit to find
)


class Reservation(NamedTuple):
    occ: Any
    bucket: Any
    slot: Any
    inserted: Any


def reserve_slots(
    occ: Any, start: Any, step: Any, active: Any = None, *, bucket_size: int, capacity: int | None = None,
    max_probes: int | None = None, device: str | None = None,
) -> Reservation:  # fmt: skip
    """Give each active request the lowest free slot in the first of the buckets `start + p * step` that has one.

    `occ` has a 32-bit word for each bucket, with a bit set for each taken slot, and is left unchanged. The results
    are arrays or tensors, as `occ` is.
    """
    occ, start = column(occ, "occ", "iu"), column(start, "start", "iu")
    step = column(step, "step", "iu", len(start))
    active = None if active is None else column(active, "active", "b", len(start))
    if dtype_of(occ).itemsize != 4:
        raise InputError(
            f"occ: expected uint32 or int32 words, and got {occ.dtype}; convert the array first"
        )
    shape = Geometry.checked(len(occ) if capacity is None else capacity, bucket_size, max_probes)
    if shape.capacity != len(occ):
        raise InputError(
            f"occ: it has {len(occ)} words, and capacity is {capacity}; give one word for each bucket"
        )
    request = tensors.follow_tensors(choice.Request.parse(Options(device=device).device), occ)

    def job(place: choice.Device) -> Reservation:
        if place.gpu and tensors.stays_on_gpu(occ, request):
            return _on_device(Exchange(place.gpu, occ), shape, occ.clone(), start, step, active)
        return Reservation(
            *(like(occ, part) for part in reserve_at(place, shape, occ, start, step, active))
        )

    large = max(len(start), len(occ)) >= choice.LARGE_ROWS
    if not large and request.kind in ("auto", "cpu") and shape.limit > _MANY_ROUNDS:
        large = (
            len(start) > 0.99 * on_cpu.free_slots(on_host(occ).astype(np.uint32), shape.width).sum()
        )
    return choice.run(job, request, large, lambda _: None, warnings.warn)


def reserve_at(
    place: choice.Device, shape: Geometry, occ: Any, start: Any, step: Any, active: Any
) -> Reservation:
    """With the results in NumPy arrays."""
    words = converted(on_host(occ), "occ", dtype_of(occ).newbyteorder("=")).copy()
    start, step = on_host(start), on_host(step)
    rows = _valid_rows(shape, start, step, active)
    if place.gpu:
        return _on_device(
            Exchange(place.gpu), shape, words, start.astype("u4"), step.astype("u4"), active
        )
    bucket, slot = start.astype(np.int32), np.full(len(start), -1, np.int32)
    requests = start[rows].astype(np.int64), step[rows].astype(np.int64) & shape.capacity - 1
    bucket[rows], slot[rows] = on_cpu.reserve(
        words.view(np.uint32), *requests, shape, place.compiled
    )
    return Reservation(words, bucket, np.maximum(slot, 0), slot >= 0)


def _on_device(
    exchange: Exchange, shape: Geometry, occ: Any, start: Any, step: Any, active: Any
) -> Reservation:
    words, mask = exchange.send(occ), None if active is None else exchange.send(active)
    out = [exchange.empty(len(start), dtype) for dtype in ("int32", "int32", "bool")]
    if not on_gpu.reserve(
        exchange.device,
        shape,
        unsigned(words),
        exchange.send(start),
        exchange.send(step),
        mask,
        *out,
    ):
        _valid_rows(shape, on_host(start), on_host(step), active)
    return Reservation(*map(exchange.receive, (words, *out)))


def _valid_rows(shape: Geometry, start: Array, step: Array, active: Any) -> Array:
    """The mask of the active requests, if all of them are valid."""
    rows = np.ones(len(start), bool) if active is None else on_host(active)
    if (wrong := rows & ((start < 0) | (start >= shape.capacity))).any():
        row = wrong.argmax()
        raise InputError(
            f"start: row {row} is {start[row]}, outside the {shape.capacity} buckets; reduce it modulo that"
        )
    if (wrong := rows & (step & 1 == 0)).any():
        row = wrong.argmax()
        raise InputError(
            f"step: row {row} is {step[row]}, and an even step misses buckets; make it odd with `step | 1`"
        )
    return rows
