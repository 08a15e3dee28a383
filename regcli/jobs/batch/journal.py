"""The results file. Each report is appended as one line, so the file also records what is done."""

from __future__ import annotations

import errno
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from regcli.core.errors import InputError, MachineError
from regcli.io.files import about
from regcli.jobs.batch.lines import Line
from regcli.report import document

_REPORT_PREFIX = f'{{"schema": {document.SCHEMA}, "line": '.encode()


class Journal:
    def __init__(self, path: str, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor

    def replay(self, lines: Iterator[Line]) -> Iterator[dict[str, Any]]:
        """The stored reports. Each consumes one of `lines`, and must belong to it.

        A half-written last report is removed, but only after all the others have matched.
        """
        complete_bytes = 0
        with about(self._path), open(self._descriptor, "rb", closefd=False) as file:
            for number, text in enumerate(file, 1):
                if _is_half_written(text, number):
                    os.ftruncate(self._descriptor, complete_bytes)
                    return
                report = _parse_report(text, number)
                line = next(lines, None)
                if line is None or (line.number, line.digest) != (report["line"], report["digest"]):
                    raise InputError(
                        f"its report on line {report['line']} belongs to another list, or to "
                        "other flags; resume with the same ones, or choose another -o"
                    )
                complete_bytes += len(text)
                yield report

    def append(self, report: dict[str, Any]) -> None:
        """The report is on the disk when this returns."""
        unwritten = document.encode(report)
        try:
            while unwritten:
                count = os.write(self._descriptor, unwritten)
                unwritten = unwritten[count:]
            os.fsync(self._descriptor)
        except OSError as error:
            raise MachineError(
                f"{self._path}: cannot be written: {error.strerror}; mend that and --resume"
            ) from None


def _is_half_written(text: bytes, number: int) -> bool:
    if text.endswith(b"\n"):
        return False
    # A power cut can leave zeros where the last write was to go. Zeros with no report before them
    # may be some other file, which must not be truncated.
    if number > 1:
        text = text.rstrip(b"\0")
    return _REPORT_PREFIX.startswith(text[: len(_REPORT_PREFIX)])


def _parse_report(text: bytes, number: int) -> dict[str, Any]:
    try:
        report = json.loads(text) if text.startswith(_REPORT_PREFIX) else {}
    except ValueError:
        report = {}
    if "digest" not in report or report.get("exit_code") not in (0, 1, 2, 3):
        raise InputError(f"line {number} is not a report of `regcli batch`; choose another -o")
    return report


@contextmanager
def open_journal(path: str, resume: bool) -> Iterator[Journal]:
    """Create or open the file, and lock it against other batches."""
    mode = os.O_RDWR | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
    with about(path):
        try:
            descriptor = os.open(path, mode, 0o666)
        except OSError as error:
            raise InputError(f"cannot be written: {error.strerror}") from None
    try:
        with about(path):
            _lock(descriptor)
            if os.fstat(descriptor).st_size and not resume:
                raise InputError(
                    "this file exists; add --resume to continue it, or remove it to start again"
                )
        yield Journal(path, descriptor)
    finally:
        os.close(descriptor)


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a file system without locks, where the batch runs unlocked.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(
                    "another batch is writing to it; wait for that one, or choose another -o"
                ) from None
