"""The results file: one whole line per report, appended, so that it is its own record of what is done."""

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

_START = f'{{"schema": {document.SCHEMA}, "line": '.encode()


class Journal:
    def __init__(self, path: str, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor

    def replay(self, lines: Iterator[Line]) -> Iterator[dict[str, Any]]:
        """The reports already here, each taking its line from `lines`. Only if all match is a torn end removed."""
        whole = 0
        with about(self._path), open(self._descriptor, "rb", closefd=False) as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n") and _is_torn(text, number):
                    os.ftruncate(self._descriptor, whole)
                    return
                report, line = _report(text, number), next(lines, None)
                if line is None or (line.number, line.digest) != (report["line"], report["digest"]):
                    raise InputError(
                        f"its report on line {report['line']} belongs to another list, or to other flags; "
                        "resume with the same ones, or choose another -o"
                    )
                whole += len(text)
                yield report

    def append(self, text: bytes) -> None:
        """On the disk when this returns."""
        try:
            while text:
                text = text[os.write(self._descriptor, text) :]
            os.fsync(self._descriptor)
        except OSError as error:
            raise MachineError(
                f"{self._path}: cannot be written: {error.strerror}; mend that and --resume"
            ) from None


def _is_torn(text: bytes, number: int) -> bool:
    text = (
        text.rstrip(b"\0") if number > 1 else text
    )  # a power cut can leave zeros where the last write was to go
    return _START.startswith(text[: len(_START)])


def _report(text: bytes, number: int) -> dict[str, Any]:
    try:
        report = json.loads(text) if text.startswith(_START) else {}
    except ValueError:
        report = {}
    if "digest" not in report or report.get("exit_code") not in (0, 1, 2, 3):
        raise InputError(f"line {number} is not a report of `regcli batch`; choose another -o")
    return report


@contextmanager
def journal(path: str, resume: bool) -> Iterator[Journal]:
    with about(path):
        try:
            descriptor = os.open(
                path, os.O_RDWR | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0), 0o666
            )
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
            if error.errno in (
                errno.EAGAIN,
                errno.EACCES,
            ):  # anything else is a file system without locks
                raise InputError(
                    "another batch is writing to it; wait for that one, or choose another -o"
                ) from None
