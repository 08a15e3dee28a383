"""`regcli merge`."""

from __future__ import annotations

import os
from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Device, Json, Quiet, conclude, print_bytes, print_json
from regcli.cli.flags import FIT, MODEL, WRITING, flag
from regcli.core.errors import InputError

_FITTING = "model", "method", "voxel", "max_distance", "seed", "device"

Poses = Annotated[
    str | None,
    flag(FIT, "FILE", "A rough pose per scan: a trajectory, matrices or a merge's report."),
]


def merge(
    context: Context,
    scans: Annotated[
        list[str], Argument(metavar="SCAN...", help="Two clouds or more; the first sets the frame.")
    ],
    output: flags.Folder,
    format: Annotated[
        str, flag(WRITING, f"{flags.CLOUD_FORMATS}|none", "The merged cloud's format.")
    ] = "ply",
    thin: Annotated[
        str | None, flag(WRITING, "auto|V", "Keep one point per voxel in the merged cloud.")
    ] = None,
    model: Annotated[str, flag(MODEL, "se3|sim3", "Rigid, or with a scale for each scan.")] = "se3",
    poses: Poses = None,
    unordered: Annotated[
        bool, flag(FIT, None, "Scans in a row need not overlap.", "--unordered")
    ] = False,
    loops: Annotated[int, flag(FIT, "N", "Loop closures to try per scan, at most.", min=0)] = 2,
    seed: flags.Seed = 0,
    method: flags.Method = "gicp",
    voxel: flags.Voxel = "auto",
    max_distance: flags.MaxDistance = "auto",
    scheduler: flags.Scheduler = None,
    workers: flags.Workers = None,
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
    """Bring many scans into the first one's frame.

    Writes the poses, the merged cloud, the pose graph and a report into DIR, and prints each scan's 4x4 matrix on a
    line. Exits with 3, and names them, if some scans cannot be attached; --force then writes the rest.

    \b
    Example:
      regcli merge scan_*.ply -o merged --thin auto
    """
    from regcli.backends.device import Request
    from regcli.core.options import Options, length
    from regcli.core.stages import Stages
    from regcli.io.hints import Hints
    from regcli.io.scan_poses import read_scan_poses
    from regcli.jobs.merge import files as merged_files
    from regcli.jobs.merge import report as merged
    from regcli.jobs.merge.run import Plan, merge_scans
    from regcli.report import document, folders
    from regcli.report.plain import Progress, say

    _check(scans, model)
    cell = None if thin is None else length("thin", thin)
    options, reading = Options(**flags.given(context, *_FITTING)), flags.reading(context)
    Request.parse(options.device)
    start = None if poses is None else read_scan_poses(poses, len(scans), model == "sim3")
    plan = Plan(scans, options, Hints(**reading), start, unordered, loops)
    paths = merged_files.prepare(output, format, [*scans, *filter(None, (poses, intrinsics))])
    with Progress(quiet) as progress:
        stages = Stages(progress)
        result = merge_scans(plan, stages, scheduler, workers)
        if answered := force or all(result.poses):
            with stages("write", "writing the files"):
                result.warnings += merged_files.write(paths, plan, result, cell)
    files = paths if answered else {"report": paths["report"]}
    result.warnings += folders.leftovers(
        output, merged_files.NAMES, map(os.path.basename, files.values())
    )
    settings = {key: getattr(plan.options, key) for key in _FITTING} | reading | {"thin": cell}
    settings |= flags.given(context, "poses", "unordered", "loops", "scheduler", "workers")
    report = merged.as_dict(plan, result)
    report |= {"files": files, "settings": settings, "timings": stages.seconds}
    document.write(paths["report"], report)
    if json:
        print_json(report)
    elif answered:
        print_bytes(folders.rows_of(merged_files.matrices(result)))
    if not quiet:
        say("merge", merged.summary(report) + f"; wrote {output if answered else paths['report']}")
    conclude(report["warnings"], report["reason"])


def _check(scans: list[str], model: str) -> None:
    from regcli.io.files import split_key

    if model not in ("se3", "sim3"):
        raise InputError(f"--model cannot be {model!r}; choose from se3, sim3")
    for path in scans:
        file = split_key(path)[0]
        if os.path.isdir(file):
            raise InputError(
                f"{path}: this is a folder; name the scans in it, as in {os.path.join(path, '*.ply')}"
            )
        if file != "-" and not os.path.exists(file):
            raise InputError(f"{path}: no such file; check the path")
        if not os.path.isfile(file):
            raise InputError(
                f"{path}: a scan is read more than once, so it cannot be a pipe; save it to a file"
            )
    if len(scans) < 2:
        raise InputError("merging needs two scans or more; name them all")
