"""Ending on a signal without leaving half-written files."""

from __future__ import annotations

import signal
import sys

# Those that ask a process to end: from `kill`, a closed terminal, the keyboard, or a job scheduler
# whose time is up. Python itself turns SIGINT into an exception.
_ENDING = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGXCPU", "SIGALRM", "SIGUSR1", "SIGUSR2")


def unwind_on_signals() -> None:
    """Exit through SystemExit, which removes temporary files as it unwinds the stack."""
    for name in _ENDING:
        number = getattr(signal, name, None)  # no system has them all
        # One that the caller ignores, as `nohup` does, stays ignored.
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit)


def _exit(number: int, _: object) -> None:
    # A closed terminal sends SIGHUP twice, and the second would interrupt the clean-up.
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.exit(128 + number)
