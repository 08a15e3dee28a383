"""`regcli convert`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Json, Quiet, print_json, share_stdout, warn
from regcli.cli.flags import WRITING, flag

Source = Annotated[
    str, Argument(metavar="IN", help="The cloud or trajectory to read; - for standard input.")
]
Destination = Annotated[
    str | None, Argument(metavar="OUT", help="The file to write; - for standard output.")
]
Output = Annotated[str | None, flag(WRITING, "FILE", "Another way to give OUT.", "--output", "-o")]
Format = Annotated[
    str | None,
    flag(
        WRITING,
        f"{flags.CLOUD_FORMATS}|{flags.POSE_FORMATS}",
        "OUT's format, if not its extension's. The last five are for trajectories.",
    ),
]
Encoding = Annotated[
    str | None,
    flag(
        WRITING,
        "ascii|binary|big-endian|compressed",
        "For PLY (not compressed) and PCD (not big-endian).  [default: as IN has it, else binary]",
    ),
]


def convert(
    context: Context,
    source: Source,
    out: Destination = None,
    output: Output = None,
    format: Format = None,
    encoding: Encoding = None,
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

    Rows keep their order and their fields. A trajectory written in a cloud's format gives its positions.

    \b
    Examples:
      regcli convert scan_a.ply scan_a.pcd
      regcli convert traj_reference.txt reference.csv --format euroc
    """
    rewrite(context)


def rewrite(context: Context, transform: str | None = None, inverse: bool = False) -> None:
    """`context` holds the parameters of `convert`, which `apply` has too."""
    from regcli.core.errors import InputError
    from regcli.io.hints import Hints
    from regcli.jobs.rewrite import rewrite_cloud
    from regcli.report.plain import Progress

    told, hints = context.params, Hints(**flags.reading(context))
    named = [told[name] for name in ("out", "output") if told[name] is not None]
    if len(named) != 1:
        cause = (
            "OUT and -o both name the file to write; keep one"
            if named
            else "missing argument 'OUT'"
        )
        raise InputError(f"{cause}; see `{context.command_path} --help`")
    share_stdout(told["json"], *named)
    with Progress(told["quiet"]) as progress:
        form = told["format"], told["encoding"]
        summary = rewrite_cloud(
            told["source"], named[0], *form, transform, inverse, progress, hints, told["kind"]
        )
    warn(summary["warnings"])
    if told["json"]:
        print_json(summary)
