"""The table of commands. Only the one that runs is imported and given a parser."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from regcli.cli import help
from regcli.core.errors import InputError

SECTIONS = {
    "Aligning": ("align", "traj", "merge", "chunks", "batch"),
    "Files": ("apply", "convert", "info", "view"),
    "This machine": ("bench", "doctor"),
    "Companion kernels": ("spline", "ml-loss", "hash", "qkan"),
}
NAMES = [name for names in SECTIONS.values() for name in names]
_COMPLETION_FLAGS = ("--complete", "--show-completion", "--install-completion")


def _function(name: str) -> Callable[..., None]:
    name = name.replace("-", "_")
    return getattr(importlib.import_module(f"regcli.cli.{name}"), name)


def _summary(name: str) -> str:
    return (_function(name).__doc__ or "").partition("\n")[0]


def _in_order(words: list[str]) -> list[str]:
    """`help align` and `--help align` mean `align --help`. Any other flag before a command is a mistake."""
    first, name = "".join(words[:1]), next((word for word in words if word in NAMES), None)
    if first == "help" or (name and first in ("-h", "--help")):
        return [*words[1:2], "--help"]
    if name and first.startswith("-") and first not in ("--", "--version"):
        raise InputError(f"flags follow the command, as in `regcli {name} ... {first}`")
    return words


# Contexts and formatters are `Any`, because Typer has moved Click's classes between versions.
class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return help.usage(self.params)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        help.write(formatter, help.sections(self.get_params(ctx)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, [*args])  # it uses the list up
        except Exception as error:
            raise help.reworded(error, ctx, args) from None


class Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return NAMES

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in NAMES:
            return None
        single = typer.Typer(add_completion=False, rich_markup_mode=None)
        single.command(cmd_name, cls=Command)(_function(cmd_name))
        return typer.main.get_command(single)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        listed = {
            title: [(name, _summary(name)) for name in names] for title, names in SECTIONS.items()
        }
        help.write(formatter, listed | help.sections(self.get_params(ctx)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing and args and args[0] in _COMPLETION_FLAGS:
            from regcli.cli import completion

            if completion.serve(ctx, {name: _summary(name) for name in NAMES}, args[0], args[1:]):
                raise typer.Exit
        try:
            return super().parse_args(ctx, [*(args if ctx.resilient_parsing else _in_order(args))])
        except Exception as error:
            raise help.reworded(error, ctx, args) from None

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in NAMES and not ctx.resilient_parsing:
            advice = help.nearest(args[0], NAMES) or "see `regcli --help`"
            if os.path.isfile(args[0]):
                advice = "the command goes first, as in `regcli align SOURCE TARGET`"
            raise InputError(f"there is no command '{args[0]}'; {advice}")
        return super().resolve_command(ctx, args)
