"""The summary on standard error."""

from __future__ import annotations

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from regcli.core.result import Residuals, Result
from regcli.report.plain import printable

_BAR_WIDTH = 36


def facts(rows: Iterable[tuple[str, str]]) -> Text:
    """Labelled lines. Values are users' text as often as ours, so nothing in them is markup."""
    rows = list(rows)
    width = max(len(label) for label, _ in rows) + 2
    return Text("\n").join(Text.assemble((label.ljust(width), "bold"), printable(value)) for label, value in rows)


def print_summary(result: Result) -> None:
    console = Console(stderr=True, soft_wrap=True, highlight=False)
    transform, residuals = result.transform, result.residuals
    if transform is None or residuals is None:
        return
    stopped = "converged" if result.converged else "stopped"
    dropped = "".join(f", {n:,} left out ({cause.replace('_', ' ')})" for cause, n in result.dropped.items() if n)
    console.print(
        Text("aligned", "bold green") if result.ok else Text("not trustworthy", "bold red"),
        Text(f"{result.model}, {result.backend} on {result.device}, {sum(result.timings.values()):.3f} s", "dim"),
    )
    rows = [
        ("scale", f"{transform.scale:.9g}"),
        ("rotation", f"{transform.degrees:.6g} degrees"),
        ("translation", "  ".join(f"{value:.10g}" for value in transform.translation)),
        ("pairs", f"{result.pairs:,} {'used' if result.pairing == 'rows' else 'nearest neighbours'}{dropped}"),
        (
            "inliers" if result.pairing == "rows" else "fitness",
            f"{residuals.inlier_fraction:.1%} within {residuals.threshold:.3g}, RMSE {residuals.inlier_rmse:.3g}",
        ),
        ("residuals", f"median {residuals.median:.3g}, p95 {residuals.p95:.3g}, max {residuals.max:.3g}"),
        ("refits", f"{result.iterations}, {stopped}"),
    ]
    console.print(facts(rows))
    console.print(_histogram(residuals, "#" if console.options.ascii_only else "\N{FULL BLOCK}"))


def _histogram(residuals: Residuals, block: str) -> Text:
    edges, counts = residuals.histogram.edges, residuals.histogram.counts
    lines = [Text("residual under", "bold")]
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = block * -(-_BAR_WIDTH * count // max(counts))
        lines.append(
            Text.assemble(f"{high:>11.3g}  ", (bar, "green" if low < residuals.threshold else "red"), f" {count:,}")
        )
    return Text("\n").join(lines)
