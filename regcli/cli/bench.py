"""`regcli bench`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from regcli.cli.common import Device, Json, Quiet, print_json


def bench(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[NAME...]",
            help="align, icp, global, io, batch, spline, ml-loss, hash, qkan; all if none is named.",
        ),
    ] = None,
    points: Annotated[
        int | None, Option(metavar="N", min=1000, help="The size, in place of each one's own.")
    ] = None,
    repeats: Annotated[
        int, Option(metavar="N", min=1, help="Timed runs per row; slow rows get fewer.")
    ] = 20,
    against: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="Also run and time the outside implementations in this Python file or folder.",
        ),
    ] = None,
    cases: Annotated[
        str | None,
        Option(
            metavar="FILE.json",
            help="For global: scan pairs with their truth, in place of simulated ones.",
        ),
    ] = None,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Measure speed and accuracy on this machine.

    Each benchmark runs beside its peers and the machine's physical limit.

    \b
    Example:
      regcli bench align --points 1000000
    """
    from regcli.bench import suite, table
    from regcli.report.plain import Progress

    with Progress(quiet) as progress:
        measured = suite.run(names or [], points, repeats, against, device, progress, cases)
    if json:
        print_json(measured)
    else:
        table.show(measured)
