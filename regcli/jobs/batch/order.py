"""Lines are read early and run side by side, yet must behave as if they ran one after another."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator

from regcli.jobs.batch.lines import READ, WRITTEN, Line


class Turns:
    """Holds a line back while an unanswered one writes a file that it uses, or reads a file that it writes."""

    def __init__(self) -> None:
        self._open: deque[tuple[set[str], set[str]]] = deque()
        self._changed = threading.Condition()

    def admit(self, lines: Iterable[Line]) -> Iterator[Line]:
        for line in lines:
            names = line.paths(READ)
            read = _real(
                names + [name.rpartition(":")[0] for name in names if ":" in name]
            )  # FILE:KEY
            written = _real(line.paths(WRITTEN))
            with self._changed:
                while any(
                    writes & (read | written) or reads & written for reads, writes in self._open
                ):
                    self._changed.wait()
                self._open.append((read, written))
            yield line

    def answered(self) -> None:
        """The oldest line is done."""
        with self._changed:
            self._open.popleft()
            self._changed.notify()


def _real(paths: list[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths}
