"""Completion in bash, zsh and fish. Other shells get Typer's own.

On each Tab the script runs `regcli --complete WORD...`, with the words up to the cursor. The answer's first line says
which paths the shell should add (`files`, `folders` or `none`), and each further line is a word, a tab and its meaning.
"""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Any

from regcli.cli.common import print_bytes
from regcli.cli.help import is_argument, spellings
from regcli.core.errors import InputError

_BASH = r"""_regcli() {
    local line paths= word=$2
    COMPREPLY=()
    while IFS= read -r line; do
        if [[ $paths ]]; then COMPREPLY+=("${line%%$'\t'*}"); else paths=$line; fi
    done < <("${1/#\~/$HOME}" --complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$word" 2>/dev/null)
    if [[ $paths == none ]]; then
        compopt +o default 2>/dev/null
    elif [[ $paths == folders ]]; then
        compopt +o default -o dirnames 2>/dev/null
    elif ((${#COMPREPLY[@]})); then
        compopt -o filenames 2>/dev/null
        while IFS= read -r line; do COMPREPLY+=("$line"); done < <(compgen -f -- "$word")
    fi
    return 0
}
complete -o default -F _regcli regcli
"""
_ZSH = r"""#compdef regcli
_regcli() {
    local -a lines found
    local before=$compstate[nmatches]
    lines=("${(@f)$(${~words[1]} --complete "${(@)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
    compset -P 1 '--*='
    found=(${${lines[2,-1]//:/\\:}/$'\t'/:})
    found=(${found%:})
    _describe regcli found
    case $lines[1] in
        files) _files ;;
        folders) _files -/ ;;
    esac
    (( compstate[nmatches] > before ))
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _regcli "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
    compdef _regcli regcli
fi
"""
_FISH = r"""function __regcli_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l flag (string match -r -- '^--[^=]*=' "$word")
    set -l lines ($words[1] --complete $words[2..] "$word" 2>/dev/null)
    for line in $lines[2..]
        printf '%s\n' "$flag$line"
    end
    set word (string replace -r -- '^--[^=]*=' '' "$word")
    set -l paths
    switch "$lines[1]"
        case files
            set paths (complete -C "__regcli_any_file $word")
        case folders
            set paths (complete -C "__regcli_any_file $word" | string match -- '*/')
    end
    for path in $paths
        printf '%s\n' "$flag$path"
    end
end
complete -c regcli -e
complete -c regcli -f -a '(__regcli_complete)'
"""
SCRIPTS = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}


def serve(context: Any, commands: dict[str, str], request: str, words: list[str]) -> bool:
    """Answer one of the three flags. False leaves it to Typer."""
    if request == "--complete":
        paths, found = _candidates(context, commands, words or [""])
        print("\n".join([paths, *(f"{word}\t{meaning}" for word, meaning in found.items())]))
        return True
    shell = " ".join(words) or _running_shell()
    if shell in ("powershell", "pwsh") and not words:
        return False
    if shell not in SCRIPTS:
        cause = f"there is no completion for '{shell}'" if shell else "the shell is unknown"
        raise InputError(f"{cause}; name bash, zsh or fish, as in `regcli {request} bash`")
    if request == "--show-completion":
        print_bytes(SCRIPTS[shell].encode())
    else:
        print_bytes(
            os.fsencode(f"{shell} completion is installed in {_install(shell)}; open a new shell\n")
        )
    return True


def choices(parameter: Any) -> list[str]:
    """The lower-case alternatives of the metavar. `cuda[:N]` gives `cuda`."""
    words = re.sub(r"\[.*?\]", "", parameter.metavar or "").split("|")
    if is_argument(parameter):  # one that has choices lists them at the start of its help
        listed = re.match(r"[a-z-]+(, [a-z-]+)+", parameter.help or "")
        words = listed[0].split(", ") if listed else []
    return [word for word in words if word[:1].islower() or word in (".", ",")]


def _candidates(
    context: Any, commands: dict[str, str], words: list[str]
) -> tuple[str, dict[str, str]]:
    *before, word = words
    before = [each for each in before if each != "="]  # bash makes a word of it
    if word.startswith("--") and "=" in word:
        name, _, word = word.partition("=")
        before.append(name)
    command = context.command.get_command(context, before[0]) if before else None
    parameters = (command or context.command).get_params(context)
    flags = {name: each for each in parameters for name in spellings(each)}
    awaited = [
        flags[name] for back, name in enumerate(before[::-1]) if back < _values(flags.get(name))
    ]
    paths, found = "none", {}
    if word.startswith("-") and not awaited:
        found = {name: re.split(r"(?<=\.)\s", each.help or "")[0] for name, each in flags.items()}
    elif command and (wanted := awaited or [each for each in parameters if is_argument(each)]):
        paths, found = _paths(wanted[0]), dict.fromkeys(choices(wanted[0]), "")
    elif before in ([], ["help"]):
        found = commands
    elif before in (["--show-completion"], ["--install-completion"]):
        found = dict.fromkeys(SCRIPTS, "")
    return paths, {name: meaning for name, meaning in found.items() if name.startswith(word)}


def _values(flag: Any) -> int:
    return 0 if flag is None or flag.is_flag else flag.nargs


def _paths(parameter: Any) -> str:
    if parameter.metavar == "DIR":
        return "folders"
    if is_argument(parameter):
        return "none" if choices(parameter) else "files"
    return "files" if re.search("FILE|PATH", parameter.metavar or "") else "none"


def _running_shell() -> str:
    import shellingham  # type: ignore[import-untyped]  # comes with Typer

    try:
        name = str(shellingham.detect_shell()[0])
    except shellingham.ShellDetectionFailure:
        name = "sh"
    return os.path.basename(os.environ.get("SHELL", "")) if name in ("sh", "dash") else name


def _install(shell: str) -> Path:
    """In the places that Typer uses, so that its scripts are replaced. A start-up file only ever gains one line."""
    from regcli.io.files import writing

    home = Path.home()
    script, startup = {
        "bash": (home / ".bash_completions/regcli.sh", home / ".bashrc"),
        "zsh": (home / ".zfunc/_regcli", Path(os.environ.get("ZDOTDIR") or home) / ".zshrc"),
        "fish": (
            Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
            / "fish/completions/regcli.fish",
            None,
        ),
    }[shell]
    try:
        script.parent.mkdir(parents=True, exist_ok=True)
        with writing(script) as file:
            file.write(SCRIPTS[shell].encode())
        if startup:
            with open(startup, "ab+") as file:
                file.seek(0)
                if os.fsencode(script.relative_to(home)) not in file.read():
                    file.write(os.fsencode(f"\nsource {shlex.quote(str(script))}\n"))
    except OSError as error:
        raise InputError(
            f"{error.filename or startup}: cannot be written: {error.strerror}; "
            f"load the output of `regcli --show-completion {shell}` yourself"
        ) from None
    return script
