"""The signals that ask a process to end."""

from __future__ import annotations

import signal
from collections.abc import Callable

# From `kill`, a closed terminal, the keyboard, or a job scheduler whose time is up. Python itself
# turns SIGINT into an exception.
_ENDING = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGXCPU", "SIGALRM", "SIGUSR1", "SIGUSR2")


def handle_ending_signals(handler: Callable[[int, object], None]) -> None:
    """A signal that the caller ignores, as `nohup` does, stays ignored."""
    for name in _ENDING:
        number = getattr(signal, name, None)  # no system has them all
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handler)
