"""`regcli merge`."""

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import (
    Device,
    Json,
    Quiet,
    conclude,
    print_bytes,
    print_json,
    start_cuda_early,
)
from regcli.cli.flags import FIT, MODEL, WRITING, choice, flag
from regcli.core.options import MIN_CONFIDENCE
from regcli.io import formats

Scans = Annotated[
    list[str],
    Argument(
        metavar="SCAN...",
        help="Two clouds or more, a folder of them or a recording; the first sets the frame.",
    ),
]
_FORMATS = (*(name for name in formats.WRITABLE if name != "stl"), "none")  # STL needs faces
Format = Annotated[str, choice(WRITING, _FORMATS, "The merged cloud's format.", unlisted=[""])]
Thin = Annotated[
    str | None, flag(WRITING, "auto|V", "Keep one point per voxel in the merged cloud.")
]
Plot = Annotated[
    str | None, flag(WRITING, "FILE.png", "A picture of the map, the path and the links.")
]
Model = Annotated[str, choice(MODEL, ("se3", "sim3"), "Rigid, or with a scale for each scan.")]
Poses = Annotated[
    str | None,
    flag(
        FIT, "FILE", "Rough poses, paired by time or by order: a trajectory, matrices or a report."
    ),
]
Extrinsic = Annotated[
    str | None, flag(FIT, "FILE", "The transform from the sensor to the body that --poses follow.")
]
NoDeskew = Annotated[
    bool,
    flag(FIT, None, "Ignore the points' times: the sweeps are de-skewed already.", "--no-deskew"),
]
Unordered = Annotated[bool, flag(FIT, None, "Scans in a row need not overlap.", "--unordered")]
Loops = Annotated[int, flag(FIT, "N", "Loop closures to try per scan or submap, at most.", min=0)]


def merge(
    context: Context,
    scans: Scans,
    output: flags.Folder,
    format: Format = "ply",
    thin: Thin = None,
    report: flags.Report = None,
    plot: Plot = None,
    model: Model = "se3",
    poses: Poses = None,
    extrinsic: Extrinsic = None,
    no_deskew: NoDeskew = False,
    unordered: Unordered = False,
    loops: Loops = 2,
    seed: flags.Seed = 0,
    min_confidence: flags.MinConfidence = MIN_CONFIDENCE,
    method: flags.Method = "gicp",
    voxel: flags.Voxel = "auto",
    max_distance: flags.MaxDistance = "auto",
    scheduler: flags.Scheduler = None,
    workers: flags.Workers = None,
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
    """Bring many scans into the first one's frame.

    Writes the poses, the merged cloud, the pose graph and a report into DIR, and prints each scan's
    4x4 matrix on a line. Exits with 3, and names them, if some scans cannot be attached; --force
    then writes every group.

    \b
    Example:
      regcli merge scan_*.ply -o merged --thin auto
    """
    start_cuda_early(device, scheduler is None and workers is None)
    import regcli
    from regcli.report.folders import rows_of
    from regcli.report.progress import Progress, say

    given = {name: value for name, value in context.params.items() if name not in ("json", "quiet")}
    try:
        with Progress(quiet) as progress:
            result = regcli.merge(**given, progress=progress)
    except regcli.MergeError as refusal:
        result = refusal.result

    if json:
        print_json(result.report)
    elif result.matrices is not None:
        print_bytes(rows_of(result.matrices))
    if not quiet:
        say("merge", result.summary)
    conclude(result.warnings, result.reason)
