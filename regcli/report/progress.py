"""Messages and progress on standard error. Rich is imported only once a spinner shows."""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack
from typing import Any, Self

from regcli_kernels.runtime import compiling

_SPINNER_DELAY = 0.7  # seconds before a job shows its progress


def printable(text: str) -> str:
    """Escape control characters, so that a file name cannot steer the terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(kind: str, message: str) -> None:
    """Print one line in one write, so that commands that share a log do not mix their lines."""
    print(f"regcli: {kind}: {printable(message)}\n", end="", file=sys.stderr, flush=True)


class Progress:
    """A spinner with the current stage, on a terminal and once the job has run for a moment.

    Call it with what the job is doing. If standard error is no terminal, it prints only one note,
    and only if kernels have to be compiled.
    """

    def __init__(self, quiet: bool = False) -> None:
        self._wants_spinner = not quiet and sys.stderr.isatty()
        self._wants_note = not quiet and not sys.stderr.isatty()
        self._exits = ExitStack()
        self._timer = threading.Timer(_SPINNER_DELAY, self._start_spinner)
        self._doing = "starting"
        self._live: Any = None

    def __enter__(self) -> Self:
        self._exits.enter_context(compiling.on_compile(self._on_compile))
        if self._wants_spinner:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        if self._wants_spinner:
            self._timer.cancel()
            self._timer.join()
        if self._live:
            self._live.stop()

    def __call__(self, doing: str) -> None:
        self._doing = doing

    def __rich__(self) -> Any:
        from rich.text import Text

        return Text(printable(self._doing))

    def _on_compile(self, kernel: str) -> None:
        self(compiling.message(kernel))
        if self._wants_note:
            self._wants_note = False
            say("note", compiling.message("kernels for this machine"))

    def _start_spinner(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        spinner = Spinner("line", self)
        console = Console(stderr=True)
        self._live = Live(spinner, console=console, transient=True, redirect_stdout=False)
        self._live.start()
