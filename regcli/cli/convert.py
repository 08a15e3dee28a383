"""`regcli convert`."""

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Json, Quiet, print_json, share_stdout, warn
from regcli.cli.flags import POINTS, WRITING, choice, flag
from regcli.core.errors import InputError
from regcli.io import formats
from regcli.io.pose_formats import TRAJECTORY_FORMATS
from regcli.report.progress import Progress

Source = Annotated[
    str,
    Argument(
        metavar="IN",
        help="A cloud, a trajectory, a BAG:TOPIC or a COLMAP folder; - for standard input.",
    ),
]
Destination = Annotated[
    str | None,
    Argument(
        metavar="OUT",
        help="The file to write, or a new folder for a COLMAP model or a topic's scans; "
        "- for standard output.",
    ),
]
Output = Annotated[str | None, flag(WRITING, "FILE", "Another way to give OUT.", "--output", "-o")]
Format = Annotated[
    str | None,
    choice(
        WRITING,
        (*formats.WRITABLE, *TRAJECTORY_FORMATS),
        f"OUT's format, if not its extension's. Those from {TRAJECTORY_FORMATS[0]} on are for "
        "trajectories.",
        unlisted=[""],  # as if the flag were absent
    ),
]
Encoding = Annotated[
    str | None,
    choice(
        WRITING,
        formats.ENCODING_NAMES,
        "For PLY (not compressed), PCD (not big-endian) and a COLMAP model (neither); records "
        "keeps the fields in an NPY.  [default: as IN has it, else binary]",
    ),
]
Thin = Annotated[
    str | None, flag(POINTS, "V", "Then only the first point in each voxel of this size.")
]


def convert(
    context: Context,
    source: Source,
    out: Destination = None,
    output: Output = None,
    format: Format = None,
    encoding: Encoding = None,
    crop: flags.Crop = None,
    range: flags.Range = None,
    thin: Thin = None,
    kind: flags.Kind = None,
    columns: flags.Columns = None,
    decimal: flags.Decimal = None,
    bin_columns: flags.BinColumns = None,
    intrinsics: flags.Intrinsics = None,
    depth_scale: flags.DepthScale = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Rewrite a cloud or a trajectory in another format.

    Rows keep their order and their fields. A trajectory written in a cloud's format gives its
    positions. From a ROS bag or MCAP, BAG:TOPIC gives a trajectory, or a folder of scans.

    \b
    Examples:
      regcli convert scan_a.ply scan_a.pcd
      regcli convert scan_a.ply near.ply --range 0 10 --thin 0.05
      regcli convert traj_reference.txt reference.csv --format euroc
    """
    rewrite(context)


def rewrite(context: Context, transform: str | None = None, inverse: bool = False) -> None:
    """Run `convert` or `apply`. The flags that both have come from `context`."""
    from regcli.io.hints import Hints
    from regcli.jobs.rewrite import rewrite_cloud

    params = context.params
    hints = Hints(**flags.reading(context), thin=params["thin"])
    out = _destination(context)
    share_stdout(params["json"], out)
    with Progress(params["quiet"]) as progress:
        report = rewrite_cloud(
            source=params["source"],
            out=out,
            format=params["format"],
            encoding=params["encoding"],
            transform=transform,
            inverse=inverse,
            progress=progress,
            hints=hints,
            kind=params["kind"],
        )
    warn(report["warnings"])
    if params["json"]:
        print_json(report)


def _destination(context: Context) -> str:
    """The file that either OUT or -o names."""
    argument, option = context.params["out"], context.params["output"]
    advice = f"see `{context.command_path} --help`"
    if argument is None and option is None:
        raise InputError(f"missing argument 'OUT'; {advice}")
    if argument is not None and option is not None:
        raise InputError(f"OUT and -o both name the file to write; keep one; {advice}")
    return str(option if argument is None else argument)
