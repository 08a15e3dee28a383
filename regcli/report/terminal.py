"""Summaries for a person to read."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import Literal

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from regcli.core.result import ControlPoint, Residuals, Result
from regcli.report import wording
from regcli.report.progress import printable

_BAR_WIDTH = 36
_MAX_POINTS = 40  # control points in a summary


def console(stderr: bool = True) -> Console:
    """Under NO_COLOR there are no styles at all; Rich alone would keep bold and dim."""
    colours: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    return Console(stderr=stderr, soft_wrap=True, highlight=False, color_system=colours)


def block(screen: Console) -> str:
    """The character that bars are drawn with."""
    return "#" if screen.options.ascii_only else "\N{FULL BLOCK}"


def verdict(ok: bool, detail: str = "") -> Text:
    word = ("aligned", "bold green") if ok else ("not trustworthy", "bold red")
    return Text.assemble(word, (f" {detail}" if detail else "", "dim"))


def facts(rows: Iterable[tuple[str, str]]) -> Text:
    """Labelled lines. The values may hold users' text, so they are never read as markup."""
    rows = list(rows)
    width = max(len(label) for label, _ in rows) + 2
    return Text("\n").join(
        Text.assemble((label.ljust(width), "bold"), printable(value)) for label, value in rows
    )


def print_summary(result: Result) -> None:
    """An alignment's verdict, figures, and histogram or control points, on standard error."""
    if result.transform is None or result.residuals is None:
        return
    screen = console()
    seconds = sum(result.timings.values())
    detail = f"{result.model}, {result.backend} on {result.device}, {seconds:.3f} s"
    screen.print(verdict(result.ok, detail))
    trust = wording.of_trust(result, result.transform)
    figures = wording.of_transform(result.transform) + wording.of_fit(result)
    screen.print(facts(trust + wording.of_systems(result) + figures))
    if result.control_points:
        screen.print(_control_points(result.control_points))
    else:
        screen.print(_histogram(result.residuals, block(screen)))


def _control_points(points: list[ControlPoint]) -> Text:
    """In the source's order; but of too many, the furthest."""
    hidden = len(points) - _MAX_POINTS
    if hidden > 0:
        points = sorted(points, key=lambda point: point.residual or 0, reverse=True)[:_MAX_POINTS]
    rows = [wording.POINT_HEADINGS, *map(wording.point_cells, points)]
    names = [printable(row[0]) for row in rows]
    width = max(map(cell_len, names))
    styles = ["bold", *("red" if point.doubted else "" for point in points)]
    lines = []
    for name, (_, *figures, status), style in zip(names, rows, styles, strict=True):
        columns = "".join(figure.rjust(11) for figure in figures)
        lines.append(Text(f"{set_cell_size(name, width)}{columns}  {status}".rstrip(), style))
    if hidden > 0:
        lines.append(Text(f"and {hidden:,} more, which --json lists", "dim"))
    return Text("\n").join(lines)


def _histogram(residuals: Residuals, character: str) -> Text:
    edges, counts = residuals.histogram.edges, residuals.histogram.counts
    lines = [Text("residual under", "bold")]
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = character * math.ceil(_BAR_WIDTH * count / max(counts))
        colour = "green" if low < residuals.threshold else "red"
        lines.append(Text.assemble(f"{high:>11.3g}  ", (bar, colour), f" {count:,}"))
    return Text("\n").join(lines)
