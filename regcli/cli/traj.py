"""`regcli traj`."""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Argument, Option

from regcli.cli.common import (
    Device,
    Json,
    MaxIters,
    Quiet,
    Scale,
    ScaleRange,
    ScaleRule,
    Up,
    YawOnly,
    print_bytes,
    print_json,
    warn,
)

Format = Annotated[str | None, Option(metavar="NAME", help="tum, kitti, euroc, colmap or da3.  [default: by content]")]


def traj(
    estimate: Annotated[str, Argument(metavar="ESTIMATE", help="The trajectory to move; - for standard input.")],
    reference: Annotated[str, Argument(metavar="REFERENCE", help="The trajectory to move it onto.")],
    model: Annotated[
        str | None, Option(metavar="sim3|se3|scale+se3", help="With scale, rigid, or a held scale.  [default: sim3]")
    ] = None,
    scale: Scale = None,
    scale_range: ScaleRange = None,
    scale_rule: ScaleRule = "umeyama",
    yaw_only: YawOnly = False,
    up: Up = "z",
    loss: Annotated[
        str, Option(metavar="auto|l2|huber|cauchy|tukey|gm", help="l2 is evo's fit; auto survives bad poses.")
    ] = "l2",
    delta: Annotated[str, Option(metavar="auto|D", help="The loss's width, in the reference's units.")] = "auto",
    max_iters: MaxIters = 50,
    tol: Annotated[float, Option(metavar="T", help="Stop when a refit moves poses by this share of the path.")] = 1e-7,
    time_offset: Annotated[str, Option(metavar="auto|SECONDS", help="Added to the estimate's times.")] = "0",
    max_offset: Annotated[float | None, Option(metavar="SECONDS", help="Bound the search of auto.")] = None,
    max_time_diff: Annotated[float, Option(metavar="SECONDS", help="How near in time a partner must be.")] = 0.01,
    rpe_delta: Annotated[int, Option(metavar="N", help="The RPE's step, in paired poses.")] = 1,
    estimate_format: Format = None,
    reference_format: Format = None,
    decimal: Annotated[str | None, Option(metavar=".|,", help="The decimal mark, where it is unclear.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the robust search.")] = 0,
    device: Device = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Write the transform.")] = None,
    format: Annotated[
        str | None,
        Option(metavar="matrix|json|npy|colmap|pdal", help="The form of -o (else by its extension), or of stdout."),
    ] = None,
    json: Json = False,
    report: Annotated[
        str | None, Option(metavar="FILE.json|.html", help="Write the report, also on a refusal.")
    ] = None,
    residuals: Annotated[str | None, Option(metavar="FILE", help="The ATE of each pose: .npy .txt .csv .ply.")] = None,
    aligned: Annotated[str | None, Option(metavar="FILE", help="Write the moved estimate, whole.")] = None,
    plot: Annotated[str | None, Option(metavar="FILE.png", help="Draw the paths and the error.")] = None,
    force: Annotated[bool, Option("--force", help="Give the best transform even on a refusal; exit stays 3.")] = False,
    quiet: Quiet = False,
) -> None:
    """Align a trajectory to its reference, and measure ATE and RPE.

    Reads TUM, KITTI, EuRoC, COLMAP's images.txt and DA3's camera_poses.txt. Prints the 4x4 matrix of
    reference = s R estimate + t. The defaults give the figures of `evo_ape -as`, and --model se3 those of -a.

    \b
    Examples:
      regcli traj estimate.txt groundtruth.txt --aligned aligned.txt --plot ate.png
      regcli traj estimate.txt groundtruth.txt --loss auto --time-offset auto
      regcli traj estimate.txt data.csv --model se3 --json | jq .residuals.rmse
    """
    from dataclasses import replace

    from regcli.core.errors import AlignmentError, InputError
    from regcli.core.options import Options
    from regcli.core.stages import Stages
    from regcli.io import trajectories
    from regcli.io.files import check_outputs
    from regcli.io.hints import Hints
    from regcli.pipelines.trajectory import Timing, compare
    from regcli.report import trajectory as reporting
    from regcli.report.outputs import Outputs
    from regcli.report.plain import Progress, say

    options = Options(
        model=model, scale=scale, scale_range=scale_range, scale_rule=scale_rule, yaw_only=yaw_only, up=up,
        loss=loss, delta=delta, max_iters=max_iters, tol=tol, seed=seed, device=device,
    )  # fmt: skip
    timing, hints = Timing(time_offset, max_offset, max_time_diff, rpe_delta), Hints(decimal=decimal)
    output = None if output == "-" else output
    if estimate == reference == "-":
        raise InputError("only one input can be '-', standard input; save the other to a file")
    if json and output is None and format not in (None, "json"):
        raise InputError(f"--json and --format {format} both set what standard output carries; add -o FILE")
    if aligned == "-":
        raise InputError("standard output carries the transform, so --aligned cannot be '-'; name a file")
    outputs = Outputs(output, format, report, residuals, aligned, plot)
    check_outputs(filter(None, (output, report, residuals, aligned, plot)), [estimate, reference])
    replace(outputs, aligned=None).check([])
    with Progress(quiet) as progress:
        stages = Stages(progress)
        with stages("read", "reading the trajectories"):
            source = trajectories.read_trajectory(estimate, estimate_format, hints.decimal)
            target = trajectories.read_trajectory(reference, reference_format, hints.decimal)
        if aligned:
            trajectories.output_format(aligned, source)
        found = compare(source, target, options, timing, stages)
        result, attempt = found.result, found.result.transform
        result.settings |= {"source": estimate, "target": reference}
        if not (result.ok or force):
            result.transform = None
        reporting.write(found, outputs, stages, attempt)
    if json:
        print_json(reporting.as_dict(found))
    elif result.transform:
        print_bytes(reporting.encode_transform(found, format if format and output is None else "matrix"))
    if result.transform and not quiet:
        reporting.print_summary(found)
    warn(result.warnings)
    if result.reason:
        say("failed", result.reason)
        raise typer.Exit(AlignmentError.exit_code)
