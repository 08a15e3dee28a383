"""Single plain lines on standard error, and progress on long work. Nothing heavy is imported for them."""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack
from typing import Any, Self

from regcli_kernels.runtime import compiling

_PATIENCE = 0.7  # seconds before a job shows its progress


def printable(text: str) -> str:
    """Control characters spelled out, so that a file name cannot steer the terminal or break the line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(kind: str, message: str) -> None:
    """In one write, so that the lines of commands that share a log do not mix."""
    print(f"regcli: {kind}: {printable(message)}\n", end="", file=sys.stderr, flush=True)


class Progress:
    """A spinner with the current stage, on a terminal and once the job has run for a moment.

    Anywhere else there is one line, if kernels have to be compiled.
    """

    def __init__(self, quiet: bool = False) -> None:
        self._wanted = not quiet and sys.stderr.isatty()
        self._owes_line = not quiet and not self._wanted
        self._exits = ExitStack()
        self._timer = threading.Timer(_PATIENCE, self._show)
        self._doing = "starting"
        self._status: Any = None

    def __enter__(self) -> Self:
        self._exits.enter_context(compiling.heard_by(self._compiling))
        if self._wanted:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        if self._wanted:
            self._timer.cancel()
            self._timer.join()
        if self._status:
            self._status.stop()

    def __call__(self, doing: str) -> None:
        self._doing = doing

    def __rich__(self) -> Any:
        from rich.text import Text

        return Text(printable(self._doing))

    def _compiling(self, kernel: str) -> None:
        self(compiling.in_words(kernel))
        if self._owes_line:
            self._owes_line = False
            say("note", compiling.in_words("kernels for this machine"))

    def _show(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        spinner = Spinner("line", self)
        self._status = Live(
            spinner, console=Console(stderr=True), transient=True, redirect_stdout=False
        )
        self._status.start()
