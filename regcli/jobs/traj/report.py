"""A comparison of trajectories as JSON, terminal text, files and a plot."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from regcli.core.cloud import Cloud
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.core.trajectory import Trajectory
from regcli.io.files import writing
from regcli.io.trajectories import write_trajectory
from regcli.jobs.traj.comparison import Comparison
from regcli.report import content, document, plot, wording
from regcli.report.outputs import Outputs

_SHOWN_STATISTICS = ("rmse", "mean", "median", "std", "max")
_MAX_PLOTTED_WARNINGS = 3


def as_dict(comparison: Comparison) -> dict[str, Any]:
    """The JSON report: that of `align`, and the keys that docs/traj.md describes."""
    report = document.as_dict(comparison.result)
    if report["residuals"] and comparison.ate:
        report["residuals"] |= comparison.ate["translation"]
    return report | {
        "association": comparison.association,
        "time_offset": comparison.time_offset,
        "ate": comparison.ate,
        "rpe": comparison.rpe,
        "estimate": _describe(comparison.estimate),
        "reference": _describe(comparison.reference),
    }


def _describe(poses: Trajectory) -> dict[str, Any]:
    return {"format": poses.format, "poses": len(poses), "path_length": poses.path_length}


def write(comparison: Comparison, outputs: Outputs, stages: Stages, attempt: Sim3 | None) -> None:
    """Without a transform, only the report and the plot are written.

    They then show `attempt`, the refused fit. What a file cannot hold is added to the warnings.
    """
    result = comparison.result
    if result.transform and outputs.aligned:
        moved = comparison.estimate.moved(result.transform)
        result.warnings += write_trajectory(outputs.aligned, moved)

    # The residuals and the HTML page are those of `align`, with the positions as clouds.
    page = outputs.report if outputs.page else None
    source = Cloud(comparison.estimate.positions)
    target = Cloud(comparison.reference.positions)
    Outputs(residuals=outputs.residuals, report=page).write(result, source, stages, target, attempt)

    outputs.write_documents(result, as_dict(comparison))
    if outputs.plot:
        with stages("draw", "drawing"), writing(outputs.plot) as file:
            file.write(_plot(comparison, attempt))


def print_summary(comparison: Comparison) -> None:
    from regcli.report import terminal

    result = comparison.result
    formats = f"{comparison.estimate.format} onto {comparison.reference.format}"
    method = f"{formats}, {result.model}, {result.settings['loss']}"
    console = terminal.console()
    console.print(terminal.verdict(result.ok, method))
    console.print(terminal.facts(_facts(comparison)))


def _facts(comparison: Comparison) -> list[tuple[str, str]]:
    """The labelled lines that the terminal and the plot both show."""
    result = comparison.result
    pairs = f"{result.pairs:,} of {len(comparison.estimate):,} poses, by {comparison.association}"
    if comparison.time_offset:
        pairs += f", offset {comparison.time_offset:+.4f} s"
    facts = [("pairs", pairs), *wording.of_transform(result.transform)]
    for name, summary in (("ATE", comparison.ate), ("RPE", comparison.rpe)):
        if summary and summary["translation"]:
            facts.append((name, _in_words(summary["translation"])))
        if summary and summary["rotation_degrees"]:
            facts.append((f"{name}, degrees", _in_words(summary["rotation_degrees"])))
    if result.residuals and result.residuals.inlier_fraction < 1:
        facts.append(("inliers", wording.inliers(result.residuals)))
    return facts


def _in_words(statistics: dict[str, float]) -> str:
    return ", ".join(f"{name} {statistics[name]:.6g}" for name in _SHOWN_STATISTICS)


def _plot(comparison: Comparison, transform: Sim3 | None) -> bytes:
    """A PNG of the two paths, of each coordinate over time, and of the ATE."""
    result = comparison.result
    moved = comparison.estimate.moved(transform or Sim3())
    notes = [result.reason] if result.reason else []
    notes += [f"Warning: {warning}" for warning in result.warnings[:_MAX_PLOTTED_WARNINGS]]
    lines = [f"{label:14}{value}" for label, value in _facts(comparison)]
    for note in notes:
        lines += textwrap.wrap(content.text(note), 160, max_lines=2)

    with plot.sheet((14, 10), 100, result) as figure:
        figure.text(0.02, 0.945, "\n".join(lines), family="monospace", va="top")
        top = 0.91 - 0.016 * len(lines)
        grid = figure.add_gridspec(
            4, 2, left=0.06, right=0.98, bottom=0.06, top=top, hspace=0.25, wspace=0.16
        )
        _draw_paths(figure.add_subplot(grid[:, 0]), moved, comparison.reference)
        panels = [figure.add_subplot(grid[row, 1]) for row in range(4)]
        _draw_series(panels, comparison, moved)
        return plot.png(figure)


def _draw_paths(axes: Any, moved: Trajectory, reference: Trajectory) -> None:
    """In the two coordinates in which the reference spreads most."""
    finite = reference.positions[np.isfinite(reference.positions).all(axis=1)]
    horizontal, vertical = 0, 1
    if len(finite):
        horizontal, vertical = sorted(np.argsort(finite.std(axis=0))[1:])
    paths = ((reference, "reference", content.TARGET), (moved, "estimate", content.SOURCE))
    for poses, name, colour in paths:
        x = poses.positions[:, horizontal]
        y = poses.positions[:, vertical]
        axes.plot(x, y, color=colour, linewidth=1, label=name)
        axes.plot(x[0], y[0], "o", color=colour)
    title = "Paths; a dot marks each start"
    axes.set(xlabel="xyz"[horizontal], ylabel="xyz"[vertical], title=title)
    axes.set_aspect("equal", "datalim")
    axes.legend(frameon=False)


def _draw_series(panels: list[Any], comparison: Comparison, moved: Trajectory) -> None:
    """x, y, z and the ATE: over time if the poses were paired by it, and else over the pairs."""
    reference = comparison.reference
    paired_estimate = moved.positions[comparison.rows.estimate]
    paired_reference = reference.positions[comparison.rows.reference]
    if comparison.association == "time":
        assert moved.stamps is not None and reference.stamps is not None
        start = reference.stamps.min()
        xlabel = "seconds"
        pair_times = moved.stamps[comparison.rows.estimate] - start
        curves = [
            (reference.stamps - start, reference.positions, content.TARGET),
            (moved.stamps - start, moved.positions, content.SOURCE),
        ]
    else:
        xlabel = "pair"
        pair_times = np.arange(len(paired_estimate))
        curves = [
            (pair_times, paired_reference, content.TARGET),
            (pair_times, paired_estimate, content.SOURCE),
        ]

    *coordinate_panels, error_panel = panels
    for axis, panel in enumerate(coordinate_panels):
        for times, positions, colour in curves:
            panel.plot(times, positions[:, axis], color=colour, linewidth=1)
        panel.set_ylabel("xyz"[axis])
    errors = np.linalg.norm(paired_estimate - paired_reference, axis=1)
    error_panel.plot(pair_times, errors, color=content.BAD, linewidth=1)
    error_panel.set(ylabel="ATE", xlabel=xlabel, xlim=panels[0].get_xlim(), ylim=(0, None))
