"""`regcli traj`."""

from __future__ import annotations

from typing import Annotated, cast

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Device, Json, Quiet, conclude, print_bytes, print_json
from regcli.cli.flags import FIT, MODEL, READING, WRITING, choice, flag
from regcli.core.errors import AlignmentError
from regcli.jobs.traj.options import POSITION_FORMATS
from regcli.report.progress import Progress

TIME = "Pairing the poses"
FRAMES = "Sensors and coordinates"

Estimate = Annotated[
    str, Argument(metavar="ESTIMATE", help="The trajectory to move; - for standard input.")
]
Reference = Annotated[
    str, Argument(metavar="REFERENCE", help="The poses or positions to move it onto.")
]

Aligned = Annotated[str | None, flag(WRITING, "FILE", "The moved estimate, whole.")]
Residuals = Annotated[
    str | None, flag(WRITING, "FILE", "The ATE of each pose: .npy .txt .csv .ply.")
]
Plot = Annotated[str | None, flag(WRITING, "FILE.png", "A picture of the paths and the errors.")]

_MODEL_HELP = "With a scale, rigid, or rigid at a held scale.  [default: sim3]"
Model = Annotated[str | None, choice(MODEL, flags.MODEL_NAMES, _MODEL_HELP)]
Tol = Annotated[float, flag(FIT, "T", flags.TOL_HELP)]

TimeOffset = Annotated[
    str, flag(TIME, "auto|SECONDS", "Added to the estimate's times; auto searches for it.")
]
MaxOffset = Annotated[float | None, flag(TIME, "SECONDS", "Bound that search.")]
MaxTimeDiff = Annotated[float, flag(TIME, "SECONDS", "How near in time a partner must be.")]
RpeDelta = Annotated[int, flag(TIME, "N", "The RPE's step, in paired poses.")]
_INTERPOLATE_HELP = (
    "Interpolate the denser path at the other's times.  "
    "[default: for positions, and where nearest times give too few pairs]"
)
Interpolate = Annotated[
    bool | None,
    flag(TIME, None, _INTERPOLATE_HELP, "--interpolate/--no-interpolate", show_default=False),
]

_EXTRINSIC_HELP = "The transform from the estimate's sensor to the reference's; auto estimates it."
Extrinsic = Annotated[str | None, flag(FRAMES, "auto|FILE", _EXTRINSIC_HELP)]
_CRS_HELP = "The projection for degrees.  [default: east, north, up about the first row]"
Crs = Annotated[str | None, flag(FRAMES, "EPSG:N", _CRS_HELP)]
NoAlign = Annotated[
    bool, flag(MODEL, None, "Fit nothing: measure the estimate where it lies.", "--no-align")
]

# Too many for the line of a flag, so they are listed in its help.
_FORMATS = flags.Choice((*flags.POSE_FORMAT_NAMES, *POSITION_FORMATS))
_FORMAT_HELP = f"The estimate's format: {', '.join(_FORMATS.choices)}."
EstimateFormat = Annotated[str | None, flag(READING, "FORMAT", _FORMAT_HELP, click_type=_FORMATS)]
ReferenceFormat = Annotated[
    str | None, flag(READING, "FORMAT", "The reference's format, likewise.", click_type=_FORMATS)
]


def traj(
    context: Context,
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
    no_align: NoAlign = False,
    loss: flags.Loss = "l2",
    delta: flags.Delta = "auto",
    max_iters: flags.MaxIters = 50,
    tol: Tol = 1e-7,
    seed: flags.Seed = 0,
    time_offset: TimeOffset = "0",
    max_offset: MaxOffset = None,
    max_time_diff: MaxTimeDiff = 0.01,
    interpolate: Interpolate = None,
    rpe_delta: RpeDelta = 1,
    extrinsic: Extrinsic = None,
    crs: Crs = None,
    estimate_format: EstimateFormat = None,
    reference_format: ReferenceFormat = None,
    decimal: flags.Decimal = None,
    device: Device = None,
    force: flags.Force = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Align a trajectory to its reference, and measure ATE and RPE.

    Reads poses (TUM, KITTI, EuRoC, COLMAP and more), and tables of positions by time or by image
    name, in lengths or in degrees. Prints the 4x4 matrix of reference = s R estimate + t. The
    defaults give the figures of `evo_ape -as`, and --model se3 those of -a.

    \b
    Examples:
      regcli traj traj_estimate.txt traj_reference.txt --aligned aligned.txt
      regcli traj traj_estimate.txt traj_reference.txt --loss auto --time-offset auto
      regcli traj traj_estimate.txt traj_reference.txt --extrinsic auto --report page.html
      regcli traj traj_estimate.txt traj_reference.txt --json | jq .residuals.rmse
    """
    import regcli
    from regcli.jobs.traj.report import print_summary
    from regcli.report.outputs import encode_transform

    output, stdout_format = flags.transform_outputs(output, format, json)
    given = {name: value for name, value in context.params.items() if name not in ("json", "quiet")}
    given["output"] = output
    try:
        with Progress(quiet) as progress:
            result = regcli.traj(**given, progress=progress)
    except AlignmentError as refusal:
        result = cast(regcli.TrajResult, refusal.result)

    if json:
        print_json(result.report)
    elif result.transform:
        print_bytes(encode_transform(result, stdout_format, result.report))
    if result.transform and result.comparison and not quiet:
        print_summary(result.comparison)
    conclude(result.warnings, result.reason)
