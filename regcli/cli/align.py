"""`regcli align`."""

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import (
    Device,
    Json,
    Quiet,
    conclude,
    is_large,
    print_bytes,
    print_json,
    start_cuda_early,
)
from regcli.cli.flags import FIT, MODEL, ROWS, WRITING, choice, flag
from regcli.core.errors import AlignmentError
from regcli.core.options import MIN_CONFIDENCE
from regcli.io.formats import readable_titles
from regcli.report.progress import Progress

Source = Annotated[str, Argument(metavar="SOURCE", help="The cloud to move; - for standard input.")]
Target = Annotated[
    str,
    Argument(metavar="TARGET", help=f"The cloud to move it onto. Each is {readable_titles()}."),
]

Aligned = Annotated[str | None, flag(WRITING, "FILE", "The moved source, with every row.")]
Residuals = Annotated[
    str | None, flag(WRITING, "FILE", "A residual per point: .npy .txt .csv .ply .las .laz.")
]
Plot = Annotated[str | None, flag(WRITING, "FILE.png", "The report as one picture.")]

_MODEL_HELP = (
    "With a scale, rigid, or rigid at a held scale.  [default: sim3 for paired rows, else se3]"
)
Model = Annotated[str | None, choice(MODEL, flags.MODEL_NAMES, _MODEL_HELP)]
Pairing = Annotated[
    str, choice(FIT, flags.PAIRING_NAMES, "Whether row i matches row i; auto tests it on the data.")
]
Init = Annotated[
    str, flag(FIT, flags.STARTS, "The start; auto searches for it, and lsq needs paired rows.")
]
MaxIters = Annotated[
    int, flag(FIT, "N", "Refits after the first fit, at most; 0 measures --init as it is.")
]
Tol = Annotated[
    float | None, flag(FIT, "T", flags.TOL_HELP + "  [default: 1e-7 for paired rows, else 1e-4]")
]

Weights = Annotated[str | None, flag(ROWS, "FILE", "A weight per pair: NPY, NPZ or text.")]
SourceConf = Annotated[str | None, flag(ROWS, "FILE", "The source's confidence map.")]
TargetConf = Annotated[
    str | None, flag(ROWS, "FILE", "The target's confidence map; give both or neither.")
]


def align(
    context: Context,
    source: Source,
    target: Target,
    output: flags.Output = None,
    format: flags.Format = None,
    aligned: Aligned = None,
    residuals: Residuals = None,
    report: flags.Report = None,
    plot: Plot = None,
    model: Model = None,
    scale: flags.Scale = None,
    scale_range: flags.ScaleRange = None,
    scale_rule: flags.ScaleRule = "symmetric",
    yaw_only: flags.YawOnly = False,
    up: flags.Up = "z",
    pairing: Pairing = "auto",
    init: Init = "auto",
    loss: flags.Loss = "auto",
    delta: flags.Delta = "auto",
    max_iters: MaxIters = 50,
    tol: Tol = None,
    seed: flags.Seed = 0,
    min_confidence: flags.MinConfidence = MIN_CONFIDENCE,
    weights: Weights = None,
    source_conf: SourceConf = None,
    target_conf: TargetConf = None,
    method: flags.Method = "gicp",
    voxel: flags.Voxel = "auto",
    max_distance: flags.MaxDistance = "auto",
    crop: flags.Crop = None,
    range: flags.Range = None,
    columns: flags.Columns = None,
    decimal: flags.Decimal = None,
    bin_columns: flags.BinColumns = None,
    intrinsics: flags.Intrinsics = None,
    depth_scale: flags.DepthScale = None,
    device: Device = None,
    force: flags.Force = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Find the transform that moves one cloud onto another.

    Prints the 4x4 matrix of target = s R source + t, or exits with 3 and the reason. The clouds
    need no matching rows and no start. FILE:KEY picks an array of an NPZ.

    \b
    Examples:
      regcli align src.ply tgt.ply -o transform.txt --aligned moved.ply
      regcli align src.ply tgt.ply --json | jq .scale
      regcli align scan_a.ply scan_b.ply --report check.html
    """
    start_cuda_early(device, is_large(source))
    from regcli import api
    from regcli.report import document, outputs

    output, stdout_format = flags.transform_outputs(output, format, json)
    # Every flag but --json and --quiet is a keyword of `regcli.align`. The context holds the
    # parser's own values, in which an absent --scale-range may be () and not None.
    keywords = dict(context.params)
    keywords.update(output=output, scale_range=scale_range)
    del keywords["json"], keywords["quiet"]
    try:
        with Progress(quiet) as progress:
            result = api.align(**keywords, progress=progress)
    except AlignmentError as refusal:
        result = refusal.result

    if json:
        print_json(document.as_dict(result))
    elif result.transform:
        print_bytes(outputs.encode_transform(result, stdout_format))
    if result.transform and not quiet:
        from regcli.report.terminal import print_summary

        print_summary(result)
    conclude(result.warnings, result.reason)
