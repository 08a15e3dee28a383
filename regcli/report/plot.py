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
from typing import Any

from regcli.core.result import Result
from regcli.report import content, panels, wording
from regcli.report.content import Heading
from regcli.report.scene import CLOUDS, RESIDUALS, Scene
from regcli.report.views.overlay import NO_SECTION

_INCHES = (15.0, 12.5)
_DPI = 110
_LINE_CHARACTERS = 165
_LINE_INCHES = 0.18
_MAX_WARNINGS = 3
_WARNING_COLOUR = "#8a6100"


@contextmanager
def sheet(inches: tuple[float, float], dpi: int, heading: Heading) -> Iterator[Any]:
    """A figure headed by the verdict and the files' names. It ignores the user's matplotlibrc."""
    from matplotlib import style
    from matplotlib.figure import Figure

    # With parse_math on, a file name with two dollar signs would be read as a formula.
    settings = {"text.parse_math": False, "font.size": 9.5}
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(inches, dpi)
        verdict, colour = heading.verdict, heading.colour
        figure.text(0.02, 0.985, verdict, color=colour, size=19, weight="bold", va="top")
        figure.text(0.98, 0.978, heading.names(50), size=11, va="top", ha="right")
        yield figure


def png(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def render(scene: Scene) -> bytes:
    result = scene.result
    heading = Heading.of(result)
    with sheet(_INCHES, _DPI, heading) as figure:
        top = draw_notes(figure, heading)
        if scene.transform:
            rows = ["".join(f"{value:17.10g}" for value in row) for row in scene.transform.matrix]
            style = {"family": "monospace", "va": "top", "ha": "right", "linespacing": 1.6}
            figure.text(0.98, top, "\n".join(rows), **style)
        top = draw_facts(figure, top, content.facts(result, scene.transform)) - 0.03
        views = figure.add_gridspec(1, 3, left=0.01, right=0.94, bottom=0.5, top=top, wspace=0.03)
        draw_views([figure.add_subplot(place) for place in views], scene)
        margins = {"left": 0.06, "right": 0.98, "bottom": 0.06, "top": 0.44}
        ratios = {"width_ratios": (1.6, 1, 1), "height_ratios": (1.6, 1)}
        grid = figure.add_gridspec(2, 3, wspace=0.25, hspace=0.45, **margins, **ratios)
        _draw_overlay(figure.add_subplot(grid[:, 0]), figure.add_subplot(grid[0, 1:]), scene)
        _draw_histogram(figure.add_subplot(grid[1, 1]), result)
        _draw_convergence(figure.add_subplot(grid[1, 2]), result)
        note = f"{scene.sampling_note} {scene.before_note}"
        figure.text(0.02, 0.006, note, color=panels.NOTE_COLOUR)
        return png(figure)


def draw_notes(figure: Any, heading: Heading) -> float:
    """A refusal's reason and the first warnings. Returns the height at which they end."""
    notes = [(heading.reason, content.BAD)] if heading.reason else []
    for warning in heading.warnings[:_MAX_WARNINGS]:
        notes.append((f"Warning: {warning}", _WARNING_COLOUR))
    if len(heading.warnings) > _MAX_WARNINGS:
        notes.append((f"and {len(heading.warnings) - _MAX_WARNINGS} more", _WARNING_COLOUR))
    top = 0.945
    for note, colour in notes:
        for line in textwrap.wrap(content.text(note), _LINE_CHARACTERS, max_lines=3):
            figure.text(0.02, top, line, color=colour, va="top")
            top -= _LINE_INCHES / figure.get_figheight()
    return top


def draw_facts(figure: Any, top: float, facts: wording.Rows) -> float:
    """Returns the height at which they end."""
    for label, value in facts:
        figure.text(0.02, top, label, weight="bold", va="top")
        figure.text(0.1, top, value, va="top")
        top -= _LINE_INCHES / figure.get_figheight()
    return top


def draw_views(axes: list[Any], scene: Scene) -> None:
    """On three axes: before, after, and the residuals."""
    panels.shaded(axes[0], "Before", scene.before.looks[CLOUDS], scene.before.camera)
    if scene.after is None:
        panels.placeholder(axes[1], content.NO_FIT)
        axes[2].set_axis_off()
        return
    title = content.after_title(scene.result)
    panels.shaded(axes[1], title, scene.after.looks[CLOUDS], scene.after.camera)
    panels.shaded(
        axes[2], f"{title}, by residual", scene.after.looks[RESIDUALS], scene.after.camera
    )


def _draw_overlay(top_axes: Any, section_axes: Any, scene: Scene) -> None:
    overlay = scene.overlay
    if overlay is None:
        top_axes.set_axis_off()
        section_axes.set_axis_off()
        return
    title = content.after_title(scene.result)
    panels.from_above(top_axes, f"{title}, from above", overlay.top, overlay.frame)
    if overlay.section is None:
        panels.placeholder(section_axes, NO_SECTION)
    else:
        panels.section(section_axes, top_axes, f"{title}, in section", overlay)


def _draw_histogram(axes: Any, result: Result) -> None:
    if result.residuals is None:
        panels.placeholder(axes, content.NO_RESIDUALS)
        return
    bars = content.bars(result.residuals)
    axes.bar(bars.centres, bars.counts, 0.94, color=bars.colours)
    positions, labels = bars.ticks
    axes.set_xticks(positions[::2], labels[::2])
    axes.set(xlabel=content.RESIDUAL_LABEL, ylabel="points")
    axes.set_title("Residuals", weight="bold")
    if bars.threshold is not None:
        label = f"inliers: within {result.residuals.threshold:.3g}"
        axes.axvline(bars.threshold, color="black", linestyle=":", label=label)
        axes.legend(frameon=False)


def _draw_convergence(axes: Any, result: Result) -> None:
    curves = content.curves(result)
    if not curves:
        panels.placeholder(axes, content.NO_STEPS)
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
    axes.set(xlabel="step", ylabel="RMS move", xlim=(0.5, last_step + 0.5))
    axes.set_title("Convergence", weight="bold")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
