"""A whole batch: skip what is done, answer the rest, and pass each report on in the list's order."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from regcli.backends.device import Request
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.io.files import check_outputs
from regcli.jobs import cluster
from regcli.jobs.batch.answer import Report, answer, answer_from, failure, with_clouds
from regcli.jobs.batch.journal import journal
from regcli.jobs.batch.lines import WRITTEN, Line, open_list, read_lines
from regcli.jobs.batch.order import Turns
from regcli.registration.inputs import load_start
from regcli.report import document


@dataclass
class Tally:
    codes: Counter[int] = field(
        default_factory=Counter
    )  # lines by their exit code, resumed ones included
    resumed: int = 0

    @property
    def exit_code(self) -> int:
        """The gravest: the machine's failure, then bad input, then a refusal."""
        return min(filter(None, self.codes), default=0)


def run(
    listing: str,
    defaults: dict[str, Any],
    deliver: Callable[[Report, Tally], None],
    *,
    output: str | None = None,
    resume: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
) -> Tally:
    """`defaults` are keywords of `regcli.align` for every line. `deliver` gets each new report once it is saved."""
    options = Options(**defaults)
    Request.parse(options.device)
    if scheduler is None:  # else the file may be on the workers alone
        load_start(options)
    _check_output(listing, output, resume)
    lines = read_lines(open_list(listing), defaults | {"device": options.device})
    tally, turns = Tally(), Turns()
    with ExitStack() as stack:
        results = stack.enter_context(journal(output, resume)) if output else None
        for report in results.replay(lines) if results else ():
            tally.codes[report["exit_code"]] += 1
            tally.resumed += 1
        pool = stack.enter_context(cluster.pool(scheduler, workers, options.device))
        due = turns.admit(_sparing(lines, [listing, output or "/dev/stdout"]))
        if pool.remote:
            reports = pool.map(functools.partial(answer_from, os.getcwd()), due, lost=failure)
        else:
            reports = pool.map(
                answer, stack.enter_context(closing(cluster.ahead(map(with_clouds, due), 1)))
            )
        for report in reports:
            if results:
                results.append(document.encode(report))
            turns.answered()
            tally.codes[report["exit_code"]] += 1
            deliver(report, tally)
    return tally


def _check_output(listing: str, output: str | None, resume: bool) -> None:
    if output is None:
        if resume:
            raise InputError("--resume continues a results file; name it with -o FILE")
        return
    check_outputs([output], [listing])
    if os.path.exists(output) and not os.path.isfile(output):
        raise InputError(
            f"{output}: -o needs a regular file; for a pipe, leave -o out and use standard output"
        )


def _sparing(lines: Iterable[Line], own: list[str]) -> Iterator[Line]:
    """No line may write over the list or the results."""
    kept = [
        os.fstat(0) if path == "-" else os.stat(path)
        for path in own
        if path == "-" or os.path.exists(path)
    ]
    for line in lines:
        for path in line.paths(WRITTEN):
            if os.path.isfile(path) and any(
                os.path.samestat(os.stat(path), status) for status in kept
            ):
                line = replace(
                    line,
                    problem=f"{path}: this is the batch's list or its results; choose another name",
                )
        yield line
