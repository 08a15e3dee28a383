"""Notifications that a kernel is being compiled. Listeners run on the thread that compiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_listeners: list[Callable[[str], None]] = []


@contextmanager
def on_compile(listener: Callable[[str], None]) -> Iterator[None]:
    """Within this block, `listener` gets the name of each kernel before it is compiled."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announce(kernel: str) -> None:
    for listener in _listeners.copy():
        listener(kernel)


def message(kernel: str) -> str:
    """The progress message."""
    return f"compiling {kernel} (first use only)"
