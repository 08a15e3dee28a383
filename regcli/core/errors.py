"""Expected failures. Each message is one line that names the cause, then what to do."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from regcli.core.result import Result


class Refusal(NamedTuple):
    """Why no transform can be trusted."""

    code: str  # a stable word for the kind of refusal
    cause: str
    advice: str = ""  # often names a flag of `align`, so other commands show the cause alone

    def __str__(self) -> str:
        return f"{self.cause}; {self.advice}" if self.advice else self.cause


class Caveat(NamedTuple):
    """A warning about a transform that can be trusted."""

    cause: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.cause}; {self.advice}" if self.advice else self.cause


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
