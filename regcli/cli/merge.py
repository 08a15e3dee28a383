"""`regcli merge`."""

from __future__ import annotations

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
    Quiet,
    print_bytes,
    print_json,
    warn,
)


def merge(
    scans: Annotated[list[str], Argument(metavar="SCAN...", help="Two clouds or more; the first sets the frame.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write into.")],
    model: Annotated[str, Option(metavar="se3|sim3", help="Rigid, or with a scale for each scan.")] = "se3",
    poses: Annotated[
        str | None, Option(metavar="FILE", help="A rough pose per scan: a trajectory, matrices or a merge's report.")
    ] = None,
    unordered: Annotated[bool, Option("--unordered", help="Scans in a row need not overlap.")] = False,
    loops: Annotated[int, Option(metavar="N", min=0, help="Loop closures to try per scan, at most.")] = 2,
    thin: Annotated[str | None, Option(metavar="auto|V", help="Keep one point per voxel in the merged cloud.")] = None,
    format: Annotated[str, Option(metavar="ply|pcd|las|...|none", help="The merged cloud's format.")] = "ply",
    method: Annotated[str, Option(metavar="gicp|plane|point", help="The error that ICP minimises.")] = "gicp",
    voxel: Annotated[str, Option(metavar="auto|V", help="The voxel of each pair's last stage.")] = "auto",
    max_distance: Annotated[
        str, Option(metavar="auto|D", help="How near a partner must be, in the last stage and for fitness.")
    ] = "auto",
    seed: Annotated[int, Option(metavar="N", help="Seeds the search.")] = 0,
    device: Device = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Register the pairs on this Dask cluster.")] = None,
    workers: Annotated[int | None, Option(metavar="N", min=1, help="Start a local Dask cluster for them.")] = None,
    columns: Columns = None,
    decimal: Decimal = None,
    bin_columns: BinColumns = None,
    intrinsics: Intrinsics = None,
    depth_scale: DepthScale = None,
    force: Annotated[
        bool, Option("--force", help="Write the attached scans even if some are not; exit stays 3.")
    ] = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Bring many scans into the first one's frame.

    Writes the poses, the merged cloud, the pose graph and a report into DIR, and prints each scan's 4x4 matrix on a
    line. Exits with 3, and names them, if some scans cannot be attached.

    \b
    Examples:
      regcli merge scans/*.ply -o merged --thin auto
      regcli merge scans/*.ply -o merged --poses odometry.txt --workers 4
      regcli merge pieces/*.ply -o merged --unordered --model sim3
    """
    from regcli.core.errors import AlignmentError, InputError
    from regcli.core.options import Options
    from regcli.core.stages import Stages
    from regcli.io.files import writing
    from regcli.io.graphs import numbers
    from regcli.io.hints import Hints
    from regcli.io.scan_poses import read_scan_poses
    from regcli.pipelines.scans import Plan, merge_scans
    from regcli.report import document, merged
    from regcli.report.plain import Progress, say

    _check(scans, output, model)
    try:
        cell = None if thin is None else Options(voxel=thin).voxel
    except InputError:
        raise InputError(f"--thin must be a positive number or 'auto', and not {thin!r}") from None
    fitting: dict[str, Any] = {"model": model, "method": method, "voxel": voxel}
    fitting |= {"max_distance": max_distance, "seed": seed, "device": device}
    reading: dict[str, Any] = {"columns": columns, "decimal": decimal, "bin_columns": bin_columns}
    reading |= {"intrinsics": intrinsics, "depth_scale": depth_scale}
    start = None if poses is None else read_scan_poses(poses, len(scans), model == "sim3")
    plan = Plan(scans, Options(**fitting), Hints(**reading), start, unordered, loops)
    paths = merged.prepare(output, format, [*scans, *filter(None, (poses, intrinsics))])
    with Progress(quiet) as progress:
        stages = Stages(progress)
        result = merge_scans(plan, stages, scheduler, workers)
        if answered := force or all(result.poses):
            with stages("write", "writing the files"):
                result.warnings += merged.write(paths, plan, result, cell)
    settings = {key: getattr(plan.options, key) for key in fitting} | reading | {"poses": poses, "thin": cell}
    settings |= {"unordered": unordered, "loops": loops, "scheduler": scheduler, "workers": workers}
    files = paths if answered else {"report": paths["report"]}
    report = merged.as_dict(plan, result)
    report |= {"files": files, "settings": settings, "timings": stages.seconds}
    with writing(paths["report"]) as file:
        file.write(document.encode(report))
    if json:
        print_json(report)
    elif answered:
        print_bytes("".join(numbers(matrix.ravel()) + "\n" for matrix in merged.matrices(result)).encode())
    if not quiet:
        say("merge", _summary(report) + f"; wrote {output if answered else paths['report']}")
    warn(report["warnings"])
    if report["reason"]:
        say("failed", report["reason"])
        raise typer.Exit(AlignmentError.exit_code)


def _check(scans: list[str], output: str, model: str) -> None:
    import os

    from regcli.core.errors import InputError
    from regcli.io.files import split_key

    if model not in ("se3", "sim3"):
        raise InputError(f"--model cannot be {model!r}; choose from se3, sim3")
    if output == "-":
        raise InputError("-o names a folder, and cannot be standard output; use --json for the report")
    for path in scans:
        file = split_key(path)[0]
        if os.path.isdir(file):
            raise InputError(f"{path}: this is a folder; name the scans in it, as in {os.path.join(path, '*.ply')}")
        if file != "-" and not os.path.exists(file):
            raise InputError(f"{path}: no such file; check the path")
        if not os.path.isfile(file):
            raise InputError(f"{path}: a scan is read more than once, so it cannot be a pipe; save it to a file")
    if len(scans) < 2:
        raise InputError("merging needs two scans or more; name them all")


def _summary(report: dict[str, Any]) -> str:
    kept = [edge for edge in report["edges"] if edge["status"] == "kept"]
    count, loops = len(report["scans"]), len(kept) - len(report["scans"]) + len(report["groups"])
    text = f"{count - len(report['unattached'])} of {count} scans attached; "
    text += f"{len(kept)} of {report['pairs_tried']} pairs kept, closing {loops} loops"
    return text + (f"; largest residual {max(edge['residual'] for edge in kept):.3g}" if loops else "")
