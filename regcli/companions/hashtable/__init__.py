"""A bucketed hash table of integer keys, and xtructure's slot reservation. See docs/hash.md."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from regcli.backends.device import LARGE_ROWS, Device
from regcli.backends.tensors import is_tensor, stays_on_gpu
from regcli.companions import dispatch
from regcli.companions.hashtable import cpu, gpu, inputs
from regcli.companions.hashtable.cpu import CpuTable
from regcli.companions.hashtable.gpu import GpuTable, Transfer, unsigned
from regcli.companions.hashtable.inputs import (
    BOOLEANS,
    INTEGERS,
    REALS,
    Geometry,
    column,
    dtype_of,
    like,
    on_host,
)
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli_kernels.runtime.driver import GpuError

__all__ = ["HashTable", "Insertion", "Reservation", "reserve_slots"]

MAX_PROBES = 1024  # without a limit, each miss in a full table would read all of it
# NumPy makes one round per probe, and finding the last free slots can take a probe of every bucket.
# So with a probe limit above this, a reservation that nearly fills the table counts as a large job.
_MAX_NUMPY_ROUNDS = 4096


class Insertion(NamedTuple):
    """The arrays have a value for each row. One row represents each set of equal keys."""

    indices: Any  # bucket * bucket_size + slot; -1 where the row is inactive or found no room
    inserted: Any  # the representatives of keys that are new
    unique: Any  # the representatives of all keys that are now in the table
    failed: int  # the number of rows that found no room


class HashTable:
    """A set of 32- or 64-bit integers, each with a lasting index below `slots` for its values.

    `entries` keys fill at most half of it; or give `capacity`, the number of buckets.
    `max_probes=None` lets a search visit them all. Results are arrays or tensors, as the keys are.
    """

    def __init__(
        self,
        entries: int | None = None,
        dtype: Any = np.int64,
        *,
        bucket_size: int = 2,
        capacity: int | None = None,
        max_probes: int | None = MAX_PROBES,
        seed: int = 0,
        device: str | Device | None = None,
    ) -> None:
        if (entries is None) == (capacity is None):
            raise InputError(
                "give either entries, the number of keys expected, "
                "or capacity, the number of buckets"
            )
        if capacity is None:
            capacity = inputs.capacity_for(entries, bucket_size)
        geometry = Geometry.checked(capacity, bucket_size, max_probes, seed)
        self.capacity = geometry.capacity
        self.bucket_size = geometry.bucket_size
        self.max_probes = geometry.max_probes
        self.slots = geometry.slots
        self.dtype = inputs.key_type(dtype)
        self._size = 0

        def build(device: Device) -> tuple[Device, CpuTable | GpuTable]:
            if device.gpu:
                return device, GpuTable(device.gpu, geometry)
            return device, CpuTable(geometry, self.dtype.itemsize, device.compiled)

        # A caller who opened the device gets its GpuError unchanged, and may fall back to the CPU.
        self._caller_opened_device = isinstance(device, Device)
        if isinstance(device, Device):
            self._device, self._store = build(device)
        else:
            large = self.slots > 2 * LARGE_ROWS
            self._device, self._store = dispatch.run(build, dispatch.request(device), large)
        self.device = self._device.name

    def __len__(self) -> int:
        return self._size

    @property
    def load(self) -> float:
        return self._size / self.slots

    def insert(self, keys: Any, active: Any = None, cost: Any = None) -> Insertion:
        """Add the active keys.

        Among equal keys, the representative is the row of lowest `cost`, and then the first.
        """
        given = column(keys, "keys", INTEGERS)
        keys = self._key_bits(given)
        if active is not None:
            active = like(keys, self._local(column(active, "active", BOOLEANS, len(keys))))
        order = None
        if cost is not None:
            order = like(keys, self._order_by(column(cost, "cost", REALS, len(keys))))
            keys = keys[order]
            active = None if active is None else active[order]

        arrays, new, failed = self._insert(keys, active)
        self._size += new
        if order is not None:
            inverse = order.argsort()
            arrays = [array[inverse] for array in arrays]
        indices, inserted, unique = (like(given, array) for array in arrays)
        return Insertion(indices, inserted, unique, failed)

    def lookup(self, keys: Any) -> Any:
        """Each key's index, or -1 where it is absent."""
        keys = column(keys, "keys", INTEGERS)
        if dtype_of(keys) == self.dtype:
            return self._find(keys, probes=False)
        values = on_host(keys)
        index = self._find(values.astype(self.dtype), probes=False)
        return like(keys, np.where(inputs.representable(values, self.dtype), index, -1))

    def probe_lengths(self, keys: Any) -> Any:
        """How many buckets the lookup of each key visits."""
        return self._find(column(keys, "keys", INTEGERS), probes=True)

    def _is_on_own_gpu(self, values: Any) -> bool:
        return is_tensor(values) and values.is_cuda and str(values.device) == self.device

    def _local(self, values: Any) -> Any:
        """A tensor on the table's GPU as it is, and anything else as a NumPy array."""
        return values if self._is_on_own_gpu(values) else np.array(on_host(values), order="C")

    def _key_bits(self, keys: Any) -> Any:
        """An unsigned array, or a tensor on the table's GPU.

        The tensor is signed, because torch cannot index unsigned ones.
        """
        if self._is_on_own_gpu(keys) and dtype_of(keys) == self.dtype:
            import torch

            return keys.view(torch.int64 if self.dtype.itemsize == 8 else torch.int32)
        return inputs.converted(on_host(keys), "keys", self.dtype).view(f"u{self.dtype.itemsize}")

    def _order_by(self, cost: Any) -> Any:
        cost = self._local(cost)
        if (cost != cost).any():
            raise InputError(
                "cost: it holds NaN, which has no order; replace it, with infinity for example"
            )
        return cost.argsort(stable=True) if is_tensor(cost) else cost.argsort(kind="stable")

    @contextmanager
    def _transfer(self, keys: Any) -> Iterator[Transfer]:
        assert self._device.gpu
        transfer = Transfer(self._device.gpu, keys if is_tensor(keys) else None)
        try:
            with transfer.device:
                yield transfer
        except GpuError as error:
            if self._caller_opened_device:
                raise
            raise dispatch.gpu_failure(error) from error

    def _insert(self, keys: Any, active: Any) -> tuple[list[Any], int, int]:
        """The three arrays of an `Insertion`, and the numbers of new keys and of failed rows."""
        if isinstance(self._store, GpuTable):
            with self._transfer(keys) as transfer:
                out = [transfer.empty(len(keys), dtype) for dtype in ("int64", "bool", "bool")]
                mask = None if active is None else transfer.send(active)
                bits = unsigned(transfer.send(keys))
                new, failed = self._store.insert(transfer.device, bits, mask, *out)
                return [transfer.receive(array) for array in out], new, failed
        rows = slice(None) if active is None else active
        index = np.full(len(keys), -1)
        inserted = np.zeros(len(keys), bool)
        unique = np.zeros(len(keys), bool)
        index[rows], inserted[rows], unique[rows] = self._store.insert(keys[rows])
        new = int(np.count_nonzero(inserted))
        failed = int(np.count_nonzero(index[rows] < 0))
        return [index, inserted, unique], new, failed

    def _find(self, given: Any, probes: bool) -> Any:
        keys = self._key_bits(given)
        if isinstance(self._store, CpuTable):
            index, probe_lengths = self._store.find(keys)
            return like(given, probe_lengths if probes else index)
        with self._transfer(keys) as transfer:
            out = transfer.empty(len(keys), "int64")
            self._store.find(transfer.device, unsigned(transfer.send(keys)), out, probes)
            return like(given, transfer.receive(out))


class Reservation(NamedTuple):
    occ: Any
    bucket: Any
    slot: Any
    inserted: Any


def reserve_slots(
    occ: Any,
    start: Any,
    step: Any,
    active: Any = None,
    *,
    bucket_size: int,
    capacity: int | None = None,
    max_probes: int | None = None,
    device: str | None = None,
) -> Reservation:
    """Give each active request the lowest free slot in the first bucket that has one.

    A request visits the buckets `start + p * step`. `occ` has a 32-bit word for each bucket, with a
    bit set for each taken slot, and is left unchanged. The results are arrays or tensors, as `occ`
    is.
    """
    occ = column(occ, "occ", INTEGERS)
    start = column(start, "start", INTEGERS)
    step = column(step, "step", INTEGERS, len(start))
    if active is not None:
        active = column(active, "active", BOOLEANS, len(start))
    if dtype_of(occ).itemsize != 4:
        raise InputError(
            f"occ: expected uint32 or int32 words, and got {occ.dtype}; convert the array first"
        )
    geometry = Geometry.checked(len(occ) if capacity is None else capacity, bucket_size, max_probes)
    if geometry.capacity != len(occ):
        raise InputError(
            f"occ: it has {len(occ)} words, and capacity is {capacity}; "
            "give one word for each bucket"
        )
    request = dispatch.request(device, occ)

    def job(device: Device) -> Reservation:
        if device.gpu and stays_on_gpu(occ, request):
            transfer = Transfer(device.gpu, occ)
            return _reserve_on_gpu(transfer, geometry, occ.clone(), start, step, active)
        arrays = reserve_on(device, geometry, occ, start, step, active)
        return Reservation(*(like(occ, array) for array in arrays))

    large = max(len(start), len(occ)) >= LARGE_ROWS
    if not large and request.kind in ("auto", "cpu") and geometry.max_probes > _MAX_NUMPY_ROUNDS:
        free = cpu.free_slots(on_host(occ).astype(np.uint32), geometry.bucket_size).sum()
        large = len(start) > 0.99 * free
    return dispatch.run(job, request, large)


def reserve_on(
    device: Device, geometry: Geometry, occ: Any, start: Any, step: Any, active: Any
) -> Reservation:
    """Reserve on an open device. The results are NumPy arrays."""
    occ = inputs.converted(on_host(occ), "occ", dtype_of(occ).newbyteorder("=")).copy()
    start, step = on_host(start), on_host(step)
    rows = _active_rows(active, len(start))
    inputs.check_requests(geometry, start, step, rows)
    if device.gpu:
        start, step = start.astype(np.uint32), step.astype(np.uint32)
        return _reserve_on_gpu(Transfer(device.gpu), geometry, occ, start, step, active)
    bucket = start.astype(np.int32)
    slot = np.full(len(start), -1, np.int32)
    start = start[rows].astype(np.int64)
    step = step[rows].astype(np.int64) & (geometry.capacity - 1)
    words = occ.view(np.uint32)
    bucket[rows], slot[rows] = cpu.reserve(words, start, step, geometry, device.compiled)
    return Reservation(occ, bucket, np.maximum(slot, 0), slot >= 0)


def _reserve_on_gpu(
    transfer: Transfer, geometry: Geometry, occ: Any, start: Any, step: Any, active: Any
) -> Reservation:
    words = transfer.send(occ)
    mask = None if active is None else transfer.send(active)
    out = [transfer.empty(len(start), dtype) for dtype in ("int32", "int32", "bool")]
    requests = (transfer.send(start), transfer.send(step), mask)
    if not gpu.reserve(transfer.device, geometry, unsigned(words), *requests, *out):
        # The kernel met an invalid request. The check on the host names it.
        rows = _active_rows(active, len(start))
        inputs.check_requests(geometry, on_host(start), on_host(step), rows)
    return Reservation(*map(transfer.receive, (words, *out)))


def _active_rows(active: Any, count: int) -> Array:
    return np.ones(count, bool) if active is None else on_host(active)
