"""`regcli align`."""

from __future__ import annotations

import os
import re
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from regcli.cli.common import (
    BinColumns,
    Columns,
    Decimal,
    DepthScale,
    Device,
    Intrinsics,
    Json,
    Loss,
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


def align(
    context: typer.Context,
    source: Annotated[str, Argument(metavar="SOURCE", help="The cloud to move; - for standard input.")],
    target: Annotated[str, Argument(metavar="TARGET", help="The cloud to move it onto.")],
    pairing: Annotated[
        str, Option(metavar="auto|rows|none", help="Whether row i matches row i; auto tests it.")
    ] = "auto",
    model: Annotated[
        str | None,
        Option(
            metavar="sim3|se3|scale+se3",
            help="With scale, rigid, or a held scale.  [default: sim3 for paired rows, else se3]",
        ),
    ] = None,
    scale: Scale = None,
    scale_range: ScaleRange = None,
    scale_rule: ScaleRule = "symmetric",
    yaw_only: YawOnly = False,
    up: Up = "z",
    init: Annotated[str, Option(metavar="auto|lsq|identity|FILE", help="The start; auto searches for it.")] = "auto",
    loss: Loss = "auto",
    delta: Annotated[str, Option(metavar="auto|D", help="The loss's width, in target units.")] = "auto",
    max_iters: MaxIters = 50,
    tol: Annotated[
        float | None,
        Option(
            metavar="T",
            help="Stop when a refit moves points by this share of the scene.  [default: 1e-7 by rows, else 1e-4]",
        ),
    ] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="A weight per pair: NPY, NPZ or text.")] = None,
    source_conf: Annotated[str | None, Option(metavar="FILE", help="The source's confidence map.")] = None,
    target_conf: Annotated[str | None, Option(metavar="FILE", help="The target's confidence map.")] = None,
    method: Annotated[
        str, Option(metavar="gicp|plane|point", help="Without pairs: the error that ICP minimises.")
    ] = "gicp",
    voxel: Annotated[
        str, Option(metavar="auto|V", help="Without pairs: the voxel of the last stage, in target units.")
    ] = "auto",
    max_distance: Annotated[
        str,
        Option(metavar="auto|D", help="Without pairs: how near a partner must be, in the last stage and for fitness."),
    ] = "auto",
    seed: Annotated[int, Option(metavar="N", help="Seeds the search.")] = 0,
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
    residuals: Annotated[str | None, Option(metavar="FILE", help="A residual per point: .npy .txt .csv .ply.")] = None,
    aligned: Annotated[str | None, Option(metavar="FILE", help="Write the moved source.")] = None,
    plot: Annotated[str | None, Option(metavar="FILE.png", help="Draw the report as one picture.")] = None,
    columns: Columns = None,
    decimal: Decimal = None,
    bin_columns: BinColumns = None,
    intrinsics: Intrinsics = None,
    depth_scale: DepthScale = None,
    force: Annotated[bool, Option("--force", help="Give the best transform even on a refusal; exit stays 3.")] = False,
    quiet: Quiet = False,
) -> None:
    """Find the transform that moves SOURCE onto TARGET.

    Prints the 4x4 matrix of target = s R source + t, or exits with 3 and the reason.

    \b
    Examples:
      regcli align src.ply tgt.ply -o transform.txt --aligned moved.ply
      regcli align scan.ply map.ply --model sim3
      regcli align a.npz:world_points b.npz:world_points --json | jq .scale
    """
    _wake_gpu(device, source)
    # Numba would import all of scipy.linalg, for a quarter of a second, to look for a BLAS that our loops do not use.
    sys.modules.setdefault("scipy.linalg.cython_blas", None)  # type: ignore[arg-type]
    from regcli import api
    from regcli.core.errors import AlignmentError, InputError
    from regcli.report import document, outputs
    from regcli.report.plain import Progress, say

    keywords: dict[str, Any] = {key: value for key, value in context.params.items() if key not in ("json", "quiet")}
    keywords["scale_range"] = scale_range
    if output == "-":
        keywords["output"] = output = None
    if json and output is None and format not in (None, "json"):
        raise InputError(f"--json and --format {format} both set what standard output carries; add -o FILE")
    try:
        with Progress(quiet) as progress:
            result = api.align(**keywords, progress=progress)
    except AlignmentError as refusal:
        result = refusal.result
    if json:
        print_json(document.as_dict(result))
    elif result.transform:
        print_bytes(outputs.encode_transform(result, format if format and output is None else "matrix"))
    if result.transform and not quiet:
        from regcli.report.terminal import print_summary

        print_summary(result)
    warn(result.warnings)
    if result.reason:
        say("failed", result.reason)
        raise typer.Exit(AlignmentError.exit_code)


def _wake_gpu(device: str | None, source: str) -> None:
    """CUDA takes longer to start than anything else here, so it starts while NumPy loads."""
    device = device or os.environ.get("REGCLI_DEVICE") or "auto"
    forced = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)
    if forced or (device == "auto" and os.path.isfile(source) and os.path.getsize(source) > 32 << 20):
        from regcli_kernels.driver import wake

        wake(int(forced[1] or 0) if forced else 0)
