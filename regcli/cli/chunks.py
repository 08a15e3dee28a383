"""`regcli chunks`."""

from __future__ import annotations

import os
from typing import Annotated

import typer
from typer import Argument, Option

from regcli.cli.common import Device, Json, Loss, MaxIters, Quiet, ScaleRule, print_bytes, print_json, warn


def chunks(
    folder: Annotated[str, Argument(metavar="DIR", help="The run's output folder, or a folder of chunk files.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="Where the poses, cloud and report go.")],
    overlap: Annotated[
        int | None, Option(metavar="N", min=1, help="Frames that neighbours share.  [default: found from the run]")
    ] = None,
    no_loops: Annotated[bool, Option("--no-loops", help="Chain the neighbours, and read no loop file.")] = False,
    loop_tolerance: Annotated[
        float | None,
        Option(metavar="SHARE", help="The strain that a loop may add, as a share of the scene.  [default: 0.05]"),
    ] = None,
    model: Annotated[
        str, Option(metavar="sim3|se3|scale+se3", help="With scale, rigid, or one robust scale per fit.")
    ] = "sim3",
    scale_rule: ScaleRule = "symmetric",
    init: Annotated[str, Option(metavar="auto|lsq", help="The start of each fit; auto searches for it.")] = "auto",
    loss: Loss = "auto",
    delta: Annotated[str, Option(metavar="auto|D", help="The loss's width, in the earlier chunk's units.")] = "auto",
    max_iters: MaxIters = 50,
    tol: Annotated[
        float | None,
        Option(metavar="T", help="Stop when a refit moves points by this share of the scene.  [default: 1e-7]"),
    ] = None,
    sample: Annotated[
        float, Option(metavar="SHARE", help="The share of confident pixels in the merged cloud; 0 for no cloud.")
    ] = 0.015,
    min_conf: Annotated[
        float, Option(metavar="SHARE", help="The merged cloud's least confidence, as a share of its chunk's mean.")
    ] = 0.75,
    seed: Annotated[int, Option(metavar="N", help="Seeds the search and the sample.")] = 0,
    device: Device = None,
    json: Json = False,
    force: Annotated[bool, Option("--force", help="Write the best attempt even on a refusal; exit stays 3.")] = False,
    quiet: Quiet = False,
) -> None:
    """Re-align a DA3-Streaming or VGGT-Long run.

    Reads its chunk and loop files (pickles, of which no code is run, or NPZ). Writes camera_poses.txt, intrinsic.txt,
    merged.ply and report.json. Prints each chunk's 4x4 matrix onto chunk 0 as one row, or exits with 3 and the reason.

    \b
    Examples:
      regcli chunks exps/kitti_07 -o realigned
      regcli chunks exps/kitti_07 -o realigned --json | jq '.seams[].relative_residual'
    """
    from regcli.backends.choice import Request
    from regcli.core.errors import AlignmentError, InputError
    from regcli.core.options import Options
    from regcli.core.stages import Stages
    from regcli.io.chunk_run import find_run
    from regcli.io.files import writing
    from regcli.pipelines.chunks import realign
    from regcli.report import chunk_files, document
    from regcli.report.chunks import as_dict, print_summary
    from regcli.report.plain import Progress, say

    if init not in ("auto", "lsq"):
        raise InputError(f"--init cannot be {init!r} for chunks; choose from auto, lsq")
    if not 0 <= sample <= 1:
        raise InputError(f"--sample must be from 0 to 1, and not {sample!r}")
    if not 0 <= min_conf < float("inf"):
        raise InputError(f"--min-conf must be a number, 0 or more, and not {min_conf!r}")
    if loop_tolerance is not None and not 0 < loop_tolerance < float("inf"):
        raise InputError(f"--loop-tolerance must be a positive number, and not {loop_tolerance!r}")
    options = Options(
        model=model, scale_rule=scale_rule, init=init, loss=loss, delta=delta, max_iters=max_iters, tol=tol, seed=seed,
        device=device,
    ).for_pairing("rows")  # fmt: skip
    Request.parse(options.device)
    run = find_run(folder)
    chunk_files.prepare(output, run)

    written, points = [], None
    with Progress(quiet) as progress:
        stages = Stages(progress)
        found = realign(run, options, stages, overlap, not no_loops, loop_tolerance)
        if found.reason and not force:
            found.poses = None
        if found.poses:
            with stages("write", "writing the poses and the cloud"):
                if sample:
                    points = chunk_files.write_cloud(output, found, sample, min_conf)
                    written.append(chunk_files.CLOUD)
                written += chunk_files.write_cameras(output, found)
    written.append(chunk_files.REPORT)
    if points == 0:
        found.warnings.append("the merged cloud has no points; raise --sample, or lower --min-conf")
    if stale := [n for n in chunk_files.NAMES if n not in written and os.path.exists(os.path.join(output, n))]:
        found.warnings.append(f"{output}: left from an earlier run, and not part of this result: {', '.join(stale)}")
    shown = ("model", "scale_rule", "init", "loss", "delta", "max_iters", "tol", "seed", "device")
    settings = {"folder": folder, "output": output, "overlap": found.overlap, "no_loops": no_loops, "sample": sample}
    settings |= {"min_conf": min_conf, "loop_tolerance": loop_tolerance} | {
        name: getattr(options, name) for name in shown
    }
    report = as_dict(found) | {"points": points, "files": written, "settings": settings, "timings": stages.seconds}
    with writing(os.path.join(output, chunk_files.REPORT)) as file:
        file.write(document.encode(report))

    if json:
        print_json(report)
    elif found.poses:
        print_bytes(chunk_files.rows_of(pose.matrix for pose in found.poses))
    if not quiet:
        print_summary(found, output, written)
    warn(found.warnings)
    if found.reason:
        say("failed", found.reason)
        raise typer.Exit(AlignmentError.exit_code)
