"""From one line to its report: reading its clouds ahead, aligning them, and catching failures."""

from __future__ import annotations

import os
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from typing import Any

from regcli.core.cloud import Cloud
from regcli.core.errors import AlignmentError, InputError, RegcliError
from regcli.core.options import NAMED_STARTS, READER_FLAGS
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.io.clouds import read_cloud
from regcli.io.files import split_key
from regcli.io.hints import Hints
from regcli.jobs.align import align
from regcli.jobs.batch.lines import INPUT_KEYS, OUTPUT_KEYS, Line
from regcli.report import document

Report = dict[str, Any]

# A larger file is read in its turn, so that reading ahead cannot be what exhausts memory.
_MAX_PRELOAD_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class _PreloadedCloud(Cloud):
    """A cloud that still counts as its path, so that messages name it and no output replaces it."""

    path: str = ""
    original: Cloud | None = None

    def moved(self, transform: Sim3) -> Cloud:
        """The original may be a format's subclass of `Cloud`, with a `moved` of its own."""
        assert self.original is not None
        return self.original.moved(transform)

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


def with_clouds(line: Line) -> Line:
    """`line` with its clouds read.

    A cloud that cannot be read stays a path, and fails in its turn as it would in `align`.
    """
    if line.problem:
        return line
    keywords = dict(line.keywords)
    for role in ("source", "target"):
        with suppress(Exception):
            keywords[role] = _preload(keywords[role], line.keywords)
    return replace(line, keywords=keywords)


def _preload(path: str, keywords: dict[str, Any]) -> _PreloadedCloud | str:
    file = split_key(path)[0]
    # A pipe can be read only once, so an error here could not be repeated in the line's turn.
    if not os.path.isfile(file) or os.path.getsize(file) > _MAX_PRELOAD_BYTES:
        return path
    _prefetch(file)
    hints = Hints(**{key: keywords[key] for key in READER_FLAGS if key in keywords})
    with_fields = any(key in keywords for key in OUTPUT_KEYS if key != "output")
    cloud = read_cloud(path, with_fields, hints)
    return _PreloadedCloud(**vars(cloud), path=path, original=cloud)


def _prefetch(path: str) -> None:
    """Binary clouds are memory-mapped, so opening one does not yet bring it from the disk."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def answer(line: Line) -> Report:
    """Run the line. Any error becomes its report, so that the batch goes on."""
    if line.problem:
        return failure(line, line.problem, InputError.exit_code)
    try:
        result = align(**line.keywords)
    except AlignmentError as error:
        result = error.result
    except RegcliError as error:
        return failure(line, str(error), error.exit_code)
    except MemoryError:
        return failure(line, "out of memory; free some, or use smaller inputs")
    except Exception as error:
        bug = f"{type(error).__name__}: {error}"
        return failure(line, f"a bug in regcli ({bug}); `regcli align` shows where")
    result.warnings[:0] = line.warnings
    exit_code = 0 if result.ok else AlignmentError.exit_code
    return _batch_keys(line, exit_code) | document.as_dict(result)


def answer_from(folder: str, line: Line) -> Report:
    """`answer` on a cluster's worker. Relative paths start from `folder`, the command's own."""
    if os.path.isdir(folder):
        with chdir(folder):
            return answer(line)
    paths = line.paths(INPUT_KEYS + OUTPUT_KEYS)
    relative = [path for path in paths if not os.path.isabs(path) and path not in NAMED_STARTS]
    if relative and not line.problem:
        reason = (
            f"{relative[0]}: the worker has no folder {folder}; "
            "share it, or give the worker's absolute paths"
        )
        return failure(line, reason, InputError.exit_code)
    return answer(line)


def failure(line: Line, reason: str, exit_code: int = 1) -> Report:
    """A report with the keys of any other, which are null where nothing was computed."""
    nulls = dict.fromkeys(document.as_dict(Result()))
    known = {
        "schema": document.SCHEMA,
        "status": "failed",
        "code": "bad_input" if exit_code == InputError.exit_code else "error",
        "reason": reason,
        "warnings": [],
        "alternatives": [],
    }
    return _batch_keys(line, exit_code) | nulls | known


def _batch_keys(line: Line, exit_code: int) -> Report:
    """What a batch adds to `align`'s report. The journal recognises a report by the first two."""

    def name(role: str) -> str | None:
        return str(line.keywords[role]) if role in line.keywords else None

    return {
        "schema": document.SCHEMA,
        "line": line.number,
        "id": line.id,
        "source": name("source"),
        "target": name("target"),
        "exit_code": exit_code,
        "digest": line.digest,
    }
