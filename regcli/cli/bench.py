"""`regcli bench`."""

from typing import Annotated, Any

from typer import Argument, Context

from regcli.bench import NAMES
from regcli.cli.common import Device, Json, Quiet, print_json
from regcli.cli.flags import flag, given
from regcli.core.errors import InputError

RECALL = "With recall DIR"
_RECALL_FLAGS = ("max_degrees", "max_shift", "every")
_TIMING_FLAGS = ("points", "against", "cases")

Names = Annotated[
    list[str] | None,
    Argument(
        metavar="[NAME...]",
        help=f"{', '.join(NAMES)}; all if none is named. Or recall DIR.",
        autocompletion=lambda: [*NAMES, "recall"],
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
MaxDegrees = Annotated[
    float | None, flag(RECALL, "A", "The largest right error of rotation.  [default: 15]")
]
MaxShift = Annotated[
    float | None, flag(RECALL, "D", "The largest right error of translation.  [default: 0.3]")
]
Every = Annotated[int | None, flag(RECALL, "N", "Take every Nth pair.", min=1)]


def bench(
    context: Context,
    names: Names = None,
    points: Points = None,
    repeats: Repeats = 20,
    against: Against = None,
    cases: Cases = None,
    max_degrees: MaxDegrees = None,
    max_shift: MaxShift = None,
    every: Every = None,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Measure speed and accuracy on this machine.

    Each benchmark runs beside its peers and the machine's physical limit. `recall DIR` instead
    counts how often align is right on a folder in the layout of 3DMatch.

    \b
    Examples:
      regcli bench align --points 1000000
      regcli bench recall 3dmatch --every 10
    """
    if names and "recall" in names:
        _refuse_flags(context, _TIMING_FLAGS, "is not for recall; drop it")
        _recall(names, _set_flags(context, _RECALL_FLAGS), device, json, quiet)
        return
    _refuse_flags(context, _RECALL_FLAGS, "is only for `regcli bench recall DIR`")

    from regcli.bench import suite
    from regcli.report.progress import Progress

    with Progress(quiet) as progress:
        measured = suite.run(names or [], points, repeats, against, device, progress, cases)
    if json:
        print_json(measured)
    else:
        suite.print_tables(measured)


def _recall(
    words: list[str], protocol: dict[str, Any], device: str | None, json: bool, quiet: bool
) -> None:
    if len(words) != 2 or words[0] != "recall":
        raise InputError("recall runs alone and takes one folder: regcli bench recall DIR")
    from regcli.bench import recall
    from regcli.report.progress import Progress

    with Progress(quiet) as progress:
        measured = recall.run(words[1], recall.Protocol(**protocol), device, progress)
    if json:
        print_json(measured)
    else:
        recall.print_table(measured)


def _set_flags(context: Context, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in given(context, *names).items() if value is not None}


def _refuse_flags(context: Context, names: tuple[str, ...], why: str) -> None:
    for name in _set_flags(context, names):
        raise InputError(f"--{name.replace('_', '-')} {why}")
