"""`regcli view`."""

from typing import Annotated

from typer import Argument, Context, Option

from regcli.cli import flags
from regcli.cli.common import Quiet, print_json, warn
from regcli.report.progress import Progress

Transform = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Move A by anything that `align` prints or writes; - for standard input.",
    ),
]
Json = Annotated[
    bool, Option("--json", help="Print what was shown as JSON, once the window is closed.")
]


def view(
    context: Context,
    a: Annotated[str, Argument(metavar="A", help="The source, in orange; - for standard input.")],
    b: Annotated[str, Argument(metavar="B", help="The target, in blue.")],
    transform: Transform = None,
    columns: flags.Columns = None,
    decimal: flags.Decimal = None,
    bin_columns: flags.BinColumns = None,
    intrinsics: flags.Intrinsics = None,
    depth_scale: flags.DepthScale = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Show two clouds in a 3D window.

    Drag to turn and scroll to zoom. Space takes the transform off and on, and Q closes the window.
    Without a display, use `regcli align --report FILE.html` or `--plot FILE.png`.

    \b
    Examples:
      regcli view scan_a.ply scan_b.ply --transform scan_truth.txt
      regcli align src.ply tgt.ply | regcli view src.ply tgt.ply --transform -
    """
    from regcli.io.hints import Hints
    from regcli.jobs.view import Viewer

    hints = Hints(**flags.reading(context))
    # In a pipeline, the command that feeds this one may be showing its own progress.
    with Progress(quiet or "-" in (a, b, transform)) as progress:
        viewer = Viewer.read(a, b, transform, hints, progress)
    warn(viewer.warnings)
    viewer.show()
    if json:
        print_json(viewer.report())
