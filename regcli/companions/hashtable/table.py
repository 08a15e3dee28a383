"""The table as callers see it, on any device."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from regcli.backends import device as choice
from regcli.backends.tensors import is_tensor
from regcli.companions.hashtable import columns
from regcli.companions.hashtable.columns import Exchange, column, like, on_host, unsigned
from regcli.companions.hashtable.geometry import MOST_BUCKETS, Geometry, whole
from regcli.companions.hashtable.on_cpu import CpuTable
from regcli.companions.hashtable.on_gpu import GpuTable
from regcli.core.errors import InputError, MachineError
from regcli.core.options import Options
from regcli_kernels.runtime.driver import GpuError

MAX_PROBES = 1024  # without a limit, each miss in a full table would read all of it


class Insertion(NamedTuple):
    """The arrays have a value for each row. One row represents each set of equal keys."""

    indices: Any  # bucket * bucket_size + slot; -1 where the row is inactive or found no room
    inserted: Any  # the representatives of keys that are new
    unique: Any  # the representatives of all keys that are now in the table
    failed: int  # the number of rows that found no room


class HashTable:
    """A set of 32- or 64-bit integers, each with a lasting index below `slots` for use in arrays of values.

    `entries` keys fill at most half of it; or give `capacity`, the number of buckets. `max_probes=None` lets a search
    visit them all. Results are arrays or tensors, as the keys are.
    """

    def __init__(
        self, entries: int | None = None, dtype: Any = np.int64, *, bucket_size: int = 2, capacity: int | None = None,
        max_probes: int | None = MAX_PROBES, seed: int = 0, device: str | choice.Device | None = None,
    ) -> None:  # fmt: skip
        if (entries is None) == (capacity is None):
            raise InputError(
                "give either entries, the number of keys expected, or capacity, the number of buckets"
            )
        if capacity is None:
            width = whole(bucket_size, "bucket_size", 1, 32)
            buckets = -(-2 * whole(entries, "entries", 0, MOST_BUCKETS * width // 2) // width)
            capacity = 1 << max(buckets - 1, 0).bit_length()
        shape = Geometry.checked(capacity, bucket_size, max_probes, seed)
        self.capacity, self.bucket_size, self.max_probes, self.slots = *shape[:3], shape.slots
        self.dtype, self._size = _key_type(dtype), 0

        def build(place: choice.Device) -> tuple[choice.Device, CpuTable | GpuTable]:
            if place.gpu:
                return place, GpuTable(place.gpu, shape)
            return place, CpuTable(shape, self.dtype.itemsize, place.compiled)

        if isinstance(device, choice.Device):
            self._place, self._store = build(device)
        else:
            request, large = (
                choice.Request.parse(Options(device=device).device),
                self.slots > 2 * choice.LARGE_ROWS,
            )
            self._place, self._store = choice.run(
                build, request, large, lambda _: None, warnings.warn
            )
        self.device, self._reports_failures = (
            self._place.name,
            not isinstance(device, choice.Device),
        )

    def __len__(self) -> int:
        return self._size

    @property
    def load(self) -> float:
        return self._size / self.slots

    def insert(self, keys: Any, active: Any = None, cost: Any = None) -> Insertion:
        """Add the active keys. Among equal ones the row of lowest `cost`, and then the first, is the representative."""
        given = column(keys, "keys", "iu")
        keys = self._keys(given)
        active = (
            None
            if active is None
            else like(keys, self._beside(column(active, "active", "b", len(keys))))
        )
        order = (
            None
            if cost is None
            else like(keys, self._by_cost(column(cost, "cost", "iuf", len(keys))))
        )
        if order is not None:
            keys, active = keys[order], None if active is None else active[order]
        arrays, new, failed = self._insert(keys, active)
        self._size += new
        if order is not None:
            back = order.argsort()
            arrays = [array[back] for array in arrays]
        indices, inserted, unique = (like(given, array) for array in arrays)
        return Insertion(indices, inserted, unique, failed)

    def lookup(self, keys: Any) -> Any:
        """Each key's index, or -1 where it is absent."""
        keys = column(keys, "keys", "iu")
        if columns.dtype_of(keys) == self.dtype:
            return self._find(keys, probes=False)
        values = on_host(keys)
        index = self._find(values.astype(self.dtype), probes=False)
        return like(keys, np.where(columns.representable(values, self.dtype), index, -1))

    def probe_lengths(self, keys: Any) -> Any:
        """How many buckets the lookup of each key visits."""
        return self._find(column(keys, "keys", "iu"), probes=True)

    def _is_here(self, values: Any) -> bool:
        return is_tensor(values) and values.is_cuda and str(values.device) == self.device

    def _beside(self, values: Any) -> Any:
        return values if self._is_here(values) else np.array(on_host(values), order="C")

    def _keys(self, keys: Any) -> Any:
        """The keys' bits: a signed tensor on the table's GPU, since torch cannot index unsigned ones, or an array."""
        if self._is_here(keys) and columns.dtype_of(keys) == self.dtype:
            import torch

            return keys.view(torch.int64 if self.dtype.itemsize == 8 else torch.int32)
        return columns.converted(on_host(keys), "keys", self.dtype).view(f"u{self.dtype.itemsize}")

    def _by_cost(self, cost: Any) -> Any:
        cost = self._beside(cost)
        if (cost != cost).any():
            raise InputError(
                "cost: it holds NaN, which has no order; replace it, with infinity for example"
            )
        return cost.argsort(stable=True)

    @contextmanager
    def _exchange(self, keys: Any) -> Iterator[Exchange]:
        assert self._place.gpu
        exchange = Exchange(self._place.gpu, keys if is_tensor(keys) else None)
        try:
            with exchange.device:
                yield exchange
        except GpuError as error:
            if not self._reports_failures:  # whoever chose the place may fall back to the CPU
                raise
            raise MachineError(
                f"cannot use the GPU: {error}; see `regcli doctor`, or use device='cpu'"
            ) from error

    def _insert(self, keys: Any, active: Any) -> tuple[list[Any], int, int]:
        if isinstance(self._store, GpuTable):
            with self._exchange(keys) as exchange:
                out = [exchange.empty(len(keys), dtype) for dtype in ("int64", "bool", "bool")]
                mask = None if active is None else exchange.send(active)
                new, failed = self._store.insert(
                    exchange.device, unsigned(exchange.send(keys)), mask, *out
                )
                return [exchange.receive(array) for array in out], new, failed
        rows = slice(None) if active is None else active
        index, inserted, unique = (np.full(len(keys), idle) for idle in (-1, False, False))
        index[rows], inserted[rows], unique[rows] = self._store.insert(keys[rows])
        return (
            [index, inserted, unique],
            int(np.count_nonzero(inserted)),
            int(np.count_nonzero(index[rows] < 0)),
        )

    def _find(self, given: Any, probes: bool) -> Any:
        keys = self._keys(given)
        if isinstance(self._store, CpuTable):
            return like(given, self._store.find(keys)[probes])
        with self._exchange(keys) as exchange:
            out = exchange.empty(len(keys), "int64")
            self._store.find(exchange.device, unsigned(exchange.send(keys)), out, probes)
            return like(given, exchange.receive(out))


def _key_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        chosen = np.dtype(
            str(dtype)[6:] if str(dtype).startswith("torch.") else dtype
        ).newbyteorder("=")
    except TypeError:
        chosen = np.dtype(object)
    if chosen.kind not in "iu" or chosen.itemsize < 4:
        raise InputError(f"dtype cannot be {dtype}; choose from int32, uint32, int64, uint64")
    return chosen
