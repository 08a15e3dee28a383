"""`regcli bench`."""

from typing import Annotated

from typer import Argument

from regcli.bench import NAMES
from regcli.cli.common import Device, Json, Quiet, print_json
from regcli.cli.flags import flag

Names = Annotated[
    list[str] | None,
    Argument(
        metavar="[NAME...]",
        help=f"{', '.join(NAMES)}; all if none is named.",
        autocompletion=lambda: list(NAMES),
    ),
]
Points = Annotated[int | None, flag(None, "N", "The size, in place of each one's own.", min=1000)]
Repeats = Annotated[int, flag(None, "N", "Timed runs per row; slow rows get fewer.", min=1)]
Against = Annotated[
    str | None,
    flag(
        None, "PATH", "Also run and time the outside implementations in this Python file or folder."
    ),
]
Cases = Annotated[
    str | None,
    flag(None, "FILE.json", "For global: scan pairs with their truth, in place of simulated ones."),
]


def bench(
    names: Names = None,
    points: Points = None,
    repeats: Repeats = 20,
    against: Against = None,
    cases: Cases = None,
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
    from regcli.bench import suite
    from regcli.report.progress import Progress

    with Progress(quiet) as progress:
        measured = suite.run(names or [], points, repeats, against, device, progress, cases)
    if json:
        print_json(measured)
    else:
        suite.print_tables(measured)
