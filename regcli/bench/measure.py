"""Timing, and what a benchmark is given and returns."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from regcli.backends.threads import in_parallel, thread_count
from regcli.core.arrays import Array, blocks, lengths
from regcli.core.errors import MachineError
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener
from regcli_kernels.gpu import Gpu

_SECONDS_PER_ROW = 4.0  # after three runs, a slow row stops here


@dataclass
class Row:
    """One implementation on one job. Rows of one `job` are comparable; the first is ours."""

    job: str
    name: str
    seconds: list[float] = field(default_factory=list)
    error: float | None = None  # the worst point's distance from the truth, over the scene's radius
    bytes_moved: int | None = None
    memory: int | None = None
    note: str | None = None

    @classmethod
    def not_run(cls, job: str, name: str, problem: Exception) -> Row:
        return cls(job, name, note=f"not run: {type(problem).__name__}: {problem}".splitlines()[0][:160])


def miss(truth: Sim3, probes: Array, matrix: Array) -> float:
    """How far from the truth `matrix` puts the worst probe, over the scene's radius."""
    due = truth.apply(probes)
    return float(lengths(probes @ matrix[:3, :3].T + matrix[:3, 3] - due).max() / np.sqrt(due.var(axis=0).sum()))


def wall_clock(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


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
        clock: Callable[[Callable[[], object]], float] = wall_clock,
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

    def peer(self, job: str, name: str, prepare: Callable[[], Callable[[], Any]], error: Callable[[Any], float]) -> Row:
        """Time what `prepare` returns. A peer that is missing or fails gets a note and does not stop the run."""
        try:
            return self.time(job, name, prepare(), error)
        except Exception as problem:
            return Row.not_run(job, name, problem)

    def ready_peer(self, job: str, name: str, work: Callable[[], Any], error: Callable[[Any], float]) -> Row:
        return self.peer(job, name, lambda: work, error)

    def copy_rate(self) -> float:
        """Bytes read plus bytes written per second, by a large copy within the device's memory."""
        if gpu := self.gpu:
            size = min(1 << 30, gpu.card.memory()[0] // 4)
            source, copy = gpu.empty(size, np.uint8), gpu.empty(size, np.uint8)
            gpu.fill_bytes(source, 0x5A)
            row = self.time("limit", "copy", lambda: gpu.copy(copy, source), clock=gpu.seconds)
        else:
            size = 1 << 28
            a, b = np.full(size, 0x5A, np.uint8), np.empty(size, np.uint8)
            parts = list(blocks(size, -(-size // thread_count())))
            row = self.time("limit", "copy", lambda: in_parallel(lambda part: np.copyto(b[part], a[part]), parts))
        return 2 * size / float(np.median(row.seconds))


def run_python(arguments: Sequence[str]) -> str:
    """The standard output of a new Python process."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False, env=os.environ)
    if done.returncode:
        raise MachineError(f"a benchmark's process failed: {(done.stderr.strip().splitlines() or ['no message'])[-1]}")
    return done.stdout
