"""The entry point: the commands, and how every way of failing ends."""

from __future__ import annotations

import gc
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

import regcli
from regcli.cli import (
    align,
    apply,
    batch,
    bench,
    chunks,
    convert,
    doctor,
    hash,
    info,
    merge,
    ml_loss,
    qkan,
    spline,
    traj,
    view,
)
from regcli.core.errors import RegcliError
from regcli.report.plain import say

# Plain help: Rich's takes longer to import than the rest of `--help` takes to run.
app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for job in (align.align, traj.traj, merge.merge, chunks.chunks, batch.batch):
    app.command()(job)
for command in (apply.apply, convert.convert, info.info, view.view, bench.bench, doctor.doctor):
    app.command()(command)
for companion in (spline.spline, ml_loss.ml_loss, hash.hash, qkan.qkan):
    app.command()(companion)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Register point clouds: two clouds in, the transform out.

    \b
    Example:
      regcli align source.ply target.ply > transform.txt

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
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, which removes draft files
    try:
        code = _run()
        sys.stdout.flush()
    except BrokenPipeError:
        code = 141
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again on exit
    sys.exit(code)


def _run() -> int:
    try:
        return int(app(prog_name="regcli", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # Typer's own handling, which exits with 1
            return 141
        raise
    except RegcliError as error:
        say("error", str(error))
        return error.exit_code
    except MemoryError:
        say("error", "out of memory; free some, or use smaller inputs")
        return 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error's class depends on Typer's version
            raise
        where = getattr(getattr(error, "ctx", None), "command_path", "regcli")
        say("error", f"{' '.join(error.format_message().split()).rstrip('.')}; see `{where} --help`")
        return 2
