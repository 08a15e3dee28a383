"""Flags and printing that several commands share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any

from typer import Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="No summary or progress; warnings and errors stay.")]
Device = Annotated[
    str | None,
    Option(
        metavar="auto|cuda[:N]|cpu",
        help="Where to compute; also REGCLI_DEVICE. auto takes a usable GPU if the job repays its start. "
        "numba and numpy force one CPU path.  [default: auto]",
    ),
]
Scale = Annotated[float | None, Option(metavar="S", help="The scale to hold; else one robust estimate.")]
ScaleRange = Annotated[tuple[float, float] | None, Option(metavar="LO HI", help="Bound the scale.")]
ScaleRule = Annotated[
    str, Option(metavar="symmetric|umeyama", help="Ratio of RMS radii, or least squares as evo has it.")
]
YawOnly = Annotated[bool, Option("--yaw-only", help="Rotate about the up axis only.")]
Up = Annotated[str, Option(metavar="x|y|z", help="The up axis.")]
MaxIters = Annotated[int, Option(metavar="N", help="Refits after the first fit, at most.")]
Loss = Annotated[
    str, Option(metavar="auto|l2|huber|cauchy|tukey|gm", help="The robust loss; auto rejects outliers fully.")
]
Columns = Annotated[
    str | None, Option(metavar="X,Y,Z", help="Text clouds: the coordinates' columns, by name or from 1.")
]
Decimal = Annotated[str | None, Option(metavar=".|,", help="Text clouds: the decimal mark, where it is unclear.")]
BinColumns = Annotated[int | None, Option(metavar="N", help=".bin clouds: float32 values to a point.")]
Intrinsics = Annotated[str | None, Option(metavar="FX,FY,CX,CY|FILE", help="Depth images: the camera.")]
DepthScale = Annotated[
    float | None, Option(metavar="N", help="Depth images: stored values to a metre.  [default: 1000]")
]


def print_bytes(content: bytes) -> None:
    from regcli.io.files import writing

    with writing("-") as file:
        file.write(content)


def print_json(content: Any) -> None:
    from regcli.report.document import encode

    print_bytes(encode(content))


def print_facts(rows: Iterable[tuple[str, str]]) -> None:
    from rich.console import Console

    from regcli.report.terminal import facts

    console = Console(soft_wrap=True)
    with console.capture() as captured:
        console.print(facts(rows))
    print_bytes(captured.get().encode(console.encoding, "backslashreplace"))


def warn(warnings: Iterable[str]) -> None:
    from regcli.report.plain import say

    for warning in warnings:
        say("warning", warning)
