"""Keeping BLAS to one thread, as its pool spins on the cores that the CPU's loops need."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# The limit is the process's, so the first of several jobs sets it and the last lifts it.
_lock = threading.Lock()
_limit = ExitStack()
_jobs = 0


@contextmanager
def single_threaded() -> Iterator[None]:
    global _jobs
    with _lock:
        # The command sets this variable before NumPy loads, which spares it the import.
        if _jobs == 0 and os.environ.get("OPENBLAS_NUM_THREADS") != "1":
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _jobs += 1
    try:
        yield
    finally:
        with _lock:
            _jobs -= 1
            if _jobs == 0:
                _limit.close()


@functools.cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
