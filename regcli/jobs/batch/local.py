"""Answering lines on this machine: small pairs side by side in workers, and the rest in turn."""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from regcli.io.files import split_key
from regcli.jobs.batch.answer import Report, answer
from regcli.jobs.batch.clouds import CloudCache
from regcli.jobs.batch.lines import INPUT_KEYS, OUTPUT_KEYS, Line
from regcli.jobs.cluster import ahead
from regcli.jobs.processes import WorkerLostError, Workers, worker_count

_SMALL_BYTES = 8 << 20  # a larger cloud keeps all cores busy alone, and many would fill memory
_AHEAD_PER_WORKER = 8  # so that one slow pair does not idle the other workers
_WORTH_STARTING = 12  # lines that wait; fewer are answered before the workers would be ready
_CACHE_BYTES = 2 << 30  # of this process, and of all the workers together
# Workers are killed when the batch ends, so they write no files; and weights may be large.
_OTHER_FILES = tuple(
    key for key in INPUT_KEYS + OUTPUT_KEYS if key not in ("source", "target", "init")
)


@dataclass(eq=False)
class _Turn:
    line: Line
    preloaded: Line | None = None
    elsewhere: Future[Report] | None = None
    begun: threading.Event = field(default_factory=threading.Event)


class _Sharing:
    """Gives the small lines that wait to the workers, whenever there are enough of them."""

    def __init__(self, stack: ExitStack) -> None:
        self.count = worker_count()
        self.workers: Workers | None = None
        self._stack = stack
        self._waiting: deque[_Turn] = deque()
        self._lock = threading.Lock()
        self._enough = _WORTH_STARTING if self.count > 1 else float("inf")
        # The first line runs alone, so that a first run compiles each kernel once.
        self._compiled = False

    def offer(self, turn: _Turn) -> None:
        with self._lock:
            self._waiting.append(turn)
            self._share()

    def take(self, turn: _Turn) -> Future[Report] | None:
        """None if the line is the caller's to answer."""
        with self._lock:
            if self._waiting and self._waiting[0] is turn:
                self._waiting.popleft()
            return turn.elsewhere

    def note_answer(self) -> None:
        with self._lock:
            self._compiled = True
            self._share()

    def stop(self) -> None:
        with self._lock:
            self._enough = float("inf")

    def _share(self) -> None:
        if len(self._waiting) < self._enough:
            return
        self.workers = self.workers or self._stack.enter_context(Workers(self.count))
        while self._compiled and self._waiting:
            turn = self._waiting.popleft()
            task = functools.partial(_answer_in_worker, turn.line, self.count)
            turn.elsewhere = self.workers.submit(task)
            self._enough = 2  # a line that comes alone is answered sooner on all cores


def answer_all(lines: Iterable[Line]) -> Generator[Report, None, None]:
    """Reports in order, each as soon as it is ready. A thread reads the clouds ahead."""
    clouds = CloudCache(_CACHE_BYTES)

    def turns() -> Iterator[_Turn]:
        for line in lines:
            turn, small = _Turn(line), _is_small(line)
            if not (small and sharing.workers):
                turn.preloaded = clouds.fill_in(line)
            if small:
                sharing.offer(turn)
            yield turn
            if not small:
                turn.begun.wait()  # so only one large pair is read ahead

    def report_of(turn: _Turn) -> Report:
        turn.begun.set()
        if elsewhere := sharing.take(turn):
            with suppress(WorkerLostError):
                return elsewhere.result()
        report = answer(turn.preloaded or clouds.fill_in(turn.line))
        clouds.trim()
        sharing.note_answer()
        return report

    with ExitStack() as stack:
        sharing = _Sharing(stack)
        try:
            with closing(ahead(turns(), _AHEAD_PER_WORKER * sharing.count)) as waiting:
                yield from map(report_of, waiting)
        finally:
            sharing.stop()


@functools.cache
def _worker_clouds(workers: int) -> CloudCache:
    return CloudCache(_CACHE_BYTES // workers)


def _answer_in_worker(line: Line, workers: int) -> Report:
    clouds = _worker_clouds(workers)
    report = answer(clouds.fill_in(line))
    clouds.trim()
    return report


def _is_small(line: Line) -> bool:
    """Whether its clouds are small files, and it needs no other large one."""
    if line.problem or line.paths(_OTHER_FILES):
        return False
    files = (split_key(path)[0] for path in line.paths(("source", "target")))
    return all(os.path.isfile(file) and os.path.getsize(file) <= _SMALL_BYTES for file in files)
