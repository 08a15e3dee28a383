"""`regcli convert`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

from regcli.cli.common import BinColumns, Columns, Decimal, DepthScale, Intrinsics, Json, print_json, warn

Source = Annotated[str, Argument(metavar="IN", help="The cloud or trajectory to read; - for standard input.")]
Destination = Annotated[str, Argument(metavar="OUT", help="The file to write; - for standard output.")]
Format = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="OUT's format, if not its extension's: ply pcd las laz npy npz xyz csv txt pts bin pcd.bin; "
        "for a trajectory also tum kitti euroc colmap da3.",
    ),
]
Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="PLY: ascii, binary, big-endian. PCD: ascii, binary, compressed.  [default: as IN has it, else binary]",
    ),
]
Kind = Annotated[
    str | None,
    Option("--as", metavar="KIND", help="What the input is, if in doubt: cloud, or tum kitti euroc colmap da3."),
]


def convert(
    source: Source,
    out: Destination,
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
    """Rewrite a cloud or a trajectory in another format.

    Rows keep their order and their fields. A trajectory written in a cloud's format gives its positions.

    \b
    Examples:
      regcli convert scan.ply scan.npy
      regcli convert data.csv groundtruth.txt --format tum
    """
    rewrite(source, out, format, encoding, json, (columns, decimal, bin_columns, intrinsics, depth_scale), kind)


def rewrite(
    source: str, out: str, format: str | None, encoding: str | None, json: bool, hints: tuple[Any, ...],
    kind: str | None, transform: str | None = None, inverse: bool = False,
) -> None:  # fmt: skip
    from regcli.core.errors import InputError
    from regcli.io.hints import Hints
    from regcli.pipelines.rewrite import rewrite_cloud
    from regcli.report.plain import Progress

    if json and out == "-":
        raise InputError("--json and the output '-' both need standard output; name a file")
    with Progress() as progress:
        summary = rewrite_cloud(source, out, format, encoding, transform, inverse, progress, Hints(*hints), kind)
    warn(summary["warnings"])
    if json:
        print_json(summary)
