"""Benchmark figures as a table."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from regcli.report import terminal
from regcli.report.plain import printable, say

_COLUMNS = {
    "median ms": "{median_ms:,.4f}",
    "p10 to p90": "{p10_ms:.4g} - {p90_ms:.4g}",
    "limit ms": "{limit_ms:,.4f}",
    "x limit": "{times_limit:,.2f}",
    "lead on best peer": "{lead:,.2f}x",
    "error": "{error:.1e}",
    "MB over inputs": "{memory_mb:,.0f}",
}


def show(measured: dict[str, Any]) -> None:
    console = terminal.console(stderr=False)
    console.soft_wrap = False
    if not console.is_terminal:
        console.width = 160
    versions = ", ".join(
        f"{name} {version}" for name, version in measured["versions"].items() if version
    )
    hardware = [(name, text) for name, text in measured["hardware"].items() if text]
    copy = f"{measured['copy_gb_per_s']:,.0f} GB/s on {measured['device']}, read plus written"
    console.print(terminal.facts([*hardware, ("copy rate", copy), ("versions", versions)]))
    for name, benchmark in measured["benchmarks"].items():
        table = Table("", title=f"{name}, size {benchmark['points']:,}", box=box.SIMPLE_HEAD)
        for heading in _COLUMNS:
            table.add_column(heading, justify="right")
        job = None
        for row in benchmark["rows"]:
            if row["job"] != job:
                table.add_row(Text(job := row["job"], "bold"))
            table.add_row(
                Text("  " + printable(row["name"])),
                *(_cell(form, row) for form in _COLUMNS.values()),
            )
        console.print(table)
        limits = dict.fromkeys(row["limit"] for row in benchmark["rows"] if "limit" in row)
        console.print(Text("limits: " + "; ".join(limits)))
        for row in benchmark["rows"]:
            if row["note"]:
                console.print(Text(printable(f"{row['name']} ({row['job']}): {row['note']}")))
    for warning in measured["warnings"]:
        say("warning", warning)


def _cell(form: str, row: dict[str, Any]) -> str:
    try:
        return form.format(**row)
    except (KeyError, TypeError):  # this row has no such figure
        return ""
