"""From one line to its report: aligning its clouds, and catching failures."""

from __future__ import annotations

import os
from contextlib import chdir
from typing import Any

from regcli.core.errors import AlignmentError, InputError, RegcliError
from regcli.core.options import NAMED_STARTS
from regcli.core.result import Result
from regcli.jobs.align import align
from regcli.jobs.batch.lines import INPUT_KEYS, OUTPUT_KEYS, Line
from regcli.report import document

Report = dict[str, Any]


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
