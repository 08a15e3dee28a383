"""`regcli traj`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Device, Json, Quiet, conclude, print_bytes, print_json
from regcli.cli.flags import FIT, MODEL, READING, WRITING, flag

_TIME = "Pairing the poses"
_FITTING = (
    "model",
    "scale",
    "scale_range",
    "scale_rule",
    "yaw_only",
    "up",
    "loss",
    "delta",
    "max_iters",
    "tol",
    "seed",
)

Model = Annotated[
    str | None,
    flag(MODEL, flags.MODELS, "With a scale, rigid, or rigid at a held scale.  [default: sim3]"),
]
Offset = Annotated[
    str, flag(_TIME, "auto|SECONDS", "Added to the estimate's times; auto searches for it.")
]


def traj(
    context: Context,
    estimate: Annotated[
        str, Argument(metavar="ESTIMATE", help="The trajectory to move; - for standard input.")
    ],
    reference: Annotated[
        str, Argument(metavar="REFERENCE", help="The trajectory to move it onto.")
    ],
    output: flags.Output = None,
    format: flags.Format = None,
    aligned: Annotated[str | None, flag(WRITING, "FILE", "The moved estimate, whole.")] = None,
    residuals: Annotated[
        str | None, flag(WRITING, "FILE", "The ATE of each pose: .npy .txt .csv .ply.")
    ] = None,
    report: flags.Report = None,
    plot: Annotated[
        str | None, flag(WRITING, "FILE.png", "A picture of the paths and the error.")
    ] = None,
    model: Model = None,
    scale: flags.Scale = None,
    scale_range: flags.ScaleRange = None,
    scale_rule: flags.ScaleRule = "umeyama",
    yaw_only: flags.YawOnly = False,
    up: flags.Up = "z",
    loss: flags.Loss = "l2",
    delta: flags.Delta = "auto",
    max_iters: flags.MaxIters = 50,
    tol: Annotated[float, flag(FIT, "T", flags.TOL_HELP)] = 1e-7,
    seed: flags.Seed = 0,
    time_offset: Offset = "0",
    max_offset: Annotated[float | None, flag(_TIME, "SECONDS", "Bound that search.")] = None,
    max_time_diff: Annotated[
        float, flag(_TIME, "SECONDS", "How near in time a partner must be.")
    ] = 0.01,
    rpe_delta: Annotated[int, flag(_TIME, "N", "The RPE's step, in paired poses.")] = 1,
    estimate_format: Annotated[
        str | None, flag(READING, flags.POSE_FORMATS, "The estimate's format.")
    ] = None,
    reference_format: Annotated[
        str | None, flag(READING, flags.POSE_FORMATS, "The reference's format.")
    ] = None,
    decimal: flags.Decimal = None,
    device: Device = None,
    force: flags.Force = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Align a trajectory to its reference, and measure ATE and RPE.

    Reads TUM, KITTI, EuRoC, COLMAP's images.txt and DA3's camera_poses.txt. Prints the 4x4 matrix of
    reference = s R estimate + t. The defaults give the figures of `evo_ape -as`, and --model se3 those of -a.

    \b
    Examples:
      regcli traj traj_estimate.txt traj_reference.txt --aligned aligned.txt
      regcli traj traj_estimate.txt traj_reference.txt --loss auto --time-offset auto
      regcli traj traj_estimate.txt traj_reference.txt --json | jq .residuals.rmse
    """
    from regcli.core.errors import InputError
    from regcli.core.options import Options
    from regcli.core.stages import Stages
    from regcli.io import trajectories
    from regcli.io.hints import Hints
    from regcli.jobs.traj import report as reporting
    from regcli.jobs.traj.run import Timing, compare
    from regcli.report.outputs import Outputs, encode_transform
    from regcli.report.plain import Progress

    options = Options(**flags.given(context, *_FITTING, "device"))
    timing, hints = (
        Timing(time_offset, max_offset, max_time_diff, rpe_delta),
        Hints(decimal=decimal),
    )
    if estimate == reference == "-":
        raise InputError("only one input can be '-', standard input; save the other to a file")
    output, printed = flags.transform_outputs(output, format, json)
    outputs = Outputs(output, format, report, residuals, aligned, plot)
    outputs.check([estimate, reference], of_cloud=False)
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
        print_bytes(encode_transform(result, printed, reporting.as_dict(found)))
    if result.transform and not quiet:
        reporting.print_summary(found)
    conclude(result.warnings, result.reason)
