"""Single plain lines on standard error, and progress on long work. Nothing heavy is imported for them."""

from __future__ import annotations

import sys
import threading
from typing import Any, Self

_PATIENCE = 0.7  # seconds before a job shows its progress


def printable(text: str) -> str:
    """Control characters spelled out, so that a file name cannot steer the terminal or break the line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(kind: str, message: str) -> None:
    print(f"regcli: {kind}: {printable(message)}", file=sys.stderr, flush=True)


class Progress:
    """A spinner with the current stage, on a terminal and once the job has run for a moment."""

    def __init__(self, quiet: bool = False) -> None:
        self._wanted = not quiet and sys.stderr.isatty()
        self._timer = threading.Timer(_PATIENCE, self._show)
        self._doing = "starting"
        self._status: Any = None

    def __enter__(self) -> Self:
        if self._wanted:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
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

    def _show(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        spinner = Spinner("line", self)
        self._status = Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._status.start()
