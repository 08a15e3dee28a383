"""What a benchmark is given and returns."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from regcli.bench.timing import Clock, Limit, Limits, wall_clock
from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli_kernels.runtime.gpu import Gpu

# A slow row stops repeating once it has had this many runs and this much time.
_MIN_RUNS = 3
_SECONDS_PER_ROW = 4.0


@dataclass
class Row:
    """One implementation on one job. Rows of one `job` are comparable, and the first is ours.

    A name that starts with neither "regcli" nor "limit" is a peer's.
    """

    job: str
    name: str
    seconds: list[float] = field(default_factory=list)
    error: float | None = None  # the worst point's distance from the truth, over the scene's radius
    bytes_moved: int | None = None
    memory: int | None = None
    note: str | None = None
    limit: Limit | None = None  # by default, `bytes_moved` at the copy rate

    @property
    def is_peer(self) -> bool:
        return bool(self.seconds) and not self.name.startswith(("regcli", "limit"))

    def within(self, limit: Limit) -> Row:
        self.limit = limit
        return self

    @classmethod
    def not_run(cls, job: str, name: str, problem: Exception) -> Row:
        first_line = f"not run: {type(problem).__name__}: {problem}".splitlines()[0]
        return cls(job, name, note=first_line[:160])


def miss(truth: Sim3, probes: Array, matrix: Array) -> float:
    """How far from the truth `matrix` puts the worst probe, over the scene's radius."""
    expected = truth.apply(probes)
    found = probes @ matrix[:3, :3].T + matrix[:3, 3]
    radius = np.sqrt(expected.var(axis=0).sum())
    return float(lengths(found - expected).max() / radius)


@dataclass(frozen=True)
class Bench:
    """The command's flags and the device, with the ways to time a row."""

    points: int | None
    repeats: int
    against: str | None
    gpu: Gpu | None
    tell: Listener
    cases: str | None = None

    @property
    def device(self) -> str:
        return self.gpu.name if self.gpu else "cpu"

    @functools.cached_property
    def limits(self) -> Limits:
        return Limits(self.gpu)

    def outside(self, function: str) -> str | None:
        """The Python file that has `function`: `--against` itself, or one within that folder."""
        if not self.against:
            return None
        given = Path(self.against)
        files = sorted(given.rglob("*.py")) if given.is_dir() else [given]
        return next((str(file) for file in files if function.encode() in file.read_bytes()), None)

    def time(
        self,
        job: str,
        name: str,
        work: Callable[[], Any],
        error: Callable[[Any], float] | None = None,
        clock: Clock = wall_clock,
    ) -> Row:
        """A first run warms up and gives the accuracy; the timed runs follow."""
        self.tell(f"{job}: {name}")
        answer = work()
        row = Row(job, name, error=error(answer) if error else None)
        began = time.perf_counter()
        for runs in range(self.repeats):
            if runs >= _MIN_RUNS and time.perf_counter() - began >= _SECONDS_PER_ROW:
                break
            row.seconds.append(clock(work))
        return row

    def peer(
        self,
        job: str,
        name: str,
        prepare: Callable[[], Callable[[], Any]],
        error: Callable[[Any], float],
    ) -> Row:
        """Times what `prepare` returns. A peer that is missing or fails only gets a note."""
        try:
            return self.time(job, name, prepare(), error)
        except Exception as problem:
            return Row.not_run(job, name, problem)

    def ready_peer(
        self, job: str, name: str, work: Callable[[], Any], error: Callable[[Any], float]
    ) -> Row:
        """As `peer`, for work that needs no preparation."""
        return self.peer(job, name, lambda: work, error)
