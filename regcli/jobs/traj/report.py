"""A comparison of trajectories as JSON, terminal text and files."""

from __future__ import annotations

from typing import Any

from regcli.core.cloud import Cloud
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.files import writing
from regcli.io.trajectories import write_trajectory
from regcli.jobs.traj.run import Comparison
from regcli.report import document, wording
from regcli.report.outputs import Outputs


def as_dict(found: Comparison) -> dict[str, Any]:
    report = document.as_dict(found.result)
    if report["residuals"]:
        report["residuals"] |= found.errors["ate"]["translation"]
    files = {
        role: {"format": poses.format, "poses": len(poses), "path_length": poses.path_length}
        for role, poses in (("estimate", found.estimate), ("reference", found.reference))
    }
    return (
        report
        | {"association": found.association, "time_offset": found.time_offset}
        | found.errors
        | files
    )


def write(found: Comparison, outputs: Outputs, stages: Stages, attempt: Sim3 | None) -> None:
    """Without a transform, only the report and the plot are written. They show `attempt`, the refused fit."""
    result = found.result
    if result.transform and outputs.aligned:
        result.warnings += write_trajectory(outputs.aligned, found.estimate.moved(result.transform))
    as_for_clouds = Outputs(
        residuals=outputs.residuals, report=outputs.report if outputs.page else None
    )
    source, target = Cloud(found.estimate.positions), Cloud(found.reference.positions)
    as_for_clouds.write(result, source, stages, target, attempt)
    outputs.write_documents(result, as_dict(found))
    if outputs.plot:
        from regcli.jobs.traj.plot import render

        with stages("draw", "drawing"), writing(outputs.plot) as file:
            file.write(render(found, attempt))


def facts(found: Comparison) -> list[tuple[str, str]]:
    result = found.result
    pairs = f"{result.pairs:,} of {len(found.estimate):,} poses, by {found.association}"
    rows = [("pairs", pairs + f", offset {found.time_offset:+.4f} s" * bool(found.time_offset))]
    rows += wording.of_transform(result.transform)
    for name, errors in found.errors.items():
        for part, label in (("translation", ""), ("rotation_degrees", ", degrees")):
            if values := errors and errors[part]:
                words = (
                    f"{key} {values[key]:.6g}" for key in ("rmse", "mean", "median", "std", "max")
                )
                rows.append((name.upper() + label, ", ".join(words)))
    if result.residuals and result.residuals.inlier_fraction < 1:
        rows.append(("inliers", wording.inliers(result.residuals)))
    return rows


def print_summary(found: Comparison) -> None:
    from regcli.report import terminal

    console, result = terminal.console(), found.result
    how = f"{found.estimate.format} onto {found.reference.format}, {result.model}, {result.settings['loss']}"
    console.print(terminal.verdict(result.ok, how))
    console.print(terminal.facts(facts(found)))
