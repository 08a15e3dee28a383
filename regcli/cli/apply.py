"""`regcli apply`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from regcli.cli.common import BinColumns, Columns, Decimal, DepthScale, Intrinsics, Json
from regcli.cli.convert import Destination, Encoding, Format, Kind, Source, rewrite


def apply(
    transform: Annotated[
        str, Argument(metavar="TRANSFORM", help="Anything that `align` prints or writes; - for a pipe.")
    ],
    source: Source,
    out: Destination,
    inverse: Annotated[bool, Option("--inverse", help="Move the other way: target onto source.")] = False,
    format: Format = None,
    encoding: Encoding = None,
    columns: Columns = None,
    decimal: Decimal = None,
    bin_columns: BinColumns = None,
    intrinsics: Intrinsics = None,
    depth_scale: DepthScale = None,
    kind: Kind = None,
    json: Json = False,
) -> None:
    """Move a cloud or a trajectory by a transform.

    Rows keep their order and their fields, and normals and Gaussian splats turn with the points.
    Poses stay rigid: a scale acts on their positions only.

    \b
    Example:
      regcli align src.ply tgt.ply | regcli apply - src.ply moved.ply
    """
    rewrite(
        source,
        out,
        format,
        encoding,
        json,
        (columns, decimal, bin_columns, intrinsics, depth_scale),
        kind,
        transform,
        inverse,
    )
