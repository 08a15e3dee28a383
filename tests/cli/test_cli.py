"""The commands, run as users run them."""

import io
import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from helpers import COMMAND, SAMPLES, SHARED, cli, miss, pair
from regcli import Sim3, read_cloud, read_transform
from surface import keys_of, released_keys

SOURCE, TARGET = SAMPLES / "src.ply", SAMPLES / "tgt.ply"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_the_sample_aligns_and_stdout_is_only_the_matrix():
    run = cli("align", SOURCE, TARGET)
    found = Sim3.from_matrix(np.loadtxt(io.StringIO(run.stdout)))
    assert miss(found, read_transform(SAMPLES / "truth.txt"), read_cloud(SOURCE).points) < 0.005
    assert (run.returncode, run.stdout.splitlines()[3]) == (0, "0 0 0 1")
    assert "residual under" in run.stderr and "\x1b" not in run.stderr
    piped = cli("align", "-", TARGET, "-q", input=SOURCE.read_bytes(), text=False)
    assert piped.stdout.decode() == run.stdout


def test_the_script_makes_the_committed_samples(tmp_path):
    runpy.run_path(SAMPLES / "make_samples.py")["write_samples"](tmp_path)
    for made in tmp_path.glob("*.ply"):
        np.testing.assert_allclose(
            read_cloud(made).points, read_cloud(SAMPLES / made.name).points, atol=1e-5
        )
    assert {file.name for file in tmp_path.iterdir()} == {
        f.name
        for f in SAMPLES.iterdir()
        if f.suffix in (".ply", ".txt") and not f.name.startswith("traj_")
    }


def test_every_output_tells_the_same_story():
    flags = shlex.split("-o t.npy --report r.json --residuals r.csv --aligned moved.ply --json")
    report = strict(cli("align", SOURCE, TARGET, *flags).stdout)
    assert (report["schema"], report["status"]) == (1, "ok")
    assert (report["pairing"], report["model"]) == ("rows", "sim3")
    assert report["pairs"] + sum(report["dropped"].values()) == 12288
    np.testing.assert_array_equal(np.load("t.npy"), report["matrix"])
    residuals = np.loadtxt("r.csv", skiprows=1)
    assert np.nanmedian(residuals) == pytest.approx(report["residuals"]["median"], 1e-6)
    gaps = np.linalg.norm(read_cloud("moved.ply").points - read_cloud(TARGET).points, axis=1)
    np.testing.assert_allclose(residuals, gaps, atol=3e-6)
    assert cli("apply", "r.json", "moved.ply", "back.npy", "--inverse").returncode == 0
    np.testing.assert_allclose(np.load("back.npy"), read_cloud(SOURCE).points, atol=3e-6)


def test_a_refusal_writes_no_transform_unless_forced():
    source, target = pair()
    np.save("a.npy", source * (1, 1, -1))
    np.save("b.npy", target)
    run = cli("align", "a.npy", "b.npy", "-o", "t.txt", "--aligned", "m.ply", "--report", "r.json")
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (3, "", 1)
    assert sorted(os.listdir()) == ["a.npy", "b.npy", "r.json"]
    report = strict(cli("align", "a.npy", "b.npy", "--json").stdout)
    assert (report["status"], report["matrix"], report["x"]) == ("failed", None, None)
    assert "mirrored" in report["reason"]
    forced = cli("align", "a.npy", "b.npy", "-o", "t.txt", "--force")
    assert (forced.returncode, len(forced.stdout.split()), os.path.exists("t.txt")) == (3, 16, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["align", "a.ply"], "TARGET"),
        (["align", "a.ply", TARGET, "--frobnicate"], "--frobnicate"),
        (["align", "a.ply", TARGET, "--max-iters", "many"], "--max-iters"),
        (["align", "[red]\x1b[2J\n.ply", TARGET], "[red]\\x1b[2J\\n.ply: no such file"),
        (["align", "a.ply", TARGET, "--aligned", "link.ply"], "never overwritten"),
        (["align", "a.ply", TARGET, "-o", "x.json", "--report", "./x.json"], "two outputs"),
        (["align", "a.ply", TARGET, "-o", "missing/t.txt"], "does not exist"),
        (["align", "a.ply", TARGET, "-o", "moved.ply"], "use --aligned"),
        (["align", "-", "-"], "only one input"),
        (["convert", "a.ply", "a.ply"], "never overwritten"),
        (["convert", "a.ply", "a.docx"], "cannot write a cloud as docx"),
        (["apply", "a.ply", TARGET, "out.ply"], "order of the arguments"),
        (["convert", ".", "out.ply"], "directory"),
        (["bench", "nothing"], "no benchmark"),
    ],
)
def test_bad_usage_is_one_line_and_loses_nothing(arguments, words):
    shutil.copy(SOURCE, "a.ply")
    os.symlink("a.ply", "link.ply")
    run = cli(*arguments)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert words in run.stderr
    assert sorted(os.listdir()) == ["a.ply", "link.ply"]
    assert os.path.getsize("a.ply") == SOURCE.stat().st_size


def test_a_forced_gpu_never_falls_back():
    run = cli("align", SOURCE, TARGET, env=os.environ | {"REGCLI_DEVICE": "cuda:99"})
    assert (run.returncode, run.stdout) == (1, "")
    assert "cannot use the GPU" in run.stderr


def test_convert_pipes_into_info():
    piped = cli("convert", SOURCE, "-", "--format", "npz", text=False).stdout
    facts = strict(cli("info", "-", "--json", input=piped, text=False).stdout)
    assert (facts["format"], facts["points"], facts["dtype"]) == ("npz", 12288, "float32")
    assert facts["min"] == np.nanmin(read_cloud(SOURCE).points, axis=0).tolist()
    shutil.copy(SOURCE, "[bold]x.ply")
    assert "[bold]x.ply" in cli("info", "[bold]x.ply").stdout


@pytest.mark.parametrize(
    "arguments", [["align", SOURCE, TARGET], ["convert", SOURCE, "-"], ["info", SOURCE]]
)
def test_a_closed_pipe_ends_quietly(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    run = subprocess.run(
        [*COMMAND, *arguments], stdout=writing, stderr=subprocess.PIPE, check=False
    )
    os.close(writing)
    assert (run.returncode, run.stderr) == (141, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_keeps_the_old_file(number, tmp_path):
    (tmp_path / "out.ply").write_text("old")
    program = "import os, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program += f"os.fsync = lambda _: signal.raise_signal({number:d})\n"
    program += "from regcli.cli.main import main; main()"
    run = subprocess.run(
        [sys.executable, "-c", program, "convert", SOURCE, "out.ply"],
        capture_output=True,
        check=False,
    )
    assert (run.returncode, run.stderr.strip()) == (128 + number, b"")
    assert (os.listdir(), (tmp_path / "out.ply").read_text()) == (["out.ply"], "old")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_a_machine_failure():
    run = cli("convert", SOURCE, "/dev/full", "--format", "ply")
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "No space" in run.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_onto_a_full_disk_is_one_line(flag):
    with open("/dev/full", "w") as full:
        run = subprocess.run([*COMMAND, flag], stdout=full, stderr=subprocess.PIPE, check=False)
    assert (run.returncode, run.stderr.count(b"\n")) == (1, 1)


def test_a_closed_stderr_puts_nothing_on_stdout():
    run = cli("align", SOURCE, "absent.ply", preexec_fn=lambda: os.close(2))
    assert (run.returncode, run.stdout) == (2, "")


def test_help_needs_no_numpy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "align" in run.stdout and "numpy" not in run.stderr


def test_no_command_needs_numpy_for_its_flags():
    program = "import sys; from regcli.cli import main\n"
    program += "for name in main.COMMANDS: main._import_command(name)\n"
    program += "print('numpy' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "False\n"


def test_doctor_explains():
    run = cli("doctor", "--json", "--device", "cuda:99")
    checks = strict(run.stdout)["checks"]
    assert run.returncode == 1
    assert [checks[name]["ok"] for name in ("numpy", "numba", "cuda")] == [True, True, False]
    assert released_keys("doctor") <= keys_of(run.stdout)
    assert "driver" in checks["cuda"]["detail"] or "cuda:99" in checks["cuda"]["detail"]


def test_bench_times_an_outside_file_and_checks_accuracy(tmp_path):
    (tmp_path / "peer.py").write_text(
        "from regcli.compat import robust_weighted_estimate_sim3_triton"
    )
    flags = ["--points", 5000, "--repeats", 1, "--against", "peer.py", "--device", "cpu", "--json"]
    measured = strict(printed := cli("bench", "align", *flags).stdout)
    assert released_keys("bench") <= keys_of(printed)
    rows = [row for row in measured["benchmarks"]["align"]["rows"] if row["runs"]]
    assert [row["name"] for row in rows].count("peer.py") == 2
    assert all(0 < row["error"] < 0.03 for row in rows)


@pytest.mark.skipif(
    not (SHARED / "score.py").exists(), reason="the scoring data is not beside the checkout"
)
@pytest.mark.parametrize("task", [["geometry", "--seed", "1"]])
def test_scores(task):
    environment = os.environ | {"REGCLI": " ".join(COMMAND)}
    run = subprocess.run(
        [sys.executable, SHARED / "score.py", *task, "--jobs", "2"],
        capture_output=True,
        env=environment,
    )
    assert run.returncode == 0, run.stdout.decode()


@pytest.mark.parametrize("package", ["triton", "gemmi"])
def test_a_loaded_compiler_or_reader_prints_nothing_on_exit(package):
    pytest.importorskip(package)
    program = f"import {package}; from regcli.cli.main import main; main()"
    run = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
