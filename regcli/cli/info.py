"""`regcli info`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from regcli.cli.common import BinColumns, Columns, Decimal, DepthScale, Intrinsics, Json, print_facts, print_json, warn


def info(
    file: Annotated[str, Argument(metavar="FILE", help="A cloud; - for standard input.")],
    columns: Columns = None,
    decimal: Decimal = None,
    bin_columns: BinColumns = None,
    intrinsics: Intrinsics = None,
    depth_scale: DepthScale = None,
    json: Json = False,
) -> None:
    """Describe a cloud: its size, bounds and fields.

    \b
    Example:
      regcli info scan.ply --json | jq .points
    """
    from regcli.core.arrays import blocks, bounds
    from regcli.io.clouds import read_cloud
    from regcli.io.hints import Hints

    cloud = read_cloud(file, hints=Hints(columns, decimal, bin_columns, intrinsics, depth_scale))
    warn(cloud.notes)
    low, high, finite = bounds(cloud.points)
    facts = {
        "file": file,
        "format": cloud.format,
        "points": len(cloud),
        "non_finite": len(cloud) - finite,
        "at_origin": sum(int((~cloud.points[rows].any(axis=1)).sum()) for rows in blocks(len(cloud))),
        "grid": list(cloud.grid),
        "dtype": "float32" if cloud.single and cloud.points.dtype.itemsize > 4 else cloud.points.dtype.name,
        "min": low.tolist(),
        "max": high.tolist(),
        "fields": list(cloud.fields),
        "other": list(cloud.native_parts),
    }
    if json:
        print_json(facts)
    else:
        print_facts((key.replace("_", " "), _words(value)) for key, value in facts.items() if value != [])


def _words(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(f"{item:.10g}" if isinstance(item, float) else str(item) for item in value)
    return f"{value:,}" if isinstance(value, int) else str(value)
