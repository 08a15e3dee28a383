"""The table over files: what `regcli hash` does."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from regcli.backends import device as choice
from regcli.companions.hashtable.columns import column
from regcli.companions.hashtable.table import HashTable
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener
from regcli.io import files, npy, npz


def read_column(path: str, role: str, kinds: str, rows: int | None = None) -> Array:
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


def hash_files(
    keys_path: str, lookup: str | None, active: str | None, out: str | None, lookup_out: str | None,
    device: str | None, tell: Listener, **settings: Any,
) -> dict[str, Any]:  # fmt: skip
    """The report. `settings` are `HashTable`'s. Nothing is written if the table fills up."""
    if lookup_out is not None and lookup is None:
        raise InputError("--lookup-out writes the answers to --lookup; name the keys to look up")
    if out == lookup_out == "-":
        raise InputError("-o and --lookup-out both need standard output; name a file for one")
    inputs = [path for path in (keys_path, lookup, active) if path is not None]
    files.check_outputs([path for path in (out, lookup_out) if path is not None], inputs)
    request, warnings = choice.Request.parse(Options(device=device).device), list[str]()
    tell("reading")
    keys = read_column(keys_path, "keys", "iu")
    queries = None if lookup is None else read_column(lookup, "lookup", "iu")
    mask = None if active is None else read_column(active, "active", "b", len(keys))
    dtype = keys.dtype if keys.dtype.itemsize >= 4 else np.int32
    rows = len(keys) if mask is None else int(np.count_nonzero(mask))

    def job(place: choice.Device) -> tuple[dict[str, Any], Array, Array | None]:
        table = HashTable(
            rows if settings["capacity"] is None else None, dtype, device=place, **settings
        )
        rehearsal = HashTable(
            1, dtype, device=place
        )  # loads the kernels, which is no part of the rates
        rehearsal.insert(keys[:1], None if mask is None else mask[:1])
        rehearsal.lookup(keys[:1])
        tell("inserting")
        began = time.perf_counter()
        done = table.insert(keys, mask)
        seconds = time.perf_counter() - began
        homeless = keys[(done.indices < 0) & (True if mask is None else mask)]
        lengths = np.bincount(table.probe_lengths(keys[done.unique]), minlength=1)
        report = {
            "status": "full" if done.failed else "ok",
            "rows": len(keys),
            "active": rows,
            "unique": len(table) + len(np.unique(homeless)),
            "stored": len(table),
            "failed": done.failed,
            "dtype": table.dtype.name,
            **{
                name: getattr(table, name)
                for name in ("capacity", "bucket_size", "max_probes", "slots", "load")
            },
            "probes": {
                "mean": float(lengths @ np.arange(len(lengths))) / max(len(table), 1),
                "max": len(lengths) - 1,
                "histogram": lengths[1:].tolist(),
            },
            "seconds": seconds,
            "keys_per_second": rows / seconds,
            "lookup": None,
            "backend": "triton" if place.gpu else "numba" if place.compiled else "numpy",
            "device": place.name,
        }
        if queries is None:
            return report, done.indices, None
        tell("looking up")
        began = time.perf_counter()
        answers = table.lookup(queries)
        seconds, found = time.perf_counter() - began, int(np.count_nonzero(answers >= 0))
        counts = {"rows": len(queries), "found": found, "missing": len(queries) - found}
        report["lookup"] = counts | {"seconds": seconds, "keys_per_second": len(queries) / seconds}
        return report, done.indices, answers

    large = len(keys) + (0 if queries is None else len(queries)) >= choice.LARGE_ROWS
    report, *results = choice.run(job, request, large, tell, warnings.append)
    for path, values in zip((out, lookup_out), results, strict=True):
        if path is not None and values is not None and not report["failed"]:
            with files.writing(path) as file:
                npy.write_array(file, values)
    return {"schema": 1, **report, "warnings": warnings}
