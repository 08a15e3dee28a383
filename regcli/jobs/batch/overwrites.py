"""Keeping a batch's lines from writing over each other's files, its list or its results."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from regcli.io.files import is_stream
from regcli.jobs.batch.lines import OUTPUT_KEYS, FileUse, Line


def protect_files(lines: Iterable[Line], paths: list[str]) -> Iterator[Line]:
    """Fail each line that would write over one of `paths`: the list or the results."""
    protected = [os.stat(path) for path in paths if path != "-" and os.path.exists(path)]
    if "-" in paths:
        protected.append(os.fstat(0))

    def is_protected(path: str) -> bool:
        if not os.path.isfile(path):
            return False
        return any(os.path.samestat(os.stat(path), status) for status in protected)

    for line in lines:
        for path in filter(is_protected, line.paths(OUTPUT_KEYS)):
            problem = f"{path}: this is the batch's list or its results; choose another name"
            line = replace(line, problem=problem)
        yield line


class Claims:
    """Which line first named each file. A later line may read that file, but not write it."""

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}  # by real path: "an input of line 3"
        self._replaced: dict[str, int] = {}  # outputs that existed before their line, and that line

    def checked(self, line: Line) -> Line:
        """The list's next line, failed if it would overwrite a file of an earlier one."""
        for path in line.paths(OUTPUT_KEYS):
            owner = self._owners.get(os.path.realpath(path))
            if owner and not line.problem and not is_stream(path):
                problem = (
                    f"{path}: this is also {owner}, and is never overwritten; choose another name"
                )
                line = replace(line, problem=problem)

        use = FileUse.of(line)
        warnings = [
            f"{path} existed before this batch, but is also an output of line "
            f"{self._replaced[path]}; this line read what that one left there"
            for path in sorted(use.reads & self._replaced.keys())
        ]
        for path in use.reads:
            self._owners.setdefault(path, f"an input of line {line.number}")
        for path in () if line.problem else use.writes - use.reads:
            self._owners[path] = f"an output of line {line.number}"
            if os.path.isfile(path):
                self._replaced[path] = line.number
        return replace(line, warnings=tuple(warnings))

    def resumed(self) -> None:
        """The lines so far ran earlier, so the outputs that exist are their own."""
        self._replaced.clear()
