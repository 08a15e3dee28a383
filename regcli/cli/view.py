"""`regcli view`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

from regcli.cli.common import BinColumns, Columns, Decimal, DepthScale, Intrinsics, warn


def view(
    a: Annotated[str, Argument(metavar="A", help="The source, in orange; - for standard input.")],
    b: Annotated[str, Argument(metavar="B", help="The target, in blue.")],
    transform: Annotated[
        str | None, Option(metavar="FILE", help="Move A by anything that `align` prints or writes; - for a pipe.")
    ] = None,
    columns: Columns = None,
    decimal: Decimal = None,
    bin_columns: BinColumns = None,
    intrinsics: Intrinsics = None,
    depth_scale: DepthScale = None,
) -> None:
    """Show two clouds in Open3D's viewer.

    Drag to turn and scroll to zoom. Space takes the transform off and on, and Q closes the window.
    Without a display, use `regcli align --report FILE.html` or `--plot FILE.png`.

    \b
    Examples:
      regcli view src.ply tgt.ply --transform transform.txt
      regcli align src.ply tgt.ply | regcli view src.ply tgt.ply --transform -
    """
    from regcli.core.errors import InputError
    from regcli.io.clouds import read_cloud
    from regcli.io.transforms import read_transform
    from regcli.report import viewer

    if [a, b, transform].count("-") > 1:
        raise InputError("only one input can be '-', standard input; save the others to files")
    told: dict[str, Any] = {"columns": columns, "decimal": decimal, "bin_columns": bin_columns}
    told |= {"intrinsics": intrinsics, "depth_scale": depth_scale}
    moving = None if transform is None else read_transform(transform)
    source, target = (read_cloud(path, whole=False, **told) for path in (a, b))
    warn(source.notes + target.notes)
    viewer.show(source.points, target.points, moving, f"regcli: {a} (orange), {b} (blue)")
