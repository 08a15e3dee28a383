"""`regcli traj`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from regcli.cli import flags
from regcli.cli.common import Device, Json, Quiet, conclude, print_bytes, print_json
from regcli.cli.flags import FIT, MODEL, READING, WRITING, choice, flag
from regcli.report.progress import Progress

TIME = "Pairing the poses"

Estimate = Annotated[
    str, Argument(metavar="ESTIMATE", help="The trajectory to move; - for standard input.")
]
Reference = Annotated[str, Argument(metavar="REFERENCE", help="The trajectory to move it onto.")]

Aligned = Annotated[str | None, flag(WRITING, "FILE", "The moved estimate, whole.")]
Residuals = Annotated[
    str | None, flag(WRITING, "FILE", "The ATE of each pose: .npy .txt .csv .ply.")
]
Plot = Annotated[str | None, flag(WRITING, "FILE.png", "A picture of the paths and the error.")]

_MODEL_HELP = "With a scale, rigid, or rigid at a held scale.  [default: sim3]"
Model = Annotated[str | None, choice(MODEL, flags.MODEL_NAMES, _MODEL_HELP)]
Tol = Annotated[float, flag(FIT, "T", flags.TOL_HELP)]

TimeOffset = Annotated[
    str, flag(TIME, "auto|SECONDS", "Added to the estimate's times; auto searches for it.")
]
MaxOffset = Annotated[float | None, flag(TIME, "SECONDS", "Bound that search.")]
MaxTimeDiff = Annotated[float, flag(TIME, "SECONDS", "How near in time a partner must be.")]
RpeDelta = Annotated[int, flag(TIME, "N", "The RPE's step, in paired poses.")]

EstimateFormat = Annotated[
    str | None, choice(READING, flags.POSE_FORMAT_NAMES, "The estimate's format.")
]
ReferenceFormat = Annotated[
    str | None, choice(READING, flags.POSE_FORMAT_NAMES, "The reference's format.")
]


def traj(
    estimate: Estimate,
    reference: Reference,
    output: flags.Output = None,
    format: flags.Format = None,
    aligned: Aligned = None,
    residuals: Residuals = None,
    report: flags.Report = None,
    plot: Plot = None,
    model: Model = None,
    scale: flags.Scale = None,
    scale_range: flags.ScaleRange = None,
    scale_rule: flags.ScaleRule = "umeyama",
    yaw_only: flags.YawOnly = False,
    up: flags.Up = "z",
    loss: flags.Loss = "l2",
    delta: flags.Delta = "auto",
    max_iters: flags.MaxIters = 50,
    tol: Tol = 1e-7,
    seed: flags.Seed = 0,
    time_offset: TimeOffset = "0",
    max_offset: MaxOffset = None,
    max_time_diff: MaxTimeDiff = 0.01,
    rpe_delta: RpeDelta = 1,
    estimate_format: EstimateFormat = None,
    reference_format: ReferenceFormat = None,
    decimal: flags.Decimal = None,
    device: Device = None,
    force: flags.Force = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Align a trajectory to its reference, and measure ATE and RPE.

    Reads TUM, KITTI, EuRoC, COLMAP's images.txt and DA3's camera_poses.txt. Prints the 4x4 matrix
    of reference = s R estimate + t. The defaults give the figures of `evo_ape -as`, and --model se3
    those of -a.

    \b
    Examples:
      regcli traj traj_estimate.txt traj_reference.txt --aligned aligned.txt
      regcli traj traj_estimate.txt traj_reference.txt --loss auto --time-offset auto
      regcli traj traj_estimate.txt traj_reference.txt --json | jq .residuals.rmse
    """
    from regcli.core.options import Options
    from regcli.jobs.traj.comparison import TimeOptions
    from regcli.jobs.traj.report import as_dict, print_summary
    from regcli.jobs.traj.run import run
    from regcli.report.outputs import Outputs, encode_transform

    options = Options(
        model=model,
        scale=scale,
        scale_range=scale_range,
        scale_rule=scale_rule,
        yaw_only=yaw_only,
        up=up,
        loss=loss,
        delta=delta,
        max_iters=max_iters,
        tol=tol,
        seed=seed,
        device=device,
    )
    time_options = TimeOptions(time_offset, max_offset, max_time_diff, rpe_delta)
    output, stdout_format = flags.transform_outputs(output, format, json)
    outputs = Outputs(output, format, report, residuals, aligned, plot)
    with Progress(quiet) as progress:
        comparison = run(
            estimate,
            reference,
            options,
            time_options,
            outputs,
            estimate_format=estimate_format,
            reference_format=reference_format,
            decimal=decimal,
            force=force,
            progress=progress,
        )

    result = comparison.result
    if json:
        print_json(as_dict(comparison))
    elif result.transform:
        print_bytes(encode_transform(result, stdout_format, as_dict(comparison)))
    if result.transform and not quiet:
        print_summary(comparison)
    conclude(result.warnings, result.reason)
