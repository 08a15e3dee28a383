"""What a benchmark is given and returns."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from regcli.bench.limits import Limits
from regcli.bench.timing import Clock, Limit, wall_clock
from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli_kernels.runtime.gpu import Gpu

_SECONDS_PER_ROW = 4.0  # after three runs, a slow row stops here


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
        return cls(
            job, name, note=f"not run: {type(problem).__name__}: {problem}".splitlines()[0][:160]
        )


def miss(truth: Sim3, probes: Array, matrix: Array) -> float:
    """How far from the truth `matrix` puts the worst probe, over the scene's radius."""
    due = truth.apply(probes)
    return float(
        lengths(probes @ matrix[:3, :3].T + matrix[:3, 3] - due).max()
        / np.sqrt(due.var(axis=0).sum())
    )


@dataclass(frozen=True)
class Bench:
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
        given = Path(self.against) if self.against else None
        files = [] if given is None else sorted(given.rglob("*.py")) if given.is_dir() else [given]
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
        row, began = Row(job, name, error=error(answer) if error else None), time.perf_counter()
        while len(row.seconds) < self.repeats and (
            len(row.seconds) < 3 or time.perf_counter() - began < _SECONDS_PER_ROW
        ):
            row.seconds.append(clock(work))
        return row

    def peer(
        self,
        job: str,
        name: str,
        prepare: Callable[[], Callable[[], Any]],
        error: Callable[[Any], float],
    ) -> Row:
        """Time what `prepare` returns. A peer that is missing or fails gets a note and does not stop the run."""
        try:
            return self.time(job, name, prepare(), error)
        except Exception as problem:
            return Row.not_run(job, name, problem)

    def ready_peer(
        self, job: str, name: str, work: Callable[[], Any], error: Callable[[Any], float]
    ) -> Row:
        return self.peer(job, name, lambda: work, error)
