"""The CPU's worker threads."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from regcli_kernels.runtime.cpu_team import thread_count as thread_count

T = TypeVar("T")
R = TypeVar("R")

_busy_threads: set[int] = set()  # each runs a whole job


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
