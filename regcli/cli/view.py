"""`regcli view`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Context, Option

from regcli.cli import flags
from regcli.cli.common import Quiet, print_json, warn


def view(
    context: Context,
    a: Annotated[str, Argument(metavar="A", help="The source, in orange; - for standard input.")],
    b: Annotated[str, Argument(metavar="B", help="The target, in blue.")],
    transform: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Move A by anything that `align` prints or writes; - for standard input.",
        ),
    ] = None,
    columns: flags.Columns = None,
    decimal: flags.Decimal = None,
    bin_columns: flags.BinColumns = None,
    intrinsics: flags.Intrinsics = None,
    depth_scale: flags.DepthScale = None,
    json: Annotated[
        bool, Option("--json", help="Print what was shown as JSON, once the window is closed.")
    ] = False,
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
    from regcli.core.errors import InputError
    from regcli.io.clouds import read_cloud
    from regcli.io.transforms import read_transform
    from regcli.report import viewer
    from regcli.report.document import SCHEMA
    from regcli.report.plain import Progress

    if [a, b, transform].count("-") > 1:
        raise InputError("only one input can be '-', standard input; save the others to files")
    moving = None if transform is None else read_transform(transform)
    with Progress(quiet or "-" in (a, b)) as progress:
        progress("reading the clouds")
        source, target = (
            read_cloud(path, whole=False, **flags.reading(context)) for path in (a, b)
        )
    warn(notes := source.notes + target.notes)
    viewer.show(source.points, target.points, moving, f"regcli: {a} (orange), {b} (blue)")
    if json:
        shown = {
            "source": a,
            "target": b,
            "points": [len(source), len(target)],
            "matrix": moving and moving.matrix,
        }
        print_json({"schema": SCHEMA, **shown, "warnings": notes})
