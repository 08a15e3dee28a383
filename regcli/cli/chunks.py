"""`regcli chunks`."""

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Device, Json, Quiet, conclude, print_bytes, print_json
from regcli.cli.flags import FIT, MODEL, WRITING, choice, flag

_RUN = "The run"  # a section of `--help`

RunFolder = Annotated[
    str, Argument(metavar="DIR", help="The run's output folder, or a folder of chunk files.")
]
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
_MODEL_HELP = "With a scale, rigid, or one robust scale per fit. The run's YAML sets the default."
Model = Annotated[str, choice(MODEL, flags.MODEL_NAMES, _MODEL_HELP)]
Init = Annotated[str, choice(FIT, ("auto", "lsq"), "The start of each fit; auto searches for it.")]
Tol = Annotated[float | None, flag(FIT, "T", flags.TOL_HELP + "  [default: 1e-7]")]


def chunks(
    context: Context,
    folder: RunFolder,
    output: flags.Folder,
    sample: Sample = 0.015,
    min_conf: MinConf = 0.75,
    overlap: Overlap = None,
    no_loops: NoLoops = False,
    loop_tolerance: LoopTolerance = None,
    model: Model = "sim3",
    scale_rule: flags.ScaleRule = "symmetric",
    init: Init = "auto",
    loss: flags.Loss = "auto",
    delta: flags.Delta = "auto",
    max_iters: flags.MaxIters = 50,
    tol: Tol = None,
    seed: flags.Seed = 0,
    device: Device = None,
    force: flags.Force = False,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Re-align a DA3-Streaming or VGGT-Long run.

    Reads its chunk and loop files (pickles, of which no code is run, or NPZ). Writes
    camera_poses.txt, intrinsic.txt, merged.ply and report.json. Prints each chunk's 4x4 matrix onto
    chunk 0 as one row, or exits with 3 and the reason.

    \b
    Examples, for a run that was saved in the folder `run`:
      regcli chunks run -o realigned
      regcli chunks run -o realigned --json | jq '.seams[].relative_residual'
    """
    from regcli.core.options import Options
    from regcli.jobs.chunks.report import print_summary
    from regcli.jobs.chunks.run import FIT_OPTIONS, ChunksJob, run_chunks
    from regcli.report.folders import rows_of
    from regcli.report.progress import Progress

    fit_options = flags.given(context, *FIT_OPTIONS)
    source = context.get_parameter_source("model")
    if source and source.name == "DEFAULT":
        del fit_options["model"]
    job = ChunksJob(
        folder,
        output,
        options=Options(**fit_options),
        sample=sample,
        min_conf=min_conf,
        overlap=overlap,
        no_loops=no_loops,
        loop_tolerance=loop_tolerance,
        force=force,
    )
    with Progress(quiet) as progress:
        done = run_chunks(job, progress)

    realigned = done.realigned
    if json:
        print_json(done.report)
    elif realigned.poses:
        print_bytes(rows_of(pose.matrix for pose in realigned.poses))
    if not quiet:
        print_summary(realigned, output, done.written)
    conclude(realigned.warnings, realigned.reason)
