"""The output folder of jobs that write several files."""

from __future__ import annotations

import os
from collections.abc import Iterable

from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.io.files import check_outputs
from regcli.io.graphs import numbers


def prepare(folder: str, names: Iterable[str], inputs: Iterable[str]) -> None:
    """Make the folder, and refuse before any work what could not be written."""
    if folder == "-":
        raise InputError(
            "-o names a folder, and cannot be standard output; use --json for the report"
        )
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{folder}: cannot be made a folder: {cause}; choose another -o") from None
    check_outputs([os.path.join(folder, name) for name in names], inputs)


def leftovers(folder: str, names: Iterable[str], written: Iterable[str]) -> list[str]:
    """A warning if files that this run did not write could pass for its result."""
    fresh = set(written)
    stale = [
        name for name in names if name not in fresh and os.path.exists(os.path.join(folder, name))
    ]
    if not stale:
        return []
    return [f"{folder}: left from an earlier run, and not part of this result: {', '.join(stale)}"]


def rows_of(values: Iterable[Array]) -> bytes:
    """Each array as one line of numbers. Adding 0.0 turns -0.0 into 0.0."""
    return "".join(numbers(row.ravel() + 0.0) + "\n" for row in values).encode()
