"""Two trajectories as one PNG: the paths from above, each coordinate over time, and the error."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj.report import facts
from regcli.jobs.traj.run import Comparison
from regcli.report import content, still


def render(found: Comparison, transform: Sim3 | None) -> bytes:
    result, moved = found.result, found.estimate.moved(transform or Sim3())
    with still.sheet((14, 10), 100, result) as figure:
        lines = [f"{label:14}{value}" for label, value in facts(found)]
        for note in [
            *filter(None, [result.reason]),
            *(f"Warning: {each}" for each in result.warnings[:3]),
        ]:
            lines += textwrap.wrap(content.text(note), 160, max_lines=2)
        figure.text(0.02, 0.945, "\n".join(lines), family="monospace", va="top")
        top = 0.91 - 0.016 * len(lines)
        grid = figure.add_gridspec(
            4, 2, left=0.06, right=0.98, bottom=0.06, top=top, hspace=0.25, wspace=0.16
        )
        _paths(figure.add_subplot(grid[:, 0]), moved, found.reference)
        _series([figure.add_subplot(grid[row, 1]) for row in range(4)], found, moved)
        return still.png(figure)


def _paths(axes: Any, moved: Trajectory, reference: Trajectory) -> None:
    finite = reference.positions[np.isfinite(reference.positions).all(axis=1)]
    across, along = sorted(np.argsort(finite.std(axis=0))[1:]) if len(finite) else (0, 1)
    for poses, name, colour in (
        (reference, "reference", content.TARGET),
        (moved, "estimate", content.SOURCE),
    ):
        axes.plot(
            poses.positions[:, across],
            poses.positions[:, along],
            color=colour,
            linewidth=1,
            label=name,
        )
        axes.plot(poses.positions[0, across], poses.positions[0, along], "o", color=colour)
    axes.set(xlabel="xyz"[across], ylabel="xyz"[along], title="Paths; a dot marks each start")
    axes.set_aspect("equal", "datalim")
    axes.legend(frameon=False)


def _series(panels: list[Any], found: Comparison, moved: Trajectory) -> None:
    reference, (own, partner) = found.reference, found.rows
    timed = found.association == "time"
    if timed:
        assert moved.stamps is not None and reference.stamps is not None
        lines = [
            (poses.stamps - reference.stamps.min(), poses.positions) for poses in (reference, moved)
        ]
        at = lines[1][0][own]
    else:
        at = np.arange(len(own))
        lines = [(at, reference.positions[partner]), (at, moved.positions[own])]
    for axis, axes in enumerate(panels[:3]):
        for (times, positions), colour in zip(lines, (content.TARGET, content.SOURCE), strict=True):
            axes.plot(times, positions[:, axis], color=colour, linewidth=1)
        axes.set_ylabel("xyz"[axis])
    errors = np.linalg.norm(moved.positions[own] - reference.positions[partner], axis=1)
    panels[3].plot(at, errors, color=content.BAD, linewidth=1)
    panels[3].set(
        ylabel="ATE",
        xlabel="seconds" if timed else "pair",
        xlim=panels[0].get_xlim(),
        ylim=(0, None),
    )
