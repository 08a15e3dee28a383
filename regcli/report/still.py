"""The report as one PNG. Matplotlib is used without pyplot, so no display or global state is involved."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.result import Result
from regcli.report import content
from regcli.report.scene import Scene, View

_INCHES, _DPI = (14.0, 10.5), 110
_LINE = 165  # characters across the picture
_MOST_WARNINGS = 3


@contextmanager
def sheet(inches: tuple[float, float], dpi: int, result: Result) -> Iterator[Any]:
    """A figure headed by the verdict and the files' names, whatever the user's Matplotlib settings."""
    from matplotlib import style
    from matplotlib.figure import Figure

    # Without parse_math, a file name with two dollar signs would be read as a formula.
    with (
        style.context(["default", {"text.parse_math": False, "font.size": 9.5}]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, (verdict, colour) = Figure(inches, dpi), content.verdict(result)
        figure.text(0.02, 0.985, verdict, color=colour, size=19, weight="bold", va="top")
        figure.text(0.98, 0.978, content.names(result, 50), size=11, va="top", ha="right")
        yield figure


def png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def render(result: Result, scene: Scene) -> bytes:
    with sheet(_INCHES, _DPI, result) as figure:
        top = _heading(figure, result, scene)
        _before(figure, (0.01, 0.33, 0.45, top - 0.33), result, scene)
        _after(figure, (0.47, 0.33, 0.45, top - 0.33), result, scene)
        _histogram(figure.add_axes((0.07, 0.075, 0.40, 0.2)), result)
        _convergence(figure.add_axes((0.56, 0.075, 0.41, 0.2)), result)
        figure.text(0.02, 0.01, content.sampling(scene), color="#57606a")
        return png(figure)


def _heading(figure: Any, result: Result, scene: Scene) -> float:
    """Returns the height at which the text ends."""
    colour, line = content.verdict(result)[1], 0.0165
    notes = [(result.reason, colour)] if result.reason else []
    notes += [(f"Warning: {warning}", "#8a6100") for warning in result.warnings[:_MOST_WARNINGS]]
    if (more := len(result.warnings) - _MOST_WARNINGS) > 0:
        notes.append((f"and {more} more", "#8a6100"))
    top = 0.945
    for note, ink in notes:
        for part in textwrap.wrap(content.text(note), _LINE, max_lines=3):
            figure.text(0.02, top, part, color=ink, va="top")
            top -= line
    facts = content.facts(result, scene.transform)
    for row, (label, value) in enumerate(facts):
        figure.text(0.02, top - row * line, label, weight="bold", va="top")
        figure.text(0.09, top - row * line, value, va="top")
    if scene.transform:
        matrix = "\n".join(
            "".join(f"{value:17.10g}" for value in row) for row in scene.transform.matrix
        )
        figure.text(0.98, top, matrix, family="monospace", va="top", ha="right", linespacing=1.6)
    return top - len(facts) * line - 0.035


def _space(figure: Any, box: tuple[float, ...], title: str, view: View, result: Result) -> Any:
    axes = figure.add_axes(box, projection="3d", computed_zorder=False)
    figure.text(
        box[0] + box[2] / 2, box[1] + box[3] + 0.008, title, size=12, weight="bold", ha="center"
    )
    figure.text(box[0] + 0.01, box[1] - 0.015, view.note, color="#57606a")
    up = result.settings.get("up", "z")
    axes.view_init(30, -58, vertical_axis=up)
    axes.set_box_aspect(view.proportions, zoom=1.05 - 0.25 * view.proportions["xyz".index(up)] ** 2)
    for name, label, low, high, share in zip(
        "xyz", view.axes, view.low, view.high, view.proportions, strict=True
    ):
        axes.set(**{f"{name}lim": (low, high), f"{name}label": label})
        axes.locator_params(axis=name, nbins=max(round(6 * share), 2))
    axes.patch.set_alpha(0)
    return axes


def _dots(
    axes: Any, view: View, points: Array, size: float, values: Array | None = None, **style: Any
) -> Any:
    shown = view.shows(points)
    size *= float(np.clip(12_000 / max(len(view.source), 1), 0.6, 12))
    style |= {} if values is None else {"c": values[shown]}
    return axes.scatter(*points[shown].T, s=size, linewidths=0, depthshade=False, **style)


def _legend(axes: Any) -> None:
    for handle in axes.legend(
        loc="upper center", ncols=4, frameon=False, borderaxespad=0
    ).legend_handles:
        handle.set_sizes([30])


def _before(figure: Any, box: tuple[float, ...], result: Result, scene: Scene) -> None:
    view = scene.before
    axes = _space(figure, box, "Before", view, result)
    _dots(axes, view, view.target, 1.2, color=content.TARGET, label="target")
    _dots(axes, view, view.source, 1.2, color=content.SOURCE, label="source")
    _legend(axes)


def _after(figure: Any, box: tuple[float, ...], result: Result, scene: Scene) -> None:
    if (view := scene.after) is None:
        return _absent(figure.add_axes(box), content.NO_FIT)
    axes, shading = (
        _space(figure, box, content.after_title(result), view, result),
        content.shading(result, scene),
    )
    _dots(axes, view, view.target, 1.0, color=content.BACKDROP, label="target")
    for name, colour, mask in shading.others:
        _dots(axes, view, view.source[mask], 1.0, color=colour, label=name)
    if len(shading.logs):
        dots = _dots(
            axes,
            view,
            view.source[shading.inliers],
            1.8,
            shading.logs,
            vmin=shading.low,
            vmax=shading.high,
        )
        bar = figure.colorbar(
            dots, cax=figure.add_axes((0.93, box[1] + 0.15 * box[3], 0.01, 0.65 * box[3]))
        )
        places, labels = shading.ticks
        bar.set_ticks(places, labels=labels)
        bar.ax.set_title("residual", size=9.5)
    _legend(axes)


def _absent(axes: Any, words: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, words, ha="center", color="#57606a", size=12)


def _histogram(axes: Any, result: Result) -> None:
    if result.residuals is None:
        return _absent(axes, content.NO_RESIDUALS)
    counts, colours, edges, threshold = content.bars(result.residuals)
    axes.bar(np.arange(len(counts)) + 0.5, counts, 0.94, color=colours)
    every = 2 if len(edges) > 8 else 1
    axes.set_xticks(range(0, len(edges), every), edges[::every])
    axes.set(xlabel=content.RESIDUAL, ylabel="points")
    axes.set_title("Residuals", weight="bold")
    if threshold is not None:
        axes.axvline(
            threshold,
            color="black",
            linestyle=":",
            label=f"inliers: within {result.residuals.threshold:.3g}",
        )
        axes.legend(frameon=False)


def _convergence(axes: Any, result: Result) -> None:
    if not (curves := content.curves(result)):
        return _absent(axes, content.NO_STEPS)
    for name, colour, steps, moves in curves:
        axes.plot(steps, moves, "o-", color=colour, markersize=4, label=name)
    if content.logarithmic(curves):
        axes.set_yscale("log")
        logs = np.log10([move for curve in curves for move in curve.moves])
        axes.set_ylim(10 ** (np.floor(logs.min()) - 0.1), 10 ** (np.ceil(logs.max()) + 0.1))
        axes.yaxis.set_major_formatter("{x:.0e}")
        axes.minorticks_off()
    last = curves[-1].steps[-1]
    axes.set_xticks(range(1, last + 1, -(-last // 12)))
    axes.set(xlabel="step", ylabel=content.MOVES, xlim=(0.5, last + 0.5))
    axes.set_title("Convergence", weight="bold")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
