"""Slot reservation beside xtructure's, and whole inserts and lookups.

Every row is the wall-clock time of a call and the wait for its end, on data that is already in the device's memory.
The error is the share of rows with a wrong answer. Bytes are the least that must move; on a GPU, a key at a random
place costs a whole sector.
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
from regcli.companions.hashtable import HashTable, reserve_slots
from regcli.companions.hashtable.gpu import GpuTable
from regcli.companions.hashtable.inputs import Geometry
from regcli.core.arrays import Array
from regcli_kernels.runtime.gpu import Gpu

REQUESTS, KEYS, CPU_KEYS = 1 << 23, 100_000_000, 1_500_000
WIDTH, SECTOR = 8, 32


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or (KEYS if bench.gpu else CPU_KEYS)
    rows = _reservation(bench, min(REQUESTS, 1 << count.bit_length() - 1))
    keys = np.arange(count, dtype=np.uint64) * np.uint64(
        0xD1342543DE82EF95
    )  # distinct, since the factor is odd
    for width in (3, 2):  # 100M keys fill buckets of 3 to one half
        shape = Geometry.checked(1 << (-(-2 * count // width) - 1).bit_length(), width, 1024)
        job = f"{count:,} 64-bit keys, buckets of {width}, load {count / shape.slots:.2f}"
        rows += (
            _gpu_table(bench, bench.gpu, job, shape, keys)
            if bench.gpu
            else _cpu_table(bench, job, shape, keys)
        )
    return count, rows


def _shared(index: Array) -> float:
    """The share of rows that have no index of their own."""
    return 1 - np.count_nonzero(np.bincount(index[index >= 0])) / len(index)


def _reservation(bench: Bench, count: int) -> list[Row]:
    job, capacity = f"reserve {count:,} slots, buckets of {WIDTH}, load 0.50", 2 * count // WIDTH
    start, step = np.random.default_rng(0).integers(0, capacity, (2, count), np.uint32)
    arrays = np.zeros(capacity, np.uint32), start, step | 1, np.ones(count, bool)

    def error(result: Any) -> float:
        bucket, slot, inserted = (
            np.asarray(part.cpu() if hasattr(part, "cpu") else part) for part in result[1:]
        )
        return _shared(np.where(inserted, bucket.astype(np.int64) * WIDTH + slot, -1))

    given: Any = arrays
    if bench.gpu:
        import torch

        given = [torch.from_numpy(array).to(bench.device) for array in arrays]
    ours = functools.partial(
        reserve_slots, *given, bucket_size=WIDTH, device=bench.device if bench.gpu else "numba"
    )
    row = bench.time(job, "regcli", ours, error)
    row.bytes_moved = 18 * count + 8 * capacity
    return [row, bench.peer(job, "xtructure", lambda: _xtructure(bench, arrays), error)]


def _xtructure(bench: Bench, arrays: tuple[Array, ...]) -> Callable[[], Any]:
    if not bench.gpu:
        raise RuntimeError("it needs a GPU")
    if not (path := bench.outside("def reserve_slots_triton")):
        raise FileNotFoundError("name the folder of its insert_triton.py with --against")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    package = importlib.machinery.ModuleSpec(
        "_xtructure", None, is_package=True
    )  # for its relative imports
    package.submodule_search_locations = [str(Path(path).parent)]
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    reserve = importlib.import_module(f"{package.name}.{Path(path).stem}").reserve_slots_triton
    given = jax.device_put(arrays, jax.devices()[bench.gpu.card.ordinal])
    return lambda: jax.block_until_ready(
        reserve(*given, bucket_size=WIDTH, capacity=len(arrays[0]))
    )


def _gpu_table(bench: Bench, gpu: Gpu, job: str, shape: Geometry, keys: Array) -> list[Row]:
    count = len(keys)
    if 16 * shape.slots + 18 * count > gpu.card.memory()[0]:
        return [
            Row.not_run(
                f"insert {job}", "regcli", MemoryError("the GPU is too small; lower --points")
            )
        ]
    table, given = GpuTable(gpu, shape), gpu.upload(keys)
    index, inserted, unique = (gpu.empty(count, dtype) for dtype in ("i8", "u1", "u1"))

    def insert() -> int:
        table.clear(gpu)
        return table.insert(gpu, given, None, index, inserted, unique)[0]

    filling = bench.time(
        f"clear, and insert {job}", "regcli", insert, lambda new: abs(1 - new / count)
    )
    due = gpu.download(index)
    gpu.fill_bytes(index, 0xFF)
    find = functools.partial(table.find, gpu, given, index)
    finding = bench.time(
        f"look up {job}", "regcli", find, lambda _: float(np.mean(gpu.download(index) != due))
    )
    filling.bytes_moved, finding.bytes_moved = (
        16 * shape.slots + (18 + 2 * SECTOR) * count,
        (16 + SECTOR) * count,
    )
    return _beside_sorting(bench, keys, filling, finding)


def _cpu_table(bench: Bench, job: str, shape: Geometry, keys: Array) -> list[Row]:
    new = functools.partial(
        HashTable,
        dtype=keys.dtype,
        bucket_size=shape.bucket_size,
        capacity=shape.capacity,
        device="numba",
    )
    table = new()
    due = table.insert(keys).indices
    filling = bench.time(
        f"create, and insert {job}", "regcli", lambda: new().insert(keys).indices, _shared
    )
    finding = bench.time(
        f"look up {job}", "regcli", lambda: table.lookup(keys), lambda at: float(np.mean(at != due))
    )
    filling.bytes_moved, finding.bytes_moved = 34 * len(keys), 28 * len(keys)
    return _beside_sorting(bench, keys, filling, finding)


def _beside_sorting(bench: Bench, keys: Array, filling: Row, finding: Row) -> list[Row]:
    """Without a table, one would number the keys by sorting them, and look them up by bisection."""

    def prepare(looking_up: bool) -> Callable[[], Any]:
        import torch

        given = torch.from_numpy(keys.view(np.int64)).to(bench.device)
        known = given.sort().values if looking_up else None

        def work() -> Any:
            index = (
                torch.searchsorted(known, given)
                if looking_up
                else torch.unique(given, return_inverse=True)[1]
            )
            index[-1].item()  # waits for a GPU
            return index

        return work

    rows = []
    for row, name in ((filling, "torch.unique"), (finding, "torch.searchsorted")):
        peer = bench.peer(
            row.job,
            name,
            functools.partial(prepare, row is finding),
            lambda at: _shared(at.cpu().numpy()),
        )
        rows += [_with_rate(row, len(keys)), peer]
    return rows


def _with_rate(row: Row, count: int) -> Row:
    row.note = f"{count / np.median(row.seconds) / 1e6:,.0f} M keys/s"
    return row
