"""Completion: what regcli offers, and what each shell makes of it."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from helpers import COMMAND
from surface import run_here
from terminal import on_terminal

# What is typed before Tab, and the line afterwards.
TABS = {
    "align a --loss=ca": "align a --loss=cauchy",
    "align --init my": "align --init my scan.ply",
    "merge -o s": "merge -o sub/",
    "align --seed sta": "align --seed sta",
}


@pytest.mark.parametrize(
    ("words", "paths", "offered"),
    [
        (["c"], "none", "chunks convert"),
        (["help", "q"], "none", "qkan"),
        (["--ver"], "none", "--version"),
        (["--install-completion", ""], "none", "bash zsh fish"),
        (["align", "--model", ""], "none", "sim3 se3 scale+se3"),
        (["align", "--model", "=", "se"], "none", "se3"),
        (["align", "--device", ""], "none", "auto cuda cpu numba numpy"),
        (["align", "--format", "p"], "none", "pdal"),
        (["convert", "--format", "p"], "none", "ply pcd pts pcd.bin"),
        (["align", "--init", ""], "files", "auto lsq identity"),
        (["align", "--scale-range", "1", ""], "none", ""),
        (["align", "--scale-range", "1", "2", ""], "files", ""),
        (["align", "--json", ""], "files", ""),
        (["align", "--report", ""], "files", ""),
        (["qkan", "--no"], "none", "--no-fast-measure"),
        (["spline", "-o", ""], "files", ""),
        (["chunks", ""], "folders", ""),
        (["bench", "align", "ml"], "none", "ml-loss"),
        (["nonsense", ""], "none", ""),
    ],
)
def test_what_is_offered(words, paths, offered):
    first, *lines = run_here("--complete", *words).stdout.splitlines()
    assert (first, [line.split("\t")[0] for line in lines]) == (paths, offered.split())


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With `regcli` on PATH, and some files in the current folder."""
    for folder in ("home dir", "bin", "work/sub"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "bin/regcli").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    (tmp_path / "bin/regcli").chmod(0o755)
    monkeypatch.chdir(tmp_path / "work")
    for name in ("my scan.ply", "start.txt"):
        (tmp_path / "work" / name).touch()
    for name in ("ZDOTDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home dir"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return tmp_path / "home dir"


def installed(shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not on PATH")
    assert run_here("--install-completion", shell).returncode == 0


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab_in_a_new_shell(shell, home):
    installed(shell)
    typed = "".join(f"regcli {line}\t\x01echo >>../lines \n" for line in TABS) + "exit\n"
    shown = on_terminal([shell, "-i"], os.environ | {"TERM": "xterm"}, typed.encode())
    lines = (home.parent / "lines").read_text().splitlines()
    assert [line.rstrip("/") for line in lines] == [
        f"regcli {line}".rstrip("/") for line in TABS.values()
    ], shown


def test_tab_in_fish(home):
    installed("fish")
    (home / ".local/share/fish/generated_completions").mkdir(parents=True)
    script = "".join(
        f"echo (complete -C 'regcli {line}' | string split -f1 \\t)\n" for line in TABS
    )
    found = subprocess.run(
        ["fish", "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    after = [
        re.sub("^" + re.escape(typed.rpartition(" ")[0]) + " ?", "", line)
        for typed, line in TABS.items()
    ]
    assert found == [*after[:-1], ""]


def test_installing_twice_adds_one_line_and_keeps_the_rest(home):
    (home / ".bashrc").write_bytes(b"# caf\xe9")
    assert [run_here("--install-completion", "bash").returncode for _ in range(2)] == [0, 0]
    own, added = (home / ".bashrc").read_bytes().splitlines()
    assert own == b"# caf\xe9"
    with open(shlex.split(added.decode())[1]) as script:
        assert script.read() == run_here("--show-completion", "bash").stdout


def test_the_running_shell_is_recognised(home):
    installed("bash")
    run = subprocess.run(
        ["bash", "-c", "regcli --show-completion; true"], capture_output=True, text=True, check=True
    )
    assert run.stdout == run_here("--show-completion", "bash").stdout
