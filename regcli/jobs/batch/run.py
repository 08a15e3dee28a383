"""The whole `batch` job: skip what is done, run the rest, and pass the reports on in order."""

from __future__ import annotations

import functools
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from regcli.backends.device import Request
from regcli.core.errors import InputError
from regcli.core.options import REGION_FLAGS, Options
from regcli.core.selection import Selection
from regcli.io.files import check_outputs
from regcli.jobs import cluster
from regcli.jobs.batch.answer import Report, answer_from, failure
from regcli.jobs.batch.journal import open_journal
from regcli.jobs.batch.lines import FileUse, Line, open_list, read_lines
from regcli.jobs.batch.local import answer_all
from regcli.jobs.batch.overwrites import Claims, protect_files
from regcli.registration.inputs import load_start


@dataclass
class Tally:
    """How many lines ended with each exit code, those of a resumed run included."""

    codes: Counter[int] = field(default_factory=Counter)
    resumed: int = 0

    @property
    def exit_code(self) -> int:
        """The most serious: the machine's failure (1), then bad input (2), then a refusal (3)."""
        return min((code for code in self.codes if code != 0), default=0)

    def __str__(self) -> str:
        ok = self.codes[0]
        counts = f"{ok:,} ok, {self.codes.total() - ok:,} failed"
        if self.resumed:
            counts += f" ({self.resumed:,} from the earlier run)"
        return counts


def run(
    list_path: str,
    defaults: dict[str, Any],
    deliver: Callable[[Report, Tally], None],
    *,
    output: str | None = None,
    resume: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
) -> Tally:
    """Align every pair of the list, in this process or on a Dask cluster.

    `defaults` are keywords of `regcli.align` for every line. `deliver` gets each new report, once
    it is saved in `output`.
    """
    # A bad flag fails here, once, and not on every line.
    options = Options(**{key: defaults[key] for key in defaults if key not in REGION_FLAGS})
    Selection.of(defaults.get("crop"), defaults.get("range"))
    Request.parse(options.device)
    if scheduler is None:  # else the file of --init may exist on the workers only
        load_start(options)
    _check_output(list_path, output, resume)
    claims = Claims()
    listed = read_lines(open_list(list_path), defaults | {"device": options.device})
    lines = map(claims.checked, listed)

    tally = Tally()
    with ExitStack() as stack:
        journal = None
        if output:
            journal = stack.enter_context(open_journal(output, resume))
            for report in journal.replay(lines):
                tally.codes[report["exit_code"]] += 1
                tally.resumed += 1
            claims.resumed()

        pool = stack.enter_context(cluster.pool(scheduler, workers, options.device))
        dependencies = _FileDependencies()
        ready = dependencies.admit(protect_files(lines, [list_path, output or "/dev/stdout"]))
        if pool.remote:
            reports = pool.map(functools.partial(answer_from, os.getcwd()), ready, lost=failure)
        else:
            reports = stack.enter_context(closing(answer_all(ready)))

        for report in reports:
            if journal:
                journal.append(report)
            dependencies.release_oldest()
            tally.codes[report["exit_code"]] += 1
            deliver(report, tally)
    return tally


def _check_output(list_path: str, output: str | None, resume: bool) -> None:
    if output is None:
        if resume:
            raise InputError("--resume continues a results file; name it with -o FILE")
        return
    check_outputs([output], [list_path])
    if os.path.exists(output) and not os.path.isfile(output):
        raise InputError(
            f"{output}: -o needs a regular file; for a pipe, leave -o out and use standard output"
        )


class _FileDependencies:
    """Makes lines that are read ahead, or run side by side, behave as if they ran in turn.

    A line is held back while an unfinished one writes a file that it reads. `admit` runs on another
    thread than `release_oldest`.
    """

    def __init__(self) -> None:
        self._unfinished: deque[FileUse] = deque()
        self._changed = threading.Condition()

    def admit(self, lines: Iterable[Line]) -> Iterator[Line]:
        for line in lines:
            use = FileUse.of(line)
            with self._changed:
                while any(use.reads & earlier.writes for earlier in self._unfinished):
                    self._changed.wait()
                self._unfinished.append(use)
            yield line

    def release_oldest(self) -> None:
        with self._changed:
            self._unfinished.popleft()
            self._changed.notify()
