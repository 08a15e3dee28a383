"""The report as one PNG plot.

Matplotlib is used without pyplot, so no display or global state is involved. Positions are shares
of the figure's width and height, from its lower left corner.
"""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.result import Result
from regcli.report import content
from regcli.report.content import Scene, View

_INCHES = (14.0, 10.5)
_DPI = 110
_LINE_CHARACTERS = 165
LINE_HEIGHT = 0.0165
_MAX_WARNINGS = 3
_NOTE_COLOUR = "#57606a"
_WARNING_COLOUR = "#8a6100"


class _Box(NamedTuple):
    left: float
    bottom: float
    width: float
    height: float


@contextmanager
def sheet(
    inches: tuple[float, float], dpi: int, result: Result, headline: tuple[str, str] | None = None
) -> Iterator[Any]:
    """A figure headed by the verdict and the files' names. It ignores the user's matplotlibrc."""
    from matplotlib import style
    from matplotlib.figure import Figure

    # With parse_math on, a file name with two dollar signs would be read as a formula.
    settings = {"text.parse_math": False, "font.size": 9.5}
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(inches, dpi)
        verdict, colour = headline or content.verdict(result)
        figure.text(0.02, 0.985, verdict, color=colour, size=19, weight="bold", va="top")
        figure.text(0.98, 0.978, content.names(result, 50), size=11, va="top", ha="right")
        yield figure


def png(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def render(result: Result, scene: Scene) -> bytes:
    with sheet(_INCHES, _DPI, result) as figure:
        top = draw_notes(figure, result)
        top = _draw_facts(figure, top, result, scene)
        _draw_before(figure, _Box(0.01, 0.33, 0.45, top - 0.33), result, scene)
        _draw_after(figure, _Box(0.47, 0.33, 0.45, top - 0.33), result, scene)
        _draw_histogram(figure.add_axes(_Box(0.07, 0.075, 0.40, 0.2)), result)
        _draw_convergence(figure.add_axes(_Box(0.56, 0.075, 0.41, 0.2)), result)
        figure.text(0.02, 0.01, scene.sampling_note, color=_NOTE_COLOUR)
        return png(figure)


def draw_notes(figure: Any, result: Result) -> float:
    """A refusal's reason and the first warnings. Returns the height at which they end."""
    notes = [(result.reason, content.BAD)] if result.reason else []
    for warning in result.warnings[:_MAX_WARNINGS]:
        notes.append((f"Warning: {warning}", _WARNING_COLOUR))
    if len(result.warnings) > _MAX_WARNINGS:
        notes.append((f"and {len(result.warnings) - _MAX_WARNINGS} more", _WARNING_COLOUR))
    top = 0.945
    for note, colour in notes:
        for line in textwrap.wrap(content.text(note), _LINE_CHARACTERS, max_lines=3):
            figure.text(0.02, top, line, color=colour, va="top")
            top -= LINE_HEIGHT
    return top


def _draw_facts(figure: Any, top: float, result: Result, scene: Scene) -> float:
    """The result's figures and the matrix. Returns the height at which the 3D views may start."""
    facts = content.facts(result, scene.transform)
    for row, (label, value) in enumerate(facts):
        height = top - row * LINE_HEIGHT
        figure.text(0.02, height, label, weight="bold", va="top")
        figure.text(0.09, height, value, va="top")
    if scene.transform:
        rows = ["".join(f"{value:17.10g}" for value in row) for row in scene.transform.matrix]
        matrix = "\n".join(rows)
        figure.text(0.98, top, matrix, family="monospace", va="top", ha="right", linespacing=1.6)
    return top - len(facts) * LINE_HEIGHT - 0.035


def _draw_before(figure: Any, box: _Box, result: Result, scene: Scene) -> None:
    view = scene.before
    axes = _axes_3d(figure, box, "Before", view, result)
    _scatter(axes, view, view.target, 1.2, color=content.TARGET, label="target")
    _scatter(axes, view, view.source, 1.2, color=content.SOURCE, label="source")
    _draw_legend(axes)


def _draw_after(figure: Any, box: _Box, result: Result, scene: Scene) -> None:
    view = scene.after
    if view is None:
        draw_placeholder(figure.add_axes(box), content.NO_FIT)
        return
    axes = _axes_3d(figure, box, content.after_title(result), view, result)
    shading = content.shading(result, scene)
    _scatter(axes, view, view.target, 1.0, color=content.BACKDROP, label="target")
    for group in shading.others:
        _scatter(axes, view, view.source[group.mask], 1.0, color=group.colour, label=group.name)
    if len(shading.logs):
        inliers = view.source[shading.inliers]
        dots = _scatter(axes, view, inliers, 1.8, shading.logs, vmin=shading.low, vmax=shading.high)
        bar_box = _Box(0.93, box.bottom + 0.15 * box.height, 0.01, 0.65 * box.height)
        bar = figure.colorbar(dots, cax=figure.add_axes(bar_box))
        positions, labels = shading.ticks
        bar.set_ticks(positions, labels=labels)
        bar.ax.set_title("residual", size=9.5)
    _draw_legend(axes)


def _axes_3d(figure: Any, box: _Box, title: str, view: View, result: Result) -> Any:
    axes = figure.add_axes(box, projection="3d", computed_zorder=False)
    middle = box.left + box.width / 2
    top = box.bottom + box.height
    figure.text(middle, top + 0.008, title, size=12, weight="bold", ha="center")
    figure.text(box.left + 0.01, box.bottom - 0.015, view.note, color=_NOTE_COLOUR)

    up = result.settings.get("up", "z")
    axes.view_init(30, -58, vertical_axis=up)
    tallness = view.proportions["xyz".index(up)]
    axes.set_box_aspect(view.proportions, zoom=1.05 - 0.25 * tallness**2)
    for index, name in enumerate("xyz"):
        limits = view.low[index], view.high[index]
        axes.set(**{f"{name}lim": limits, f"{name}label": view.axis_labels[index]})
        axes.locator_params(axis=name, nbins=max(round(6 * view.proportions[index]), 2))
    axes.patch.set_alpha(0)
    return axes


def _scatter(
    axes: Any, view: View, points: Array, size: float, values: Array | None = None, **style: Any
) -> Any:
    """Draw the points that lie within the axes, coloured by `values` if there are any."""
    shown = view.shows(points)
    if values is not None:
        style["c"] = values[shown]
    # Sparse clouds get larger markers.
    size *= float(np.clip(12_000 / max(len(view.source), 1), 0.6, 12))
    return axes.scatter(*points[shown].T, s=size, linewidths=0, depthshade=False, **style)


def _draw_legend(axes: Any) -> None:
    legend = axes.legend(loc="upper center", ncols=4, frameon=False, borderaxespad=0)
    for handle in legend.legend_handles:
        handle.set_sizes([30])


def draw_placeholder(axes: Any, message: str) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, message, ha="center", color=_NOTE_COLOUR, size=12)


def _draw_histogram(axes: Any, result: Result) -> None:
    if result.residuals is None:
        draw_placeholder(axes, content.NO_RESIDUALS)
        return
    bars = content.bars(result.residuals)
    axes.bar(bars.centres, bars.counts, 0.94, color=bars.colours)
    axes.set_xticks(*bars.ticks)
    axes.set(xlabel=content.RESIDUAL_LABEL, ylabel="points")
    axes.set_title("Residuals", weight="bold")
    if bars.threshold is not None:
        label = f"inliers: within {result.residuals.threshold:.3g}"
        axes.axvline(bars.threshold, color="black", linestyle=":", label=label)
        axes.legend(frameon=False)


def _draw_convergence(axes: Any, result: Result) -> None:
    curves = content.curves(result)
    if not curves:
        draw_placeholder(axes, content.NO_STEPS)
        return
    for curve in curves:
        axes.plot(
            curve.steps, curve.moves, "o-", color=curve.colour, markersize=4, label=curve.name
        )
    exponents = content.log_range(curves)
    if exponents is not None:
        axes.set_yscale("log")
        axes.set_ylim(10 ** exponents[0], 10 ** exponents[1])
        axes.yaxis.set_major_formatter("{x:.0e}")
        axes.minorticks_off()
    last_step = curves[-1].steps[-1]
    axes.set_xticks(range(1, last_step + 1, content.step_spacing(curves)))
    axes.set(xlabel="step", ylabel=content.MOVE_LABEL, xlim=(0.5, last_step + 0.5))
    axes.set_title("Convergence", weight="bold")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
