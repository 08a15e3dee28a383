"""`regcli align`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags, startup
from regcli.cli.common import Device, Json, Quiet, conclude, print_bytes, print_json
from regcli.cli.flags import FIT, MODEL, ROWS, WRITING, flag

Model = Annotated[
    str | None,
    flag(
        MODEL,
        flags.MODELS,
        "With a scale, rigid, or rigid at a held scale.  [default: sim3 for paired rows, else se3]",
    ),
]
Pairing = Annotated[
    str, flag(FIT, flags.PAIRINGS, "Whether row i matches row i; auto tests it on the data.")
]
Init = Annotated[
    str, flag(FIT, flags.STARTS, "The start; auto searches for it, and lsq needs paired rows.")
]
Tol = Annotated[
    float | None, flag(FIT, "T", flags.TOL_HELP + "  [default: 1e-7 for paired rows, else 1e-4]")
]


def align(
    context: Context,
    source: Annotated[
        str, Argument(metavar="SOURCE", help="The cloud to move; - for standard input.")
    ],
    target: Annotated[str, Argument(metavar="TARGET", help="The cloud to move it onto.")],
    output: flags.Output = None,
    format: flags.Format = None,
    aligned: Annotated[str | None, flag(WRITING, "FILE", "The moved source.")] = None,
    residuals: Annotated[
        str | None, flag(WRITING, "FILE", "A residual per point: .npy .txt .csv .ply.")
    ] = None,
    report: flags.Report = None,
    plot: Annotated[str | None, flag(WRITING, "FILE.png", "The report as one picture.")] = None,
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
    max_iters: flags.MaxIters = 50,
    tol: Tol = None,
    seed: flags.Seed = 0,
    weights: Annotated[
        str | None, flag(ROWS, "FILE", "A weight per pair: NPY, NPZ or text.")
    ] = None,
    source_conf: Annotated[str | None, flag(ROWS, "FILE", "The source's confidence map.")] = None,
    target_conf: Annotated[
        str | None, flag(ROWS, "FILE", "The target's confidence map; give both or neither.")
    ] = None,
    method: flags.Method = "gicp",
    voxel: flags.Voxel = "auto",
    max_distance: flags.MaxDistance = "auto",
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

    Prints the 4x4 matrix of target = s R source + t, or exits with 3 and the reason. The clouds need no matching rows
    and no start. Reads PLY, PCD, LAS, LAZ, E57, NPY, NPZ (FILE:KEY picks an array), text, .bin, meshes and depth
    images.

    \b
    Examples:
      regcli align src.ply tgt.ply -o transform.txt --aligned moved.ply
      regcli align src.ply tgt.ply --json | jq .scale
      regcli align scan_a.ply scan_b.ply --report check.html
    """
    startup.wake_gpu(device, source)
    from regcli import api
    from regcli.core.errors import AlignmentError
    from regcli.report import document, outputs
    from regcli.report.plain import Progress

    output, printed = flags.transform_outputs(output, format, json)
    keywords = {key: value for key, value in context.params.items() if key not in ("json", "quiet")}
    keywords |= {"output": output, "scale_range": scale_range}
    try:
        with Progress(quiet) as progress:
            result = api.align(**keywords, progress=progress)
    except AlignmentError as refusal:
        result = refusal.result
    if json:
        print_json(document.as_dict(result))
    elif result.transform:
        print_bytes(outputs.encode_transform(result, printed))
    if result.transform and not quiet:
        from regcli.report.terminal import print_summary

        print_summary(result)
    conclude(result.warnings, result.reason)
