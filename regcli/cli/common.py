"""Flags and printing that several commands share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No summary or progress; warnings and errors stay.")]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="auto|cuda[:N]|cpu",
        help="Where to compute; also REGCLI_DEVICE. auto takes a usable GPU if the job repays its start. "
        "numba and numpy force one CPU path.  [default: auto]",
    ),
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
