"""Clocks."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from regcli.core.errors import MachineError

Clock = Callable[[Callable[[], object]], float]  # the seconds that some work takes


class Limit(NamedTuple):
    name: str
    seconds: float


def wall_clock(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def run_python(arguments: Sequence[str]) -> str:
    """The standard output of a new Python process."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise MachineError(
            f"a benchmark's process failed: {(done.stderr.strip().splitlines() or ['no message'])[-1]}"
        )
    return done.stdout
