"""A comparison of trajectories as JSON, terminal text and files."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from regcli.core.cloud import Cloud
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io import transforms
from regcli.io.files import suffix, writing
from regcli.io.trajectories import write_trajectory
from regcli.pipelines.trajectory import Comparison
from regcli.report import document
from regcli.report.outputs import Outputs


def as_dict(found: Comparison) -> dict[str, Any]:
    report = document.as_dict(found.result)
    if report["residuals"]:
        report["residuals"] |= found.errors["ate"]["translation"]
    files = {
        role: {"format": poses.format, "poses": len(poses), "path_length": poses.path_length}
        for role, poses in (("estimate", found.estimate), ("reference", found.reference))
    }
    return report | {"association": found.association, "time_offset": found.time_offset} | found.errors | files


def encode_transform(found: Comparison, format: str) -> bytes:
    assert found.result.transform is not None
    return document.encode(as_dict(found)) if format == "json" else transforms.encode(found.result.transform, format)


def write(found: Comparison, outputs: Outputs, stages: Stages, attempt: Sim3 | None) -> None:
    """Without a transform, only the report and the plot are written. They show `attempt`, the refused fit."""
    result, is_page = found.result, suffix(outputs.report or "") in (".html", ".htm")
    if result.transform and outputs.aligned:
        result.warnings += write_trajectory(outputs.aligned, found.estimate.moved(result.transform))
    as_for_clouds = Outputs(residuals=outputs.residuals)
    source, target = Cloud(found.estimate.positions), Cloud(found.reference.positions)
    replace(as_for_clouds, report=outputs.report if is_page else None).write(result, source, stages, target, attempt)
    if result.transform and outputs.output:
        with writing(outputs.output) as file:
            file.write(encode_transform(found, transforms.output_format(outputs.output, outputs.format)))
    if outputs.report and not is_page:
        with writing(outputs.report) as file:
            file.write(document.encode(as_dict(found)))
    if outputs.plot:
        from regcli.report.trajectory_plot import render

        with stages("draw", "drawing"), writing(outputs.plot) as file:
            file.write(render(found, attempt))


def facts(found: Comparison) -> list[tuple[str, str]]:
    result = found.result
    pairs = f"{result.pairs:,} of {len(found.estimate):,} poses, by {found.association}"
    rows = [("pairs", pairs + f", offset {found.time_offset:+.4f} s" * bool(found.time_offset))]
    if result.transform:
        rows += [("scale", f"{result.transform.scale:.9g}"), ("rotation", f"{result.transform.degrees:.6g} degrees")]
        rows += [("translation", "  ".join(f"{value:.10g}" for value in result.transform.translation))]
    for name, errors in found.errors.items():
        for part, label in (("translation", ""), ("rotation_degrees", ", degrees")):
            if values := errors and errors[part]:
                words = (f"{key} {values[key]:.6g}" for key in ("rmse", "mean", "median", "std", "max"))
                rows.append((name.upper() + label, ", ".join(words)))
    if result.residuals and result.residuals.inlier_fraction < 1:
        left = result.residuals
        rows.append(("inliers", f"{left.inlier_fraction:.1%} within {left.threshold:.3g}, RMSE {left.inlier_rmse:.3g}"))
    return rows


def print_summary(found: Comparison) -> None:
    from rich.console import Console
    from rich.text import Text

    from regcli.report import terminal

    console, result = Console(stderr=True, soft_wrap=True, highlight=False), found.result
    console.print(
        Text("aligned", "bold green") if result.ok else Text("not trustworthy", "bold red"),
        Text(
            f"{found.estimate.format} onto {found.reference.format}, {result.model}, {result.settings['loss']}", "dim"
        ),
    )
    console.print(terminal.facts(facts(found)))
