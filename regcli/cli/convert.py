"""`regcli convert`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

from regcli.cli.common import BinColumns, Columns, Decimal, DepthScale, Intrinsics, Json, print_json, warn

Source = Annotated[str, Argument(metavar="IN", help="The cloud to read; - for standard input.")]
Destination = Annotated[str, Argument(metavar="OUT", help="The file to write; - for standard output.")]
Format = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="OUT's format, if not its extension's: ply pcd las laz npy npz xyz csv txt pts bin pcd.bin.",
    ),
]
Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="PLY: ascii, binary, big-endian. PCD: ascii, binary, compressed.  [default: as IN has it, else binary]",
    ),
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
    json: Json = False,
) -> None:
    """Rewrite a cloud in another format.

    Rows keep their order and their fields.

    \b
    Example:
      regcli convert scan.ply scan.npy
    """
    rewrite(source, out, format, encoding, json, (columns, decimal, bin_columns, intrinsics, depth_scale))


def rewrite(
    source: str, out: str, format: str | None, encoding: str | None, json: bool, hints: tuple[Any, ...],
    transform: str | None = None, inverse: bool = False,
) -> None:  # fmt: skip
    from regcli.core.errors import InputError
    from regcli.io.hints import Hints
    from regcli.pipelines.rewrite import rewrite_cloud
    from regcli.report.plain import Progress

    if json and out == "-":
        raise InputError("--json and the output '-' both need standard output; name a file")
    with Progress() as progress:
        summary = rewrite_cloud(source, out, format, encoding, transform, inverse, progress, Hints(*hints))
    warn(summary["warnings"])
    if json:
        print_json(summary)
