"""`regcli info`."""

from typing import Annotated

from typer import Argument, Context

from regcli.cli import flags
from regcli.cli.common import Json, Quiet, print_facts, print_json, warn
from regcli.report.progress import Progress

File = Annotated[
    str,
    Argument(
        metavar="FILE",
        help="A cloud, a trajectory, a recording or a folder; - for standard input.",
    ),
]


def info(
    context: Context,
    file: File,
    kind: flags.Kind = None,
    columns: flags.Columns = None,
    decimal: flags.Decimal = None,
    bin_columns: flags.BinColumns = None,
    intrinsics: flags.Intrinsics = None,
    depth_scale: flags.DepthScale = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Describe a cloud or a trajectory.

    Prints its format, size and bounds, and its fields or times. For a ROS bag or MCAP, it lists the
    topics; BAG:TOPIC describes one.

    \b
    Examples:
      regcli info traj_reference.txt
      regcli info scan_a.ply --json | jq .points
    """
    from regcli.io.hints import Hints
    from regcli.jobs.info import describe, summary

    hints = Hints(**flags.reading(context))
    # In a pipeline, the command that feeds this one may be showing its own progress.
    with Progress(quiet or file == "-") as progress:
        report = describe(file, kind, hints, progress)
    warn(report["warnings"])
    if json:
        print_json(report)
    else:
        print_facts(summary(report))
