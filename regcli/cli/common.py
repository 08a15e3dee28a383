"""What every command shares: three flags, and the ways to print."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Exit, Option

from regcli.cli.flags import flag
from regcli.core.errors import AlignmentError, InputError
from regcli.report.progress import say

DEVICE_HELP = (
    "Where to compute. auto takes a usable GPU if the job repays its start; "
    "numba and numpy force one CPU path."
)
DEVICE_DEFAULT = "  [default: REGCLI_DEVICE, else auto]"
_LARGE_FILE = 32 << 20  # bytes; for a larger cloud, `--device auto` is likely to take the GPU

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Only warnings and errors on standard error.")]
Device = Annotated[
    str | None, flag(None, "auto|cuda[:N]|cpu|numba|numpy", DEVICE_HELP + DEVICE_DEFAULT)
]


def share_stdout(json: bool, *outputs: str | None) -> None:
    """Refuse two results on standard output."""
    if json and "-" in outputs:
        raise InputError("--json and the output '-' both need standard output; name a file")
    if outputs.count("-") > 1:
        raise InputError("two outputs need standard output; name a file")


def is_large(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > _LARGE_FILE


def start_cuda_early(device: str | None, auto_takes_gpu: bool) -> None:
    """CUDA is the slowest thing to start, so it starts in the background while NumPy loads."""
    device = device or os.environ.get("REGCLI_DEVICE") or "auto"
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device):
        index = int(match[1] or 0)
    elif device == "auto" and auto_takes_gpu:
        index = 0
    else:
        return
    from regcli_kernels.runtime.driver import wake

    wake(index)


def print_bytes(content: bytes) -> None:
    from regcli.io.files import writing

    with writing("-") as file:
        file.write(content)


def print_json(content: Any) -> None:
    from regcli.report.document import encode

    print_bytes(encode(content))


def print_facts(rows: Iterable[tuple[str, str]]) -> None:
    """Labelled lines on standard output."""
    from regcli.report import terminal

    console = terminal.console(stderr=False)
    with console.capture() as captured:
        console.print(terminal.facts(rows))
    print_bytes(captured.get().encode(console.encoding, "backslashreplace"))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say("warning", warning)


def conclude(warnings: Iterable[str], reason: str | None) -> None:
    """Print the warnings. If there is the `reason` of a refusal, print it and exit with 3."""
    warn(warnings)
    if reason:
        say("failed", reason)
        raise Exit(AlignmentError.exit_code)
