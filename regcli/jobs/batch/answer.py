"""From one line to its report."""

from __future__ import annotations

import os
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from typing import Any

from regcli.core.cloud import Cloud
from regcli.core.errors import AlignmentError, InputError, RegcliError
from regcli.core.options import NAMED_STARTS
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.io.clouds import read_cloud
from regcli.io.files import split_key
from regcli.io.hints import Hints
from regcli.jobs.align import align
from regcli.jobs.batch.lines import HINTS, READ, WRITTEN, Line
from regcli.report import document

Report = dict[str, Any]

_EARLY_BYTES = (
    1 << 30
)  # a larger file is read in its turn, so that reading ahead cannot be what exhausts memory


@dataclass(frozen=True, eq=False)
class _ReadEarly(Cloud):
    """Still counts as its path, so that messages name it and no output may replace it."""

    path: str = ""
    read: Cloud | None = None

    def moved(self, transform: Sim3) -> Cloud:
        """As its own format has it."""
        assert self.read is not None
        return self.read.moved(transform)

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


def with_clouds(line: Line) -> Line:
    """`line` with its clouds read. One that cannot be read stays a path, and fails in its turn as `align` would."""
    if line.problem:
        return line
    keywords = dict(line.keywords)
    whole = any(key in keywords for key in WRITTEN if key != "output")
    for role in ("source", "target"):
        with suppress(Exception):
            path = keywords[role]
            file = split_key(path)[0]
            if (
                os.path.isfile(file) and os.path.getsize(file) <= _EARLY_BYTES
            ):  # a pipe can be read only once
                _fetch(file)
                hints = Hints(**{key: keywords[key] for key in HINTS if key in keywords})
                cloud = read_cloud(path, whole, hints)
                keywords[role] = _ReadEarly(**vars(cloud), path=path, read=cloud)
    return replace(line, keywords=keywords)


def _fetch(path: str) -> None:
    """Binary clouds are mapped, not read, so the disk has to be asked."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def answer(line: Line) -> Report:
    """Whatever goes wrong belongs to this line alone."""
    if line.problem:
        return failure(line, line.problem, InputError.exit_code)
    try:
        result = align(**line.keywords)
    except AlignmentError as refusal:
        result = refusal.result
    except RegcliError as error:
        return failure(line, str(error), error.exit_code)
    except MemoryError:
        return failure(line, "out of memory; free some, or use smaller inputs")
    except Exception as error:
        return failure(
            line, f"a bug in regcli ({type(error).__name__}: {error}); `regcli align` shows where"
        )
    return _head(line, 0 if result.ok else AlignmentError.exit_code) | document.as_dict(result)


def answer_from(folder: str, line: Line) -> Report:
    """On a worker, whose own folder is not the one that the list's paths start from."""
    if os.path.isdir(folder):
        with chdir(folder):
            return answer(line)
    relative = [
        path
        for path in line.paths(READ + WRITTEN)
        if not os.path.isabs(path) and path not in NAMED_STARTS
    ]
    if relative and not line.problem:
        why = f"{relative[0]}: the worker has no folder {folder}; share it, or give the worker's absolute paths"
        return failure(line, why, InputError.exit_code)
    return answer(line)


def failure(line: Line, reason: str, exit_code: int = 1) -> Report:
    """The keys of any report, null where nothing was computed."""
    known = {"schema": document.SCHEMA, "status": "failed", "reason": reason, "warnings": []}
    return _head(line, exit_code) | dict.fromkeys(document.as_dict(Result())) | known


def _head(line: Line, exit_code: int) -> Report:
    names = {
        role: str(line.keywords[role]) if role in line.keywords else None
        for role in ("source", "target")
    }
    head = {"schema": document.SCHEMA, "line": line.number, "id": line.id}
    return head | names | {"exit_code": exit_code, "digest": line.digest}
