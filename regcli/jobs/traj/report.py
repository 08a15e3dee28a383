"""A comparison of trajectories as JSON, terminal text and files."""

from __future__ import annotations

from typing import Any

from regcli.core.cloud import Cloud
from regcli.core.stages import Stages
from regcli.core.trajectory import Trajectory
from regcli.io.files import writing
from regcli.io.trajectories import write_trajectory
from regcli.jobs.traj import content
from regcli.jobs.traj.comparison import Comparison
from regcli.report import document
from regcli.report.outputs import Outputs


def as_dict(comparison: Comparison) -> dict[str, Any]:
    """The JSON report: that of `align`, and the keys that docs/traj.md describes."""
    report = document.as_dict(comparison.result)
    ate, projection = comparison.ate, comparison.projection
    if report["residuals"] and ate:
        report["residuals"] |= ate["translation"]
    return report | {
        "association": comparison.association,
        "interpolated": comparison.pairs.interpolated if comparison.pairs else None,
        "time_offset": comparison.time_offset,
        "crs": projection.name if projection else None,
        "crs_origin": projection.origin if projection else None,
        "extrinsic": comparison.extrinsic.as_dict() if comparison.extrinsic else None,
        "rotations": comparison.finding.code if comparison.finding else None,
        "ate": ate,
        "rpe": comparison.rpe,
        "drift": comparison.drift,
        "estimate": _describe(comparison.estimate),
        "reference": _describe(comparison.reference),
    }


def _describe(poses: Trajectory) -> dict[str, Any]:
    return {"format": poses.format, "poses": len(poses), "path_length": poses.path_length}


def write(comparison: Comparison, outputs: Outputs, stages: Stages) -> None:
    """Without a transform, only the report and the plot are written, and show the refused fit.

    What a file cannot hold is added to the warnings.
    """
    result = comparison.result
    if result.transform and outputs.aligned:
        moved = comparison.estimate.moved(result.transform)
        result.warnings += write_trajectory(outputs.aligned, moved)
    Outputs(residuals=outputs.residuals).write(result, Cloud(comparison.estimate.positions), stages)
    outputs.write_documents(result, as_dict(comparison))
    if not outputs.pictures:
        return

    from regcli.jobs.traj import page, plot

    with stages("draw", "drawing"):
        if outputs.report and outputs.page:
            with writing(outputs.report) as file:
                file.write(page.render(comparison))
        if outputs.plot:
            with writing(outputs.plot) as file:
                file.write(plot.render(comparison))


def print_summary(comparison: Comparison) -> None:
    from rich.text import Text

    from regcli.report import terminal

    result = comparison.result
    method = content.method(comparison)
    headline = terminal.verdict(result.ok, method)
    if result.ok and result.model == "none":
        headline = Text.assemble(("compared ", "bold green"), (method, "dim"))
    console = terminal.console()
    console.print(headline)
    console.print(terminal.facts(content.facts(comparison) + content.error_facts(comparison)))
