"""`regcli spline`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument

from regcli.cli.common import (
    DEVICE_DEFAULT,
    DEVICE_HELP,
    Json,
    Quiet,
    print_bytes,
    print_json,
    warn,
)
from regcli.cli.flags import choice, flag
from regcli.companions.choices import SPLINE_DTYPES, SPLINE_ENDS, SPLINE_KINDS, SPLINE_OUTSIDE
from regcli.core.errors import InputError

Source = Annotated[
    str,
    Argument(
        metavar="SPLINES.npz",
        help="knots (S,K), or (K,) if shared; and coeffs (S,K-1,D+1), highest power first, "
        "or values (S,K).",
    ),
]
Queries = Annotated[
    str,
    Argument(
        metavar="X.npy",
        help="(S,) for one query per spline, (S,Q) for Q each, (1,Q) for the same in all.",
    ),
]
_OUT_HELP = "Write the result here.  [default: print it, a line per spline]"
Out = Annotated[str | None, flag(None, "FILE.npy", _OUT_HELP, "--output", "-o")]
Kind = Annotated[str | None, choice(None, SPLINE_KINDS, "Interpolate the array `values` this way.")]
Ends = Annotated[str | None, choice(None, SPLINE_ENDS, "For --kind cubic.  [default: not-a-knot]")]
Derivative = Annotated[int, flag(None, "N", "Evaluate the N-th derivative.", min=0)]
Outside = Annotated[str, choice(None, SPLINE_OUTSIDE, "What a query beyond the end knots gives.")]
Indices = Annotated[
    str | None, flag(None, "FILE.npy", "Also write each query's segment, counted from 0.")
]
Dtype = Annotated[
    str | None, choice(None, SPLINE_DTYPES, "Convert the inputs.  [default: their widest]")
]
_DEVICE_HELP = f"{DEVICE_HELP} mps is Apple's GPU, through torch.{DEVICE_DEFAULT}"
Device = Annotated[str | None, flag(None, "auto|cuda[:N]|cpu|numba|numpy|mps", _DEVICE_HELP)]


def spline(
    source: Source,
    queries: Queries,
    out: Out = None,
    kind: Kind = None,
    ends: Ends = None,
    derivative: Derivative = 0,
    outside: Outside = "extrapolate",
    indices: Indices = None,
    dtype: Dtype = None,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Evaluate many piecewise polynomials at once.

    A knot belongs to the segment on its right, and the last knot to the last segment.

    \b
    Example:
      regcli spline splines.npz spline_x.npy -o y.npy
    """
    from regcli.companions.spline import files
    from regcli.report.progress import Progress, say

    prints_text = json or out is None
    if [prints_text, out == "-", indices == "-"].count(True) > 1:
        raise InputError("two results need standard output; name a file for -o and for --indices")
    with Progress(quiet) as progress:
        y, report = files.run(
            source,
            queries,
            out=out,
            kind=kind,
            ends=ends,
            derivative=derivative,
            outside=outside,
            indices=indices,
            dtype=dtype,
            device=device,
            tell=progress,
        )
    warn(report["warnings"])
    if json:
        print_json(report if out else report | {"y": y})
        return
    if out is None:
        _print_rows(y.reshape(report["splines"], y.size // report["splines"]))
    if not quiet:
        summary = (
            "{queries:,} in {splines:,} spline(s) of degree {degree}, {dtype} on {device}; "
            "{queries_outside:,} outside the knots, {not_finite:,} not finite"
        )
        say("evaluated", summary.format(**report))


def _print_rows(rows: Any) -> None:
    """Each number gets the fewest digits that read back exactly."""
    from regcli.core.arrays import blocks

    rows_per_write = max((1 << 16) // max(rows.shape[1], 1), 1)
    for block in blocks(len(rows), rows_per_write):
        lines = [" ".join(map(str, row)) + "\n" for row in rows[block]]
        print_bytes("".join(lines).encode())
