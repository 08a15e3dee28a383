"""Running the benchmarks that were asked for, and gathering their figures."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from regcli.backends import device as choice
from regcli.backends import machine
from regcli.bench.limits import Limits
from regcli.bench.measure import Bench, Row
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener
from regcli_kernels.runtime.gpu import Gpu

# A module of each name has run(bench) -> its size in points, and its rows.
NAMES = ("align", "icp", "global", "io", "batch", "spline", "ml-loss", "hash", "qkan")


def run(
    names: Sequence[str],
    points: int | None,
    repeats: int,
    against: str | None,
    device: str | None,
    tell: Listener,
    cases: str | None = None,
) -> dict[str, Any]:
    if unknown := [name for name in names if name not in NAMES]:
        raise InputError(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(NAMES)}")
    if against is not None and not os.path.exists(against):
        raise InputError(f"--against: {against}: no such file; check the path")

    def job(place: choice.Device) -> dict[str, Any]:
        gpu = place.gpu if isinstance(place.gpu, Gpu) else None
        bench = Bench(points, repeats, against, gpu, tell, cases)
        copy_rate, results = bench.limits.copy_rate, {}
        for name in names or NAMES:
            size, rows = importlib.import_module("regcli.bench." + name.replace("-", "_")).run(
                bench
            )
            results[name] = {
                "points": size,
                "rows": [_figures(row, rows, bench.limits) for row in rows],
            }
        return {
            "device": bench.device,
            "hardware": {
                "cpu": machine.cpu(),
                "gpu": machine.gpu(gpu.card.ordinal) if gpu else None,
            },
            "versions": machine.versions(),
            "copy_gb_per_s": copy_rate / 1e9,
            "benchmarks": results,
        }

    warnings: list[str] = []
    measured = choice.run(
        job, choice.Request.parse(Options(device=device).device), True, tell, warnings.append
    )
    return measured | {"warnings": warnings}


def _figures(row: Row, rows: Sequence[Row], limits: Limits) -> dict[str, Any]:
    figures: dict[str, Any] = {
        "job": row.job,
        "name": row.name,
        "runs": len(row.seconds),
        "note": row.note,
    }
    if row.memory is not None:
        figures["memory_mb"] = row.memory / 1e6
    if not row.seconds:
        return figures
    low, median, high = np.percentile(row.seconds, [10, 50, 90]).tolist()
    alike = [
        (float(np.median(other.seconds)), other)
        for other in rows
        if other.job == row.job and other.seconds
    ]
    figures |= {
        "median_ms": 1e3 * median,
        "p10_ms": 1e3 * low,
        "p90_ms": 1e3 * high,
        "error": row.error,
    }
    figures["times_ours"] = median / alike[0][0]
    if moved := row.bytes_moved:
        figures |= {
            "gb_per_s": moved / median / 1e9,
            "of_copy_rate": moved / median / limits.copy_rate,
        }
    if limit := row.limit or (limits.memory(moved) if moved else None):
        figures |= {
            "limit": limit.name,
            "limit_ms": 1e3 * limit.seconds,
            "times_limit": median / limit.seconds,
        }
    if row.name.startswith("regcli") and (
        peers := [(seconds, other.name) for seconds, other in alike if other.is_peer]
    ):
        seconds, name = min(peers)
        figures |= {"peer": name, "peer_ms": 1e3 * seconds, "lead": seconds / median}
    return figures
