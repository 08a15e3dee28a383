"""The entry point: the table of commands, and the exit code of each kind of failure."""

from __future__ import annotations

import errno
import gc
import importlib
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

import regcli
from regcli.cli import help, signals
from regcli.core.errors import InputError, RegcliError
from regcli.report.progress import say

# The commands and their summaries, by their section in `--help`. A summary is the first line of the
# command's docstring; it is repeated here so that `regcli --help` need not import any command.
SECTIONS = {
    "Aligning": {
        "align": "Find the transform that moves one cloud onto another.",
        "traj": "Align a trajectory to its reference, and measure ATE and RPE.",
        "merge": "Bring many scans into the first one's frame.",
        "compare": "Measure how far a cloud lies from its reference, both ways.",
        "chunks": "Re-align a DA3-Streaming or VGGT-Long run.",
        "batch": "Align many pairs in one process, or on a Dask cluster.",
    },
    "Files": {
        "apply": "Move a cloud or a trajectory by a transform.",
        "convert": "Rewrite a cloud or a trajectory in another format.",
        "transform": "Compose, invert or convert transforms.",
        "info": "Describe a cloud or a trajectory.",
        "view": "Show two clouds in a 3D window.",
    },
    "This machine": {
        "bench": "Measure speed and accuracy on this machine.",
        "doctor": "Say what this machine can run, and why not.",
    },
    "Companion kernels": {
        "spline": "Evaluate many piecewise polynomials at once.",
        "ml-loss": "Score X-ray amplitudes by maximum likelihood.",
        "hash": "Put integer keys in a hash table, and look keys up.",
        "qkan": "Evaluate QKAN's one-qubit activations and their gradients.",
    },
}
COMMANDS = [name for names in SECTIONS.values() for name in names]

_COMPLETION_FLAGS = ("--complete", "--show-completion", "--install-completion")

# As a shell reports a death by signal: 128 plus the signal's number.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


# Contexts and formatters are typed `Any`, because Click's classes move between versions of Typer.
class Command(TyperCommand):
    """A command with plain help and one-line usage errors."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return help.usage(self.params)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        help.write(formatter, help.sections(self.get_params(ctx)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with help.one_line_errors(ctx, args):
            return super().parse_args(ctx, list(args))  # the parser empties the list that it gets


class LazyGroup(TyperGroup):
    """`regcli` itself. Only the command that runs is imported and given a parser."""

    def list_commands(self, ctx: Any) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        single = typer.Typer(add_completion=False, rich_markup_mode=None)
        single.command(cmd_name, cls=Command)(_import_command(cmd_name))
        return typer.main.get_command(single)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        commands = {title: list(summaries.items()) for title, summaries in SECTIONS.items()}
        help.write(formatter, commands | help.sections(self.get_params(ctx)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # a shell is completing a line that is still being typed
            return super().parse_args(ctx, args)
        if args and args[0] in _COMPLETION_FLAGS:
            from regcli.cli import completion

            completion.run(ctx, args[0], args[1:])
            raise typer.Exit
        with help.one_line_errors(ctx, args):
            return super().parse_args(ctx, _command_first(args))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name = args[0]
        if name in COMMANDS or ctx.resilient_parsing:
            return super().resolve_command(ctx, args)
        if os.path.isfile(name):
            advice = "the command goes first, as in `regcli align SOURCE TARGET`"
        else:
            advice = help.did_you_mean(name, COMMANDS) or "see `regcli --help`"
        raise InputError(f"there is no command '{name}'; {advice}")


def _import_command(name: str) -> Callable[..., None]:
    """The command `ml-loss` is the function `ml_loss` in `cli/ml_loss.py`."""
    name = name.replace("-", "_")
    return getattr(importlib.import_module(f"regcli.cli.{name}"), name)


def _command_first(words: list[str]) -> list[str]:
    """Turn `help align` and `--help align` into `align --help`; refuse other flags in front."""
    if not words:
        return []
    first = words[0]
    command = next((word for word in words if word in COMMANDS), None)
    if first == "help" or (command and first in ("-h", "--help")):
        return [*words[1:2], "--help"]
    if command and first.startswith("-") and first not in ("--", "--version"):
        raise InputError(f"flags follow the command, as in `regcli {command} ... {first}`")
    return list(words)


app = typer.Typer(
    cls=LazyGroup,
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

    `regcli COMMAND --help` has each command's flags and examples. The examples' files are in the
    folder sample_data of regcli's source. The two completion flags also take a shell's name: bash,
    zsh or fish.

    Exit codes: 0 a trusted result, 1 a bug or a machine failure, 2 bad usage or input, 3 no
    trustworthy alignment.
    """
    if version:
        print(f"regcli {regcli.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(InputError.exit_code)


def main() -> NoReturn:
    _set_up_process()
    code = 0
    try:
        code = _run()
        sys.stdout.flush()
    except OSError as error:
        if error.errno == errno.EPIPE:
            code = _EXIT_BROKEN_PIPE
        elif error.errno == errno.ENOSPC:
            if code == 0:  # otherwise the command has printed its own error
                name = error.filename or "standard output"
                say("error", f"{name}: cannot be written: {error.strerror}")
            code = 1
        else:
            raise
        # Python flushes standard output again on exit, and would report the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # Python collects on exit, which takes most of a second after Numba has compiled. These two
    # packages would report what stays uncollected as leaks.
    if not {"triton", "gemmi"} & sys.modules.keys():
        gc.freeze()
    sys.exit(code)


def _set_up_process() -> None:
    # The matrices are tiny and the kernels have their own threads, so a BLAS thread pool would
    # only cost start-up time and compete for cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Otherwise Numba starts colorama, which sends a terminal a reset code on exit, whatever
    # NO_COLOR and TERM say.
    os.environ.setdefault("NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING", "1")
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    signals.unwind_on_signals()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # the caller closed it
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115


def _run() -> int:
    """Run the command in `sys.argv`, and return its exit code."""
    try:
        return int(app(prog_name="regcli", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return _EXIT_INTERRUPTED
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # Typer catches it, and exits with 1
            return _EXIT_BROKEN_PIPE
        if stop.code == 0:  # how Typer ends after completion
            return 0
        raise
    except RegcliError as error:
        say("error", str(error))
        return error.exit_code
    except MemoryError:
        say("error", "out of memory; free some, or use smaller inputs")
        return 1
