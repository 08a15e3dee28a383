"""The job of `regcli hash`: keys in, indices and a report out."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from regcli.backends.device import LARGE_ROWS, Device
from regcli.companions import dispatch
from regcli.companions.hashtable import HashTable
from regcli.companions.hashtable.inputs import BOOLEANS, INTEGERS, column
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io import files, npy, npz

Report = dict[str, Any]


def run(
    source: str,
    *,
    lookup: str | None = None,
    active: str | None = None,
    out: str | None = None,
    lookup_out: str | None = None,
    capacity: int | None = None,
    device: str | None = None,
    tell: Listener = dispatch.silent,
    **settings: Any,
) -> Report:
    """The report. Nothing is written if the table fills up.

    The keywords are the command's flags, and `settings` go to `HashTable`.
    """
    if lookup_out is not None and lookup is None:
        raise InputError("--lookup-out writes the answers to --lookup; name the keys to look up")
    if out == lookup_out == "-":
        raise InputError("-o and --lookup-out both need standard output; name a file for one")
    inputs = [path for path in (source, lookup, active) if path is not None]
    files.check_outputs([path for path in (out, lookup_out) if path is not None], inputs)
    request = dispatch.request(device)

    tell("reading")
    keys = _read_column(source, "keys", INTEGERS)
    queries = None if lookup is None else _read_column(lookup, "lookup", INTEGERS)
    mask = None if active is None else _read_column(active, "active", BOOLEANS, len(keys))
    dtype = keys.dtype if keys.dtype.itemsize >= 4 else np.int32
    entries = _count_active(keys, mask) if capacity is None else None

    def job(device: Device) -> tuple[Report, Array, Array | None]:
        table = HashTable(entries, dtype, capacity=capacity, device=device, **settings)
        _warm_up(HashTable(1, dtype, device=device), keys, mask)
        tell("inserting")
        indices, report = _insert(table, keys, mask)
        answers = report["lookup"] = None
        if queries is not None:
            tell("looking up")
            answers, report["lookup"] = _look_up(table, queries)
        report["backend"] = dispatch.backend_name(device)
        report["device"] = device.name
        return report, indices, answers

    rows = len(keys) + (0 if queries is None else len(queries))
    warnings: list[str] = []
    report, indices, answers = dispatch.run(job, request, rows >= LARGE_ROWS, tell, warnings.append)
    for path, array in ((out, indices), (lookup_out, answers)):
        if path is not None and array is not None and not report["failed"]:
            with files.writing(path) as file:
                npy.write_array(file, array)
    return {"schema": 1, **report, "warnings": warnings}


def check_room(report: Report) -> None:
    """Raise the error of a table that filled up. The command prints its report first."""
    if not report["failed"]:
        return
    if report["unique"] <= report["slots"]:
        cause = "the table is full within the probe limit"
        flags = "--max-probes or --capacity"
    else:
        cause = "the table is full"
        flags = "--capacity"
    left_out = report["unique"] - report["stored"]
    raise InputError(
        f"{cause}: {left_out:,} of {report['unique']:,} distinct keys found no room in "
        f"its {report['slots']:,} slots; raise {flags}"
    )


def _read_column(path: str, role: str, kinds: str, rows: int | None = None) -> Array:
    name, key = files.split_key(path)
    with files.about(name):
        data = files.read_bytes(name)
        if data[:2] == b"PK":
            archive = npz.Archive(data)
            values = archive.load(archive.choose(key, (role,), archive.keys))
        elif data[: len(npy.MAGIC)] != npy.MAGIC:
            raise InputError("this is neither NPY nor NPZ; save the array with numpy.save")
        elif key is not None:
            raise InputError(f"an NPY file has no named arrays; leave out ':{key}'")
        else:
            values = npy.parse(data)
        return column(values, role, kinds, rows)


def _count_active(keys: Array, mask: Array | None) -> int:
    return len(keys) if mask is None else int(np.count_nonzero(mask))


def _warm_up(table: HashTable, keys: Array, mask: Array | None) -> None:
    """Load the kernels, so that the reported rates leave that time out."""
    table.insert(keys[:1], None if mask is None else mask[:1])
    table.lookup(keys[:1])


def _insert(table: HashTable, keys: Array, mask: Array | None) -> tuple[Array, Report]:
    began = time.perf_counter()
    insertion = table.insert(keys, mask)
    seconds = time.perf_counter() - began

    failed = insertion.indices < 0
    if mask is not None:
        failed &= mask
    active = _count_active(keys, mask)
    histogram = np.bincount(table.probe_lengths(keys[insertion.unique]), minlength=1)
    return insertion.indices, {
        "status": "full" if insertion.failed else "ok",
        "rows": len(keys),
        "active": active,
        "unique": len(table) + len(np.unique(keys[failed])),
        "stored": len(table),
        "failed": insertion.failed,
        "dtype": table.dtype.name,
        "capacity": table.capacity,
        "bucket_size": table.bucket_size,
        "max_probes": table.max_probes,
        "slots": table.slots,
        "load": table.load,
        "probes": {
            "mean": float(histogram @ np.arange(len(histogram))) / max(len(table), 1),
            "max": len(histogram) - 1,
            "histogram": histogram[1:].tolist(),
        },
        "seconds": seconds,
        "keys_per_second": active / seconds,
    }


def _look_up(table: HashTable, queries: Array) -> tuple[Array, Report]:
    began = time.perf_counter()
    answers = table.lookup(queries)
    seconds = time.perf_counter() - began
    found = int(np.count_nonzero(answers >= 0))
    return answers, {
        "rows": len(queries),
        "found": found,
        "missing": len(queries) - found,
        "seconds": seconds,
        "keys_per_second": len(queries) / seconds,
    }
