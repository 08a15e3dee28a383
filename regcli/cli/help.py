"""The text of `--help` and of usage errors.

It is plain text, because importing Rich would take longer than all the rest of `--help`.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from regcli.core.errors import InputError

Sections = dict[str, list[tuple[str, str]]]  # by title, the rows: a term and its description

_MAX_TERM_WIDTH = 30  # a longer term has its description on the next line
_MIN_DESCRIPTION_WIDTH = 24
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


def usage(parameters: Iterable[Any]) -> list[str]:
    """The words of the usage line: the arguments, and the required flags by their shortest name."""
    pieces = []
    for parameter in parameters:
        if _is_argument(parameter):
            pieces.append(parameter.metavar)
        elif parameter.required:
            pieces.append(f"{min(_spellings(parameter), key=len)} {parameter.metavar}")
    return [*pieces, "[OPTIONS]"]


def sections(parameters: Iterable[Any]) -> Sections:
    """Arguments first, then the flags that have a section, then the others."""
    arguments = []
    titled: Sections = {}
    others = []
    for parameter in parameters:
        row = (_term(parameter), _description(parameter))
        title = getattr(parameter, "rich_help_panel", None)
        if _is_argument(parameter):
            arguments.append(row)
        elif title:
            titled.setdefault(title, []).append(row)
        else:
            others.append(row)
    ordered = {"Arguments": arguments, **titled, "Options": others}
    return {title: rows for title, rows in ordered.items() if rows}


def write(formatter: Any, sections: Sections) -> None:
    """Two columns, lined up across the sections."""
    widths = [len(term) for rows in sections.values() for term, _ in rows]
    indent = 4 + max(width for width in widths if width <= _MAX_TERM_WIDTH)
    description_width = max(formatter.width - indent, _MIN_DESCRIPTION_WIDTH)
    for title, rows in sections.items():
        formatter.write(f"\n{title}:\n")
        for term, description in rows:
            lines = _wrap(description, description_width)
            heading = f"  {term}"
            if lines and len(term) <= _MAX_TERM_WIDTH:
                heading = heading.ljust(indent) + lines.pop(0)
            elif len(heading) > formatter.width:
                heading = _wrap_choices(heading, formatter.width)
            formatter.write(heading + "\n")
            for line in lines:
                formatter.write(" " * indent + line + "\n")


def _wrap_choices(heading: str, width: int) -> str:
    """A long list of choices continues after a `|`, under its first choice."""
    indent = " " * (heading.rindex(" ") + 1)
    lines = textwrap.wrap(
        heading.replace("|", "| "), width, subsequent_indent=indent, break_on_hyphens=False
    )
    return "\n".join(lines).replace("| ", "|")


def _wrap(description: str, width: int) -> list[str]:
    """No line ends between `[default:` and its value."""
    joined = description.replace("[default: ", f"[default:{_NO_BREAK_SPACE}")
    lines = textwrap.wrap(joined, width, break_on_hyphens=False)
    return [line.replace(_NO_BREAK_SPACE, " ") for line in lines]


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _spellings(parameter: Any) -> list[str]:
    return [] if _is_argument(parameter) else [*parameter.opts, *parameter.secondary_opts]


def _term(parameter: Any) -> str:
    """Such as `-o, --output FILE`."""
    short_first = sorted(_spellings(parameter), key=lambda name: name.startswith("--"))
    return f"{', '.join(short_first)} {parameter.metavar or ''}".strip()


def _description(parameter: Any) -> str:
    text = parameter.help or ""
    if type(parameter.default) in (str, int, float) and "[default: " not in text:
        return f"{text}  [default: {parameter.default}]"
    return text


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    """Suggest up to three names that start with `word`, or else the one most like it."""
    import difflib

    word = word.lstrip("-").lower().replace("_", "-")
    spelled = {name.lstrip("-"): name for name in known}
    longer = [name for name in spelled if name.startswith(word)]
    if word in spelled:
        similar = [word]
    elif longer and len(word) > 1:
        similar = longer[:3]
    else:
        similar = difflib.get_close_matches(word, spelled, n=1, cutoff=0.7)
    if not similar:
        return None
    return f"did you mean {' or '.join(spelled[name] for name in similar)}?"


@contextmanager
def one_line_errors(context: Any, words: list[str]) -> Iterator[None]:
    """Turn the errors of parsing `words` into an `InputError` that says what to do."""
    try:
        yield
    except Exception as error:
        # The parser's classes move between versions of Typer, so they are known by name and method.
        if not hasattr(error, "format_message"):
            raise
        raise InputError(_usage_message(error, context, words)) from None


def _usage_message(error: Any, context: Any, words: list[str]) -> str:
    advice = f"see `{context.command_path} --help`"
    if type(error).__name__ == "NoSuchOption":
        typed = error.option_name
        if not typed.startswith("--"):  # for -json, the parser names only -j
            typed = next((word for word in words if word.startswith(typed)), typed)
        parameters = context.command.get_params(context)
        known = [name for parameter in parameters for name in _spellings(parameter)]
        return f"there is no flag {typed}; {did_you_mean(typed, known) or advice}"

    message = " ".join(error.format_message().split()).rstrip(".")
    if type(error).__name__ == "MissingParameter" or "extra argument" in message:
        pieces = " ".join(context.command.collect_usage_pieces(context))
        advice = f"the usage is `{context.command_path} {pieces}`"
    return f"{message[:1].lower()}{message[1:]}; {advice}"
