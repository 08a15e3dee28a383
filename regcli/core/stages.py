"""Timing the stages of a job, and telling a listener which one is running."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Listener = Callable[[str], None]


class Stages:
    """`with stages("read", "reading the clouds"):` times a stage and announces it."""

    def __init__(self, listener: Listener | None = None) -> None:
        self.seconds: dict[str, float] = {}
        self.tracing = False  # whether loops record every step, for a convergence curve
        self.tell: Listener = listener or (lambda _: None)

    @contextmanager
    def __call__(self, name: str, doing: str) -> Iterator[None]:
        """`name` is the key in `seconds`, and `doing` is what the listener is told."""
        self.tell(doing)
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - began
