"""A comparison as a PNG: the paths, each coordinate along them, and the ATE and the RPE."""

from __future__ import annotations

from typing import Any

from regcli.jobs.traj import content
from regcli.jobs.traj.comparison import Comparison
from regcli.jobs.traj.content import Curves
from regcli.report import panels, plot
from regcli.report.content import BAD, NO_FIT, Heading


def render(comparison: Comparison) -> bytes:
    heading = Heading.of(comparison.result, content.headline(comparison))
    curves = Curves.of(comparison)
    facts = content.facts(comparison) + content.error_facts(comparison)

    with plot.sheet((14, 11), 100, heading) as figure:
        top = plot.draw_facts(figure, plot.draw_notes(figure, heading), facts)
        grid = figure.add_gridspec(
            5, 2, left=0.07, right=0.98, bottom=0.05, top=top - 0.03, hspace=0.3, wspace=0.18
        )
        _draw_plan(figure.add_subplot(grid[:, 0]), curves)
        rows = [figure.add_subplot(grid[row, 1]) for row in range(5)]
        for axis, panel in enumerate(rows[:3]):
            for path in (curves.reference, curves.estimate):
                panel.plot(path.along, path.points[:, axis], color=path.colour, linewidth=1)
            panel.set_ylabel(curves.axis_names[axis])

        otherwise = {"ATE": NO_FIT, "RPE": content.no_rpe(comparison)}
        labelled = rows[2]
        for panel, name in zip(rows[3:], otherwise, strict=True):
            if name in curves.errors:
                panel.plot(*curves.errors[name], color=BAD, linewidth=1)
                panel.set(ylabel=name, xlim=rows[0].get_xlim(), ylim=(0, None))
                labelled = panel
            else:
                panels.placeholder(panel, otherwise[name])
        labelled.set_xlabel(curves.along_label)
        return plot.png(figure)


def _draw_plan(axes: Any, curves: Curves) -> None:
    for path, width in ((curves.reference, 2.5), (curves.estimate, 1)):
        x, y = path.points[:, curves.plan].T
        axes.plot(x, y, color=path.colour, linewidth=width, label=path.name)
        axes.plot(x[:1], y[:1], "o", color=path.colour)
    across, up = (curves.axis_names[axis] for axis in curves.plan)
    axes.set(xlabel=across, ylabel=up, title="Paths; a dot marks each start")
    axes.set_aspect("equal", "datalim")
    axes.legend(frameon=False)
