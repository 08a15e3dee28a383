"""Shell completion is Typer's. This module keeps two interfaces of release 0.1.0 working on it.

One is a shell's name after `--install-completion` and `--show-completion`. The other is
`regcli --complete WORD...`, which the scripts that 0.1.0 installed run on each Tab.
"""

from __future__ import annotations

from typing import Any

import typer
from typer._completion_classes import BashComplete
from typer.completion import install_callback, show_callback

from regcli.core.errors import InputError


def run(context: Any, flag: str, words: list[str]) -> None:
    """Handle `regcli FLAG WORD...`."""
    if flag == "--complete":
        _print_candidates(context, words or [""])
        return

    shell = " ".join(words)
    advice = f"name bash, zsh or fish, as in `regcli {flag} bash`"
    if shell not in ("", "bash", "zsh", "fish"):
        raise InputError(f"there is no completion for '{shell}'; {advice}")
    callback: Any = show_callback if flag == "--show-completion" else install_callback
    try:
        callback(context, None, shell or True)  # True has Typer detect the running shell
    except typer.Exit:
        raise InputError(f"the shell is unknown; {advice}") from None
    except (OSError, UnicodeError) as error:
        if callback is show_callback or isinstance(error, BrokenPipeError):
            raise
        raise InputError(
            f"the shell's start-up files cannot be updated: {error}; "
            "load the output of `regcli --show-completion` yourself"
        ) from None


def _print_candidates(context: Any, words: list[str]) -> None:
    """Answer a script of 0.1.0, which passes the words up to the cursor.

    The first line is `files` if the shell is to complete paths, and otherwise `none`. Each further
    line is a candidate, a tab, and its description.
    """
    *before, incomplete = words
    before = [word for word in before if word != "="]  # bash splits --flag=value into three words
    # The candidates are the same for every shell; Typer's classes differ only in how they print.
    completer = BashComplete(context.command, {}, "regcli", "_REGCLI_COMPLETE")
    candidates = completer.get_completions(before, incomplete)
    print("none" if candidates else "files")
    for candidate in candidates:
        print(f"{candidate.value}\t{candidate.help or ''}")
