"""Threads for NumPy's work, and for loops that take long enough to be handed out by Python."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from regcli_kernels.runtime.cpu_team import thread_count as thread_count

T = TypeVar("T")
R = TypeVar("R")


@functools.cache
def _pool(threads: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is only a part of the key: a forked child needs threads of its own."""
    return ThreadPoolExecutor(threads, "regcli")


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Results come in order, so a sum over them has the same bits on any number of threads."""
    items = list(items)
    if len(items) < 2 or thread_count() == 1:
        return [work(item) for item in items]
    return list(_pool(thread_count(), os.getpid()).map(work, items))
