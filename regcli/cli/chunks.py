"""`regcli chunks`."""

from __future__ import annotations

import os
from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Device, Json, Quiet, conclude, print_bytes, print_json
from regcli.cli.flags import FIT, MODEL, WRITING, flag
from regcli.core.errors import InputError

_RUN = "The run"
_FITTING = "model", "scale_rule", "init", "loss", "delta", "max_iters", "tol", "seed", "device"

Sample = Annotated[
    float,
    flag(WRITING, "SHARE", "The share of confident pixels in the merged cloud; 0 for no cloud."),
]
MinConf = Annotated[
    float, flag(WRITING, "SHARE", "The least confidence there, as a share of the chunk's mean.")
]
Overlap = Annotated[
    int | None,
    flag(_RUN, "N", "Frames that neighbours share.  [default: found from the run]", min=1),
]
NoLoops = Annotated[
    bool, flag(_RUN, None, "Chain the neighbours, and read no loop file.", "--no-loops")
]
LoopTolerance = Annotated[
    float | None,
    flag(
        _RUN, "SHARE", "The strain that a loop may add, as a share of the scene.  [default: 0.05]"
    ),
]


def chunks(
    context: Context,
    folder: Annotated[
        str, Argument(metavar="DIR", help="The run's output folder, or a folder of chunk files.")
    ],
    output: flags.Folder,
    sample: Sample = 0.015,
    min_conf: MinConf = 0.75,
    overlap: Overlap = None,
    no_loops: NoLoops = False,
    loop_tolerance: LoopTolerance = None,
    model: Annotated[
        str, flag(MODEL, flags.MODELS, "With a scale, rigid, or one robust scale per fit.")
    ] = "sim3",
    scale_rule: flags.ScaleRule = "symmetric",
    init: Annotated[
        str, flag(FIT, "auto|lsq", "The start of each fit; auto searches for it.")
    ] = "auto",
    loss: flags.Loss = "auto",
    delta: flags.Delta = "auto",
    max_iters: flags.MaxIters = 50,
    tol: Annotated[float | None, flag(FIT, "T", flags.TOL_HELP + "  [default: 1e-7]")] = None,
    seed: flags.Seed = 0,
    device: Device = None,
    force: flags.Force = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Re-align a DA3-Streaming or VGGT-Long run.

    Reads its chunk and loop files (pickles, of which no code is run, or NPZ). Writes camera_poses.txt, intrinsic.txt,
    merged.ply and report.json. Prints each chunk's 4x4 matrix onto chunk 0 as one row, or exits with 3 and the reason.

    \b
    Examples, for a run that was saved in the folder `run`:
      regcli chunks run -o realigned
      regcli chunks run -o realigned --json | jq '.seams[].relative_residual'
    """
    from regcli.backends.device import Request
    from regcli.core.options import Options
    from regcli.core.stages import Stages
    from regcli.jobs.chunks import files as chunk_files
    from regcli.jobs.chunks.report import as_dict, print_summary
    from regcli.jobs.chunks.run import realign
    from regcli.jobs.chunks.run_folder import find_run
    from regcli.report import document, folders
    from regcli.report.plain import Progress

    _check(init, sample, min_conf, loop_tolerance)
    options = Options(**flags.given(context, *_FITTING)).for_pairing("rows")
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
    found.warnings += folders.leftovers(output, chunk_files.NAMES, written)
    settings = flags.given(
        context, "folder", "output", "no_loops", "sample", "min_conf", "loop_tolerance"
    )
    settings |= {"overlap": found.overlap} | {name: getattr(options, name) for name in _FITTING}
    report = as_dict(found) | {
        "points": points,
        "files": written,
        "settings": settings,
        "timings": stages.seconds,
    }
    document.write(os.path.join(output, chunk_files.REPORT), report)

    if json:
        print_json(report)
    elif found.poses:
        print_bytes(folders.rows_of(pose.matrix for pose in found.poses))
    if not quiet:
        print_summary(found, output, written)
    conclude(found.warnings, found.reason)


def _check(init: str, sample: float, min_conf: float, loop_tolerance: float | None) -> None:
    if init not in ("auto", "lsq"):
        raise InputError(f"--init cannot be {init!r} for chunks; choose from auto, lsq")
    if not 0 <= sample <= 1:
        raise InputError(f"--sample must be from 0 to 1, and not {sample!r}")
    if not 0 <= min_conf < float("inf"):
        raise InputError(f"--min-conf must be a number, 0 or more, and not {min_conf!r}")
    if loop_tolerance is not None and not 0 < loop_tolerance < float("inf"):
        raise InputError(f"--loop-tolerance must be a positive number, and not {loop_tolerance!r}")
