"""What a user meets who has only `--help`."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from glob import glob
from pathlib import Path
from unittest import mock

import pytest

import surface
from regcli.cli import main
from surface import run_here
from terminal import on_terminal

COMMANDS = surface.commands()
# These need a display, a GPU or minutes; other tests run them.
ONLY_PARSED = ("view", "bench", "doctor")


@pytest.fixture
def samples(tmp_path, monkeypatch):
    surface.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)


def examples(name):
    block = re.search(
        r"^  Examples?.*:\n((?:    .*\n)+)", run_here(*name.split(), "--help").stdout, re.MULTILINE
    )
    return [line.strip() for line in block[1].splitlines()]


def run_stage(words, given):
    """What one command of a pipeline prints."""
    if words[0] == "echo":
        return " ".join(words[1:]) + "\n"
    with (
        tempfile.TemporaryFile("w+") as stdin,
        mock.patch("sys.stdin", stdin),
        open(os.dup(0)) as kept,
    ):
        stdin.write(given)
        stdin.seek(0)
        os.dup2(stdin.fileno(), 0)
        try:
            run = run_here(*(each for word in words[1:] for each in sorted(glob(word)) or [word]))
        finally:
            os.dup2(kept.fileno(), 0)
    assert (words[0], run.returncode) == ("regcli", 0), run.stderr
    assert "\x1b" not in run.stdout + run.stderr
    return run.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_work(name, samples):
    assert any(f"regcli {name}" in line for line in examples(name))
    for line in examples(name):
        first, _, query = line.partition(" | jq ")
        if name in ONLY_PARSED:
            words = shlex.split(line.rpartition(f"regcli {name}")[2], comments=True)
            COMMANDS[name].make_context(name, [*words])
            assert all(os.path.exists(word) for word in words if word.endswith((".ply", ".txt")))
            continue
        piped, _, file = first.partition(" > ")
        printed = ""
        for stage in piped.split(" | "):
            printed = run_stage(shlex.split(stage), printed)
        if file:
            Path(file).write_text(printed)
        if query:
            assert shlex.split(query)[0] in surface.keys_of(printed)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_flag_within_the_screen(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    text = run_here(*name.split(), "--help").stdout
    for each in COMMANDS[name].params:
        assert each.help and (
            each.param_type_name == "argument" or all(flag in text for flag in each.opts)
        )
    assert max(map(len, text.splitlines())) <= 100 and text.isascii()
    assert text == run_here("help", *name.split()).stdout == run_here("-h", *name.split()).stdout


def test_the_list_of_commands_has_the_summary_of_each():
    for summaries in main.SECTIONS.values():
        for name, summary in summaries.items():
            assert COMMANDS[name].help.partition("\n")[0] == summary


def test_a_flag_is_the_same_in_every_command():
    flags, seen = surface.flags(), {}
    for key, facts in flags.items():
        spelling = key.split()[-1]
        if spelling.startswith("-"):
            shape = facts["values"], facts["type"], {*facts["same as"]} - {"--out"}
            assert seen.setdefault(spelling, shape) == shape, key
    names = [name for name in COMMANDS if name]
    assert [name for name in names if f"{name} --json" not in flags] == []
    without_device = [name for name in names if f"{name} --device" not in flags]
    assert without_device == ["apply", "convert", "transform", "info", "view"]
    assert [name for name in names if f"{name} -q" not in flags] == []


def test_the_choices_in_help_are_those_of_the_code():
    from regcli.core.options import CHOICES, NAMED_STARTS
    from regcli.io import formats, pose_formats

    def listed(command, name):
        parameter = next(each for each in COMMANDS[command].params if each.name == name)
        return set(parameter.metavar.split("|")) - {"FILE"}

    others = {"init": NAMED_STARTS, "format": pose_formats.TRANSFORM_FORMATS}
    for name, allowed in (CHOICES | others).items():
        assert listed("align", name) == set(allowed) - {None}
    assert listed("convert", "format") == {*formats.WRITABLE, *pose_formats.TRAJECTORY_FORMATS}
    assert listed("convert", "encoding") == set().union(*formats.ENCODINGS.values())


def test_an_empty_format_leaves_it_to_the_extension(samples):
    run = run_here("convert", "src.ply", "new.npy", "--format", "", "--json")
    assert json.loads(run.stdout)["format"] == "npy"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("alin a b", "no command 'alin'; did you mean align?"),
        ("ml_loss", "did you mean ml-loss?"),
        ("src.ply tgt.ply", "the command goes first"),
        ("--json align a b", "flags follow the command"),
        ("--verison", "did you mean --version?"),
        ("align a b --modle se3", "no flag --modle; did you mean --model?"),
        ("align a b --max", "did you mean --max-iters or --max-distance?"),
        ("align a b -json", "no flag -json; did you mean --json?"),
        ("align a b --model sim", "choose from sim3, se3"),
        ("convert a b --format PLY", "--format cannot be 'PLY'; choose from ply, pcd"),
        ("info a --as mesh", "--as cannot be 'mesh'; choose from cloud, tum"),
        ("align a b c", "`regcli align SOURCE TARGET"),
        ("align a b -o", "`regcli align --help`"),
        ("merge a b", "`regcli merge SCAN... -o DIR"),
        ("merge scan_a.ply scan_b.ply -o new --device gpu", "choose from auto, cuda"),
        (
            "merge scan_a.ply scan_b.ply -o new --thin 0",
            "--thin must be a positive number or 'auto'",
        ),
        ("chunks run -o -", "-o names a folder"),
        ("convert src.ply", "missing argument 'OUT'"),
        ("convert src.ply x.ply -o y.ply", "keep one"),
        ("hash keys.npy -o - --json", "standard output"),
        ("--show-completion tcsh", "name bash, zsh or fish"),
    ],
)
def test_a_mistake_gets_one_line_that_says_what_to_do(typed, words, samples):
    before, run = sorted(os.listdir()), run_here(*typed.split())
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert words in run.stderr and sorted(os.listdir()) == before


@pytest.mark.parametrize(
    "job", ["convert src.ply", "apply truth.txt src.ply", "hash keys.npy", "qkan qkan.npz"]
)
def test_output_and_quiet_are_spelled_alike(job, samples):
    run = run_here(*job.split(), "--output", "new.npy", "--quiet")
    assert (run.returncode, run.stderr, os.path.exists("new.npy")) == (0, "", True)


def test_a_merge_names_what_an_earlier_one_left(samples):
    os.mkdir("out")
    shutil.copy("src.ply", "out/merged.pcd")
    report = json.loads(
        run_here("merge", "scan_a.ply", "scan_b.ply", "-o", "out", "--loops", 0, "--json").stdout
    )
    assert (
        "out: left from an earlier run, and not part of this result: merged.pcd"
        in report["warnings"]
    )


_EVERY_PRINTER = """
import shlex, sys
from regcli.cli.main import main
from regcli.report import progress
progress._SPINNER_DELAY = 0
for job in sys.argv[1:]:
    sys.argv[1:] = shlex.split(job)
    try:
        main()
    except SystemExit as stop:
        print("job ended with", stop.code, flush=True)
"""
_PRINTING = [
    surface.JOBS["paired"],
    surface.JOBS["traj"],
    surface.JOBS["chunks"] + " --no-loops",
    "info src.ply",
]
_PLAIN = {key: value for key, value in os.environ.items() if not re.search("COLOR|^TTY_", key)}
_PLAIN["TERM"] = "xterm"


def on_screen(jobs, **variables):
    shown = on_terminal([sys.executable, "-c", _EVERY_PRINTER, *jobs], _PLAIN | variables)
    assert shown.count("job ended with 0") == len(jobs)
    return shown


def test_no_color_leaves_no_style(samples):
    assert not re.search(r"\x1b\[[0-9;]*m", on_screen(_PRINTING, NO_COLOR="1"))


def test_a_dumb_terminal_gets_no_control_code_not_even_from_numba(samples):
    assert not re.search(
        r"\x1b|\r(?!\n)", on_screen(["hash keys.npy --device numba", _PRINTING[0]], TERM="dumb")
    )


def test_otherwise_a_terminal_gets_styles(samples):
    assert "\x1b[1mfile" in on_screen(["info src.ply"])
