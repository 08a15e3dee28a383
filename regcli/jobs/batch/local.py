"""Answering lines in this process: small pairs side by side on the CPU, and the rest in turn."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from regcli.backends.threads import as_one_of_many, thread_count
from regcli.core.cloud import Cloud
from regcli.jobs.batch.answer import Report, answer, with_clouds
from regcli.jobs.batch.lines import INPUT_KEYS, OUTPUT_KEYS, Line
from regcli.jobs.cluster import ahead

_SMALL_ROWS = 500_000  # a larger cloud keeps all cores busy alone, and many would fill memory
_AHEAD_PER_THREAD = 4  # so that one slow pair does not idle the other threads
# Only the main thread removes its unfinished files on a signal, and one thread does the reading.
_OTHER_FILES = tuple(key for key in INPUT_KEYS + OUTPUT_KEYS if key != "init")


def answer_all(lines: Iterable[Line]) -> Generator[Report, None, None]:
    """Reports in order, each as soon as it is ready. A thread reads the clouds ahead."""
    threads = ThreadPoolExecutor(thread_count(), "regcli-pair")
    # The values of `device` under which a small pair has taken the CPU's compiled loops. Those
    # release the GIL, which NumPy's small steps and the GPU's launches do not.
    threaded: set[str] = set()

    def in_turn(line: Line, begun: threading.Event) -> Report:
        begun.set()
        report = answer(line)
        if _is_small(line) and report["backend"] == "numba":
            threaded.add(line.keywords["device"])
        return report

    def tasks() -> Iterator[Callable[[], Report]]:
        for line in map(with_clouds, lines):
            if _is_small(line) and line.keywords["device"] in threaded:
                yield threads.submit(as_one_of_many, functools.partial(answer, line)).result
            else:
                begun = threading.Event()
                yield functools.partial(in_turn, line, begun)
                begun.wait()  # so only one large pair is read ahead

    try:
        with closing(ahead(tasks(), _AHEAD_PER_THREAD * thread_count())) as waiting:
            for task in waiting:
                yield task()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _is_small(line: Line) -> bool:
    """Whether its clouds are small and in memory, and it needs no other large file."""
    if line.problem or line.paths(_OTHER_FILES):
        return False
    clouds: list[Cloud] = [line.keywords["source"], line.keywords["target"]]
    return all(len(cloud.points) <= _SMALL_ROWS for cloud in clouds)
