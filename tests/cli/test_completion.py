"""Completion: what regcli offers, and what each shell makes of it."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import surface
from helpers import COMMAND
from regcli.bench.suite import NAMES as BENCHMARKS
from surface import run_here
from terminal import on_terminal

# What `regcli --show-completion SHELL` printed in release 0.1.0.
RELEASED_SCRIPTS = Path(__file__).parent / "completion_0.1.0"

# The line before Tab, and the line afterwards.
TABS = {
    "ali": "align",
    "align --pair": "align --pairing",
    "align a --loss ca": "align a --loss cauchy",
    "align --init id": "align --init identity",
    "align --init my": "align --init my scan.ply",
    "align sta": "align start.txt",
    "merge -o su": "merge -o sub/",
}
TABS_OF_RELEASED_SCRIPTS = TABS | {"align a --loss=ca": "align a --loss=cauchy"}


@pytest.fixture
def offered(monkeypatch):
    """A function from a line, cut at the cursor, to the words that Typer's bash script gets."""

    def complete(line):
        with monkeypatch.context() as patch:
            patch.setenv("_REGCLI_COMPLETE", "complete_bash")
            patch.setenv("COMP_WORDS", f"regcli {line}")
            patch.setenv("COMP_CWORD", str(line.count(" ") + 1))
            return run_here().stdout.split()

    return complete


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("c", "compare chunks convert"),
        ("help q", "qkan"),
        ("--ver", "--version"),
        ("align --model ", "sim3 se3 scale+se3"),
        ("align --device ", "auto cuda cpu numba numpy"),
        ("align --format p", "pdal"),
        ("convert --format p", "ply pcd pcd.bin pts"),
        ("align --init ", "auto lsq identity"),
        ("align --decimal ", ". ,"),
        ("qkan --no", "--no-fast-measure"),
        # Where nothing is offered, the shell completes paths.
        ("align --scale-range 1 2 ", ""),
        ("align --json ", ""),
        ("align --report ", ""),
        ("spline -o ", ""),
        ("chunks ", ""),
    ],
)
def test_what_is_offered(line, expected, offered):
    assert offered(line) == expected.split()

    # The scripts of 0.1.0 get the same words.
    paths, *lines = run_here("--complete", *line.split(" ")).stdout.splitlines()
    assert [each.split("\t")[0] for each in lines] == expected.split()
    assert paths == ("none" if expected else "files")


@pytest.mark.parametrize("name", [name for name in surface.commands() if name])
def test_every_choice_in_help_is_offered(name, offered):
    for flag, facts in surface.parameters(surface.commands()[name]).items():
        words = {word for word in facts["choices"] if word[0].isalpha()}
        if words:
            assert words <= set(offered(f"{name} {flag} ")), flag


def test_the_benchmarks_are_offered(offered):
    assert set(offered("bench align ")) == {*BENCHMARKS, "recall"}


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


def require(shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not on PATH")


def install_as_released(shell, home):
    """What `regcli --install-completion SHELL` did in release 0.1.0."""
    script, startup = {
        "bash": (".bash_completions/regcli.sh", ".bashrc"),
        "zsh": (".zfunc/_regcli", ".zshrc"),
        "fish": (".config/fish/completions/regcli.fish", None),
    }[shell]
    (home / script).parent.mkdir(parents=True)
    shutil.copy(RELEASED_SCRIPTS / f"regcli.{shell}", home / script)
    if startup:
        (home / startup).write_text(f"\nsource {shlex.quote(str(home / script))}\n")


def after_tab(shell, lines, home):
    """Each of `lines` after a Tab at its end, in a new shell."""
    if shell == "fish":
        return after_tab_in_fish(lines, home)
    # Typer's zsh script only registers itself on the first Tab, so that one is spent on a line that
    # does nothing. Ctrl-A goes to the start of a line, where `echo` then records it.
    typed = "regcli --version\t\x01: \n"
    typed += "".join(f"regcli {line}\t\x01echo >>../lines \n" for line in lines)
    on_terminal([shell, "-i"], os.environ | {"TERM": "xterm"}, f"{typed}exit\n".encode())
    recorded = (home.parent / "lines").read_text().splitlines()
    return [line.removeprefix("regcli ") for line in recorded]


def after_tab_in_fish(lines, home):
    # Without this folder, fish starts to read every manual page in the background.
    (home / ".local/share/fish/generated_completions").mkdir(parents=True)
    script = "".join(
        f"echo (complete -C 'regcli {line}' | string split -f1 \\t)\n" for line in lines
    )
    run = subprocess.run(["fish", "-c", script], capture_output=True, text=True, check=True)
    return [
        f"{line.rpartition(' ')[0]} {word}".lstrip()
        for line, word in zip(lines, run.stdout.splitlines(), strict=True)
    ]


def assert_completes(shell, tabs, home):
    found = after_tab(shell, list(tabs), home)
    assert [line.rstrip("/") for line in found] == [line.rstrip("/") for line in tabs.values()]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_tab_after_installing(shell, home):
    require(shell)
    assert run_here("--install-completion", shell).returncode == 0
    assert_completes(shell, TABS, home)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_tab_with_a_script_that_an_earlier_release_installed(shell, home):
    require(shell)
    install_as_released(shell, home)
    assert_completes(shell, TABS_OF_RELEASED_SCRIPTS, home)


def test_installing_twice_adds_one_line_and_keeps_the_rest(home):
    (home / ".bashrc").write_text("# mine")
    assert [run_here("--install-completion", "bash").returncode for _ in range(2)] == [0, 0]
    own, added = (home / ".bashrc").read_text().strip().splitlines()
    assert own == "# mine"
    script = Path(shlex.split(added)[1])
    assert script.read_text() + "\n" == run_here("--show-completion", "bash").stdout


def test_a_start_up_file_that_is_not_text_is_left_alone(home):
    (home / ".bashrc").write_bytes(b"# caf\xe9")
    run = run_here("--install-completion", "bash")
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert "--show-completion" in run.stderr
    assert (home / ".bashrc").read_bytes() == b"# caf\xe9"


def test_the_running_shell_is_recognised(home):
    require("bash")
    run = subprocess.run(
        ["bash", "-c", "regcli --show-completion; true"], capture_output=True, text=True, check=True
    )
    assert run.stdout == run_here("--show-completion", "bash").stdout
