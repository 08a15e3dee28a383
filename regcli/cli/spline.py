"""`regcli spline`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

from regcli.cli.common import (
    DEVICE_DEFAULT,
    DEVICE_HELP,
    Json,
    Quiet,
    print_bytes,
    print_json,
    warn,
)

Source = Annotated[
    str,
    Argument(
        metavar="SPLINES.npz",
        help="knots (S,K), or (K,) if shared; and coeffs (S,K-1,D+1), highest power first, or values (S,K).",
    ),
]
Queries = Annotated[
    str,
    Argument(
        metavar="X.npy",
        help="(S,) for one query per spline, (S,Q) for Q each, (1,Q) for the same in all.",
    ),
]
Out = Annotated[
    str | None,
    Option(
        "--output",
        "-o",
        metavar="FILE.npy",
        help="Write the result here.  [default: print it, a line per spline]",
    ),
]
Kind = Annotated[
    str | None, Option(metavar="linear|cubic", help="Interpolate the array `values` this way.")
]
Ends = Annotated[
    str | None,
    Option(metavar="not-a-knot|natural", help="For --kind cubic.  [default: not-a-knot]"),
]
Derivative = Annotated[int, Option(metavar="N", min=0, help="Evaluate the N-th derivative.")]
Outside = Annotated[
    str, Option(metavar="extrapolate|clamp|nan", help="What a query beyond the end knots gives.")
]
Indices = Annotated[
    str | None, Option(metavar="FILE.npy", help="Also write each query's segment, counted from 0.")
]
Dtype = Annotated[
    str | None,
    Option(metavar="float32|float64", help="Convert the inputs.  [default: their widest]"),
]
Device = Annotated[
    str | None,
    Option(
        metavar="auto|cuda[:N]|cpu|numba|numpy|mps",
        help=f"{DEVICE_HELP} mps is Apple's GPU, through torch.{DEVICE_DEFAULT}",
    ),
]


def spline(
    source: Source, queries: Queries, out: Out = None, kind: Kind = None, ends: Ends = None,
    derivative: Derivative = 0, outside: Outside = "extrapolate", indices: Indices = None, dtype: Dtype = None,
    device: Device = None, json: Json = False, quiet: Quiet = False,
) -> None:  # fmt: skip
    """Evaluate many piecewise polynomials at once.

    A knot belongs to the segment on its right, and the last knot to the last segment.

    \b
    Example:
      regcli spline splines.npz spline_x.npy -o y.npy
    """
    from regcli.companions.spline.files import evaluate_files
    from regcli.core.errors import InputError
    from regcli.report.plain import Progress, say

    if (json or out is None) + (out == "-") + (indices == "-") > 1:
        raise InputError("two results need standard output; name a file for -o and for --indices")
    with Progress(quiet) as progress:
        y, summary = evaluate_files(
            source, queries, out, indices, kind, ends, derivative, outside, dtype, device, progress
        )
    warn(summary["warnings"])
    if json:
        print_json(summary if out else summary | {"y": y})
    elif out is None:
        _print_rows(y.reshape(summary["splines"], y.size // summary["splines"]))
    if not (json or quiet):
        line = "{queries:,} in {splines:,} spline(s) of degree {degree}, {dtype} on {device}; "
        say(
            "evaluated",
            (line + "{queries_outside:,} outside the knots, {not_finite:,} not finite").format(
                **summary
            ),
        )


def _print_rows(rows: Any) -> None:
    """With the fewest digits that read back exactly."""
    from regcli.core.arrays import blocks

    for some in blocks(len(rows), max((1 << 16) // max(rows.shape[1], 1), 1)):
        print_bytes("".join(" ".join(map(str, row)) + "\n" for row in rows[some]).encode())
