"""Slot reservation beside xtructure's, and whole inserts and lookups.

Every row is the wall-clock time of a call and the wait for its end, on data that is already in the
device's memory. The error is the share of rows with a wrong answer. Bytes are the least that must
move; on a GPU, a key at a random place costs a whole sector.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from regcli.bench.measure import Bench, Row
from regcli.companions.hashtable import MAX_PROBES, HashTable, reserve_slots
from regcli.companions.hashtable.gpu import GpuTable
from regcli.companions.hashtable.inputs import Geometry, capacity_for, on_host
from regcli.core.arrays import Array
from regcli_kernels.runtime.gpu import Gpu

MAX_REQUESTS = 1 << 23
GPU_KEYS = 100_000_000
CPU_KEYS = 1_500_000
RESERVATION_BUCKET_SIZE = 8
SECTOR = 32  # the least that a GPU reads from memory, in bytes


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or (GPU_KEYS if bench.gpu else CPU_KEYS)
    power_of_two = 1 << (count.bit_length() - 1)
    rows = _reservation(bench, min(MAX_REQUESTS, power_of_two))
    # The keys are distinct, because the factor is odd.
    keys = np.arange(count, dtype=np.uint64) * np.uint64(0xD1342543DE82EF95)
    for bucket_size in (3, 2):  # 100M keys fill buckets of 3 to one half
        geometry = Geometry.checked(capacity_for(count, bucket_size), bucket_size, MAX_PROBES)
        job = f"{count:,} 64-bit keys, buckets of {bucket_size}, load {count / geometry.slots:.2f}"
        if bench.gpu:
            rows += _gpu_table(bench, bench.gpu, job, geometry, keys)
        else:
            rows += _cpu_table(bench, job, geometry, keys)
    return count, rows


def _index_error(index: Array) -> float:
    """The share of rows that have no index of their own."""
    return 1 - np.count_nonzero(np.bincount(index[index >= 0])) / len(index)


def _reservation(bench: Bench, count: int) -> list[Row]:
    bucket_size = RESERVATION_BUCKET_SIZE
    job = f"reserve {count:,} slots, buckets of {bucket_size}, load 0.50"
    capacity = 2 * count // bucket_size
    start, step = np.random.default_rng(0).integers(0, capacity, (2, count), np.uint32)
    arrays = (np.zeros(capacity, np.uint32), start, step | 1, np.ones(count, bool))

    def error(result: Any) -> float:
        bucket, slot, inserted = (np.asarray(on_host(part)) for part in result[1:])
        return _index_error(np.where(inserted, bucket.astype(np.int64) * bucket_size + slot, -1))

    inputs: Any = arrays
    device = "numba"
    if bench.gpu:
        import torch

        device = bench.device
        inputs = [torch.from_numpy(array).to(device) for array in arrays]
    reserve = functools.partial(reserve_slots, *inputs, bucket_size=bucket_size, device=device)
    row = bench.time(job, "regcli", reserve, error)
    row.bytes_moved = 18 * count + 8 * capacity
    return [row, bench.peer(job, "xtructure", lambda: _xtructure(bench, arrays), error)]


def _xtructure(bench: Bench, arrays: tuple[Array, ...]) -> Callable[[], Any]:
    if not bench.gpu:
        raise RuntimeError("it needs a GPU")
    path = bench.outside("def reserve_slots_triton")
    if not path:
        raise FileNotFoundError("name the folder of its insert_triton.py with --against")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    # The file has relative imports, so its folder is loaded as a package.
    package = importlib.machinery.ModuleSpec("_xtructure", None, is_package=True)
    package.submodule_search_locations = [str(Path(path).parent)]
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    reserve = importlib.import_module(f"{package.name}.{Path(path).stem}").reserve_slots_triton
    inputs = jax.device_put(arrays, jax.devices()[bench.gpu.card.ordinal])
    sizes = {"bucket_size": RESERVATION_BUCKET_SIZE, "capacity": len(arrays[0])}
    return lambda: jax.block_until_ready(reserve(*inputs, **sizes))


def _gpu_table(bench: Bench, gpu: Gpu, job: str, geometry: Geometry, keys: Array) -> list[Row]:
    count = len(keys)
    table_bytes = 16 * geometry.slots
    if table_bytes + 18 * count > gpu.card.memory()[0]:
        problem = MemoryError("the GPU is too small; lower --points")
        return [Row.not_run(f"insert {job}", "regcli", problem)]
    table = GpuTable(gpu, geometry)
    device_keys = gpu.upload(keys)
    index, inserted, unique = (gpu.empty(count, dtype) for dtype in ("i8", "u1", "u1"))

    def insert() -> int:
        table.clear(gpu)
        new, _ = table.insert(gpu, device_keys, None, index, inserted, unique)
        return new

    insertion = bench.time(
        f"clear, and insert {job}", "regcli", insert, lambda new: abs(1 - new / count)
    )
    insertion.bytes_moved = table_bytes + (18 + 2 * SECTOR) * count

    expected = gpu.download(index)
    gpu.fill_bytes(index, 0xFF)
    lookup = bench.time(
        f"look up {job}",
        "regcli",
        functools.partial(table.find, gpu, device_keys, index),
        lambda _: float(np.mean(gpu.download(index) != expected)),
    )
    lookup.bytes_moved = (16 + SECTOR) * count
    return _beside_sorting(bench, keys, insertion, lookup)


def _cpu_table(bench: Bench, job: str, geometry: Geometry, keys: Array) -> list[Row]:
    new_table = functools.partial(
        HashTable,
        dtype=keys.dtype,
        bucket_size=geometry.bucket_size,
        capacity=geometry.capacity,
        device="numba",
    )
    table = new_table()
    expected = table.insert(keys).indices
    insertion = bench.time(
        f"create, and insert {job}",
        "regcli",
        lambda: new_table().insert(keys).indices,
        _index_error,
    )
    insertion.bytes_moved = 34 * len(keys)
    lookup = bench.time(
        f"look up {job}",
        "regcli",
        lambda: table.lookup(keys),
        lambda index: float(np.mean(index != expected)),
    )
    lookup.bytes_moved = 28 * len(keys)
    return _beside_sorting(bench, keys, insertion, lookup)


def _beside_sorting(bench: Bench, keys: Array, insertion: Row, lookup: Row) -> list[Row]:
    """Without a table, one would number the keys by sorting them, and look them up by bisection."""

    def prepare(looking_up: bool) -> Callable[[], Any]:
        import torch

        tensor = torch.from_numpy(keys.view(np.int64)).to(bench.device)
        sorted_keys = tensor.sort().values if looking_up else None

        def work() -> Any:
            if looking_up:
                index = torch.searchsorted(sorted_keys, tensor)
            else:
                _, index = torch.unique(tensor, return_inverse=True)
            index[-1].item()  # waits for the GPU
            return index

        return work

    def error(index: Any) -> float:
        return _index_error(index.cpu().numpy())

    rows = []
    for row, peer in ((insertion, "torch.unique"), (lookup, "torch.searchsorted")):
        row.note = f"{len(keys) / np.median(row.seconds) / 1e6:,.0f} M keys/s"
        rows += [row, bench.peer(row.job, peer, functools.partial(prepare, row is lookup), error)]
    return rows
