"""What Dask preloads into a local worker.

A worker writes on a thread that no signal unwinds, so it removes its half-written files here.
"""

from __future__ import annotations

import signal

from regcli.core.signals import handle_ending_signals
from regcli.io.files import remove_unfinished


def dask_setup(_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the command stops its workers itself
    handle_ending_signals(_die)


def dask_teardown(_: object) -> None:
    remove_unfinished()


def _die(number: int, _: object) -> None:
    remove_unfinished()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
