"""`regcli apply`."""

from typing import Annotated

from typer import Argument, Context, Option

from regcli.cli import flags
from regcli.cli.common import Json, Quiet
from regcli.cli.convert import Destination, Encoding, Format, Output, Source, Thin, rewrite

Transform = Annotated[
    str,
    Argument(
        metavar="TRANSFORM", help="Anything that `align` prints or writes; - for standard input."
    ),
]
Inverse = Annotated[bool, Option("--inverse", help="Move the other way: target onto source.")]


def apply(
    context: Context,
    transform: Transform,
    source: Source,
    out: Destination = None,
    inverse: Inverse = False,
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
    """Move a cloud or a trajectory by a transform.

    Rows keep their order and their fields, and normals and Gaussian splats turn with the points.
    A mesh keeps its faces. Poses stay rigid: a scale acts on their positions only. A COLMAP
    model moves whole, from one folder to another. --crop, --range and --thin act before the move.

    \b
    Examples:
      regcli apply truth.txt tgt.ply back.ply --inverse
      regcli align src.ply tgt.ply | regcli apply - src.ply moved.ply
    """
    rewrite(context, transform, inverse)
