"""The text of `--help` and of usage errors. It is plain: Rich takes longer to import than the rest takes to run."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any

from regcli.core.errors import InputError

Sections = dict[str, list[tuple[str, str]]]

_WIDEST = 30  # a longer flag has its text on the next line


def is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def spellings(parameter: Any) -> list[str]:
    return [] if is_argument(parameter) else [*parameter.opts, *parameter.secondary_opts]


def usage(parameters: Iterable[Any]) -> list[str]:
    needed = [each for each in parameters if is_argument(each) or each.required]
    return [" ".join([*sorted(spellings(each), key=len)[:1], each.metavar]) for each in needed] + [
        "[OPTIONS]"
    ]


def sections(parameters: Iterable[Any]) -> Sections:
    """Arguments first, then the flags that have a section, then the others."""
    found: Sections = {"Arguments": []}
    for each in parameters:
        title = (
            "Arguments"
            if is_argument(each)
            else getattr(each, "rich_help_panel", None) or "Options"
        )
        found.setdefault(title, []).append((_term(each), _meaning(each)))
    return {title: found[title] for title in sorted(found, key="Options".__eq__) if found[title]}


def _term(parameter: Any) -> str:
    names = ", ".join(sorted(spellings(parameter), key=lambda name: name.startswith("--")))
    return f"{names} {parameter.metavar or ''}".strip()


def _meaning(parameter: Any) -> str:
    text = parameter.help or ""
    if type(parameter.default) in (str, int, float) and "[default: " not in text:
        return f"{text}  [default: {parameter.default}]"
    return text


def write(formatter: Any, listed: Sections) -> None:
    """Two columns, lined up across the sections."""
    column = 4 + max(
        len(term) for rows in listed.values() for term, _ in rows if len(term) <= _WIDEST
    )
    for title, rows in listed.items():
        formatter.write(f"\n{title}:\n")
        for term, meaning in rows:
            whole = meaning.replace("[default: ", "[default:\N{NO-BREAK SPACE}")
            lines = textwrap.wrap(whole, max(formatter.width - column, 24), break_on_hyphens=False)
            lines = [" " * column + line.replace("\N{NO-BREAK SPACE}", " ") for line in lines]
            first = lines.pop(0).lstrip() if lines and len(term) <= _WIDEST else ""
            formatter.write("\n".join([f"  {term:{column - 2}}{first}".rstrip(), *lines, ""]))


def nearest(word: str, known: Iterable[str]) -> str | None:
    """A suggestion: the names that `word` begins, or else the one most like it."""
    import difflib

    bare, word = (
        {name.lstrip("-"): name for name in known},
        word.lstrip("-").lower().replace("_", "-"),
    )
    begun = [name for name in bare if len(word) > 1 and name.startswith(word)]
    near = [word] if word in bare else begun[:3] or difflib.get_close_matches(word, bare, 1, 0.7)
    return f"did you mean {' or '.join(bare[name] for name in near)}?" if near else None


def reworded(error: Exception, context: Any, words: list[str]) -> Exception:
    """The parser's complaint as our one line. Its class depends on Typer's version, so it is known by its methods."""
    if not hasattr(error, "format_message"):
        return error
    see = f"see `{context.command_path} --help`"
    if type(error).__name__ == "NoSuchOption":
        typed = vars(error)["option_name"]
        if typed[1] != "-":  # of -json, the parser names only -j
            typed = next((word for word in words if word.startswith(typed)), typed)
        known = [name for each in context.command.get_params(context) for name in spellings(each)]
        return InputError(f"there is no flag {typed}; {nearest(typed, known) or see}")
    message = " ".join(error.format_message().split()).rstrip(".")
    if type(error).__name__ == "MissingParameter" or "extra argument" in message:
        see = f"the usage is `{context.command_path} {' '.join(context.command.collect_usage_pieces(context))}`"
    return InputError(f"{message[:1].lower()}{message[1:]}; {see}")
