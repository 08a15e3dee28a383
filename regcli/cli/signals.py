"""Ending on a signal without leaving half-written files."""

from __future__ import annotations

import signal
import sys

from regcli.core.signals import handle_ending_signals


def unwind_on_signals() -> None:
    """Exit through SystemExit, which removes temporary files as it unwinds the stack."""
    handle_ending_signals(_exit)


def _exit(number: int, _: object) -> None:
    # A closed terminal sends SIGHUP twice, and the second would interrupt the clean-up.
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.exit(128 + number)
