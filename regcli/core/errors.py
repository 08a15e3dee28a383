"""Expected failures. Each message is one line that names the cause, then what to do."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regcli.core.result import Result


class RegcliError(Exception):
    exit_code = 1


class MachineError(RegcliError, RuntimeError):
    """The machine failed: a GPU that was asked for is unusable, or a disk is full."""


class InputError(RegcliError, ValueError):
    """Bad usage or bad input."""

    exit_code = 2


class AlignmentError(RegcliError):
    """No trustworthy alignment exists. `result` holds the evidence."""

    exit_code = 3

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return str(self.result.reason)
