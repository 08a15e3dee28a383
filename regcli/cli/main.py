"""The entry point, and how every way of failing ends."""

from __future__ import annotations

import errno
import gc
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

import regcli
from regcli.cli.commands import Commands
from regcli.core.errors import RegcliError
from regcli.report.plain import say

app = typer.Typer(
    cls=Commands,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Register point clouds: two clouds in, the transform out.

    \b
    Example:
      regcli align src.ply tgt.ply > transform.txt

    `regcli COMMAND --help` has each command's flags and examples. The examples' files are in the folder sample_data of
    regcli's source. The two completion flags also take a shell's name: bash, zsh or fish.

    Exit codes: 0 a trusted result, 1 a bug or a machine failure, 2 bad usage or input, 3 no trustworthy alignment.
    """
    if version:
        print(f"regcli {regcli.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(2)


def main() -> NoReturn:
    # Our matrices are tiny and our threads are our own: a BLAS pool would only cost start-up time and contend.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Or Numba starts colorama, which sends a terminal a reset code on exit, whatever NO_COLOR and TERM say.
    os.environ.setdefault("NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING", "1")
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # unwinds, which removes draft files
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # the caller closed it
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    code = 0
    try:
        code = _run()
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        if error.errno == errno.ENOSPC and not code:
            say(
                "error",
                f"{error.filename or 'standard output'}: cannot be written: {error.strerror}",
            )
        code = 141 if error.errno == errno.EPIPE else 1
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or Python complains again on exit
    sys.exit(code)


def _run() -> int:
    try:
        return int(app(prog_name="regcli", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except SystemExit as stop:
        if isinstance(
            stop.__context__, BrokenPipeError
        ):  # Typer's own handling, which exits with 1
            return 141
        raise
    except RegcliError as error:
        say("error", str(error))
        return error.exit_code
    except MemoryError:
        say("error", "out of memory; free some, or use smaller inputs")
        return 1
