"""Runs the benchmarks that were asked for, and gives their figures as JSON or as tables."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from regcli.backends import machine
from regcli.backends.device import Device, Request
from regcli.backends.device import run as run_on_device
from regcli.bench import NAMES
from regcli.bench.measure import Bench, Row
from regcli.bench.timing import Limits
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener
from regcli.report import terminal
from regcli.report.progress import printable, say
from regcli_kernels.runtime.gpu import Gpu

# Each column's heading, and its format over a row's figures.
_COLUMNS = {
    "median ms": "{median_ms:,.4f}",
    "p10 to p90": "{p10_ms:.4g} - {p90_ms:.4g}",
    "limit ms": "{limit_ms:,.4f}",
    "x limit": "{times_limit:,.2f}",
    "lead on best peer": "{lead:,.2f}x",
    "error": "{error:.1e}",
    "MB over inputs": "{memory_mb:,.0f}",
}


def run(
    names: Sequence[str],
    points: int | None,
    repeats: int,
    against: str | None,
    device: str | None,
    tell: Listener,
    cases: str | None = None,
) -> dict[str, Any]:
    """Runs the named benchmarks, or else all. Returns what `--json` prints."""
    for name in names:
        if name not in NAMES:
            raise InputError(f"there is no benchmark {name!r}; choose from {', '.join(NAMES)}")
    if against is not None and not os.path.exists(against):
        raise InputError(f"--against: {against}: no such file; check the path")

    def job(chosen: Device) -> dict[str, Any]:
        gpu = chosen.gpu if isinstance(chosen.gpu, Gpu) else None
        bench = Bench(points, repeats, against, gpu, tell, cases)
        return _run_all(names or NAMES, bench)

    request = Request.parse(Options(device=device).device)
    warnings: list[str] = []
    measured = run_on_device(job, request, True, tell, warnings.append)
    return measured | {"warnings": warnings}


def _run_all(names: Sequence[str], bench: Bench) -> dict[str, Any]:
    copy_rate = bench.limits.copy_rate  # measured first, while the device's memory is free
    benchmarks = {}
    for name in names:
        module = importlib.import_module("regcli.bench." + name.replace("-", "_"))
        points, rows = module.run(bench)
        figures = [_figures(row, rows, bench.limits) for row in rows]
        benchmarks[name] = {"points": points, "rows": figures}
    return {
        "device": bench.device,
        "hardware": {
            "cpu": machine.cpu(),
            "gpu": machine.gpu(bench.gpu.card.ordinal) if bench.gpu else None,
        },
        "versions": machine.versions(),
        "copy_gb_per_s": copy_rate / 1e9,
        "benchmarks": benchmarks,
    }


def _figures(row: Row, rows: Sequence[Row], limits: Limits) -> dict[str, Any]:
    """One row's times, compared with its limit and with the other `rows` of its job."""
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

    p10, median, p90 = np.percentile(row.seconds, [10, 50, 90]).tolist()
    same_job = [other for other in rows if other.job == row.job and other.seconds]
    figures["median_ms"] = 1e3 * median
    figures["p10_ms"] = 1e3 * p10
    figures["p90_ms"] = 1e3 * p90
    figures["error"] = row.error
    figures["times_ours"] = median / _median(same_job[0])

    limit = row.limit
    if row.bytes_moved:
        figures["gb_per_s"] = row.bytes_moved / median / 1e9
        figures["of_copy_rate"] = row.bytes_moved / median / limits.copy_rate
        limit = limit or limits.memory(row.bytes_moved)
    if limit:
        figures["limit"] = limit.name
        figures["limit_ms"] = 1e3 * limit.seconds
        figures["times_limit"] = median / limit.seconds

    peers = [(_median(other), other.name) for other in same_job if other.is_peer]
    if peers and row.name.startswith("regcli"):
        peer_seconds, peer_name = min(peers)
        figures["peer"] = peer_name
        figures["peer_ms"] = 1e3 * peer_seconds
        figures["lead"] = peer_seconds / median
    return figures


def _median(row: Row) -> float:
    return float(np.median(row.seconds))


def print_tables(measured: dict[str, Any]) -> None:
    """Prints what `run` returned: the machine's facts, and a table for each benchmark."""
    console = terminal.console(stderr=False)
    console.soft_wrap = False
    if not console.is_terminal:
        console.width = 160
    console.print(terminal.facts(_machine_facts(measured)))
    for name, benchmark in measured["benchmarks"].items():
        rows = benchmark["rows"]
        console.print(_table(f"{name}, size {benchmark['points']:,}", rows))
        limits = dict.fromkeys(row["limit"] for row in rows if "limit" in row)
        console.print(Text("limits: " + "; ".join(limits)))
        for row in rows:
            if row["note"]:
                console.print(Text(printable(f"{row['name']} ({row['job']}): {row['note']}")))
    for warning in measured["warnings"]:
        say("warning", warning)


def _machine_facts(measured: dict[str, Any]) -> list[tuple[str, str]]:
    hardware = [(name, text) for name, text in measured["hardware"].items() if text]
    copy_rate = f"{measured['copy_gb_per_s']:,.0f} GB/s on {measured['device']}, read plus written"
    versions = [f"{name} {version}" for name, version in measured["versions"].items() if version]
    return [*hardware, ("copy rate", copy_rate), ("versions", ", ".join(versions))]


def _table(title: str, rows: list[dict[str, Any]]) -> Table:
    table = Table("", title=title, box=box.SIMPLE_HEAD)
    for heading in _COLUMNS:
        table.add_column(heading, justify="right")
    job = None
    for row in rows:
        if row["job"] != job:
            job = row["job"]
            table.add_row(Text(job, "bold"))
        cells = [_cell(template, row) for template in _COLUMNS.values()]
        table.add_row(Text("  " + printable(row["name"])), *cells)
    return table


def _cell(template: str, row: dict[str, Any]) -> str:
    try:
        return template.format(**row)
    except (KeyError, TypeError):  # this row has no such figure
        return ""
