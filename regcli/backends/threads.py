"""The CPU's worker threads."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_busy_threads: set[int] = set()  # each runs a whole job


def thread_count() -> int:
    """`REGCLI_THREADS`, else the cores that this process may use."""
    chosen = os.environ.get("REGCLI_THREADS", "")
    if chosen.isdecimal() and int(chosen) > 0:
        return int(chosen)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool(threads: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is only a part of the key: a forked child needs threads of its own."""
    return ThreadPoolExecutor(threads, "regcli")


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Results come in order, so a sum over them has the same bits on any number of threads."""
    items = list(items)
    if len(items) < 2 or thread_count() <= max(len(_busy_threads), 1):
        return [work(item) for item in items]
    return list(_pool(thread_count(), os.getpid()).map(work, items))


def as_one_of_many(job: Callable[[], R]) -> R:
    """While such jobs fill the cores, each runs its loops on its own thread."""
    _busy_threads.add(threading.get_ident())
    try:
        return job()
    finally:
        _busy_threads.remove(threading.get_ident())
