"""Compiling on first use is announced and happens once. No state of the cache changes an answer."""

import errno
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import regcli
from helpers import SAMPLES
from regcli.backends import device
from regcli.backends.unpaired import warm_up
from regcli.backends.unpaired.cpu import NumbaScans
from regcli.report.progress import Progress
from regcli_kernels.cpu import grid
from regcli_kernels.runtime import cache, compiling, cpu_loop
from regcli_kernels.runtime.device import Variant

POINTS = np.arange(12, dtype=np.float32).reshape(4, 3)
ROWS = np.array([3, 0], np.int32)
VARIANT = Variant("a.b", ("*fp32",), (), 4)
BINARY = cache.Binary("b_kernel", 128, 0, bytes(range(256)) * 400)
GATHER = """
import sys, numpy as np
from regcli_kernels.cpu import grid
out = np.empty((1, 3), "f4")
grid.gather(1, 1, np.eye(3, dtype="f4"), np.array([1], "i4"), out, np.empty((3, 1), "f4"))
print(out.tolist(), "numba" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REGCLI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def cpu_compiles(points=POINTS):
    """Run a loop as a new process would, check its answer, and say whether it was compiled."""
    heard = []
    out = np.empty((2, 3), np.float32)
    with compiling.on_compile(heard.append):
        gather = cpu_loop.parallel_loop(grid.gather.__wrapped__)
        gather(2, 1, points, ROWS, out, np.empty((3, 2), np.float32))
    assert np.array_equal(out, points[ROWS])
    return heard == ["grid.gather"]


def gpu_compiles():
    found = cache.load(VARIANT, 90)
    if found is None:
        cache.store(VARIANT, 90, BINARY)
    assert found in (None, BINARY)
    return found is None


both_caches = pytest.mark.parametrize("compiles", [cpu_compiles, gpu_compiles])


@both_caches
def test_a_damaged_entry_is_replaced(folder, compiles):
    assert [compiles(), compiles()] == [True, False]
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    cache.write("other", 0, [], b"code")
    another = next(folder.glob("other-*")).read_bytes()
    for damaged in (b"", whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], another):
        entry.write_bytes(damaged)
        assert [compiles(), compiles()] == [True, False]


@both_caches
def test_a_cache_that_cannot_be_made_costs_only_time(folder, compiles):
    folder.write_text("a file where the folder should be")
    assert [compiles(), compiles()] == [True, True]


@both_caches
def test_a_full_disk_leaves_nothing_behind(folder, compiles, monkeypatch):
    def fill_up(path, content):
        with open(path, "wb") as file:
            file.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert compiles()
    assert list(folder.iterdir()) == []


def test_racing_writers_never_show_half_an_entry(folder):
    def write_and_read(_):
        cache.store(VARIANT, 90, BINARY)
        return cache.load(VARIANT, 90) == BINARY

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(100)))
    assert len(list(folder.iterdir())) == 1


def test_first_runs_can_race_and_later_ones_need_no_numba(folder):
    command = [sys.executable, "-c", GATHER]
    racers = []
    for setting in "01":  # which must make no difference
        env = os.environ | {"NUMBA_DISABLE_JIT": setting}
        racers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env))
    outputs = [racer.communicate()[0] for racer in racers]
    assert all(output.startswith("[[0.0, 1.0, 0.0]]") for output in outputs)
    assert subprocess.check_output(command, text=True) == "[[0.0, 1.0, 0.0]] False\n"
    assert len(list(folder.iterdir())) == 1


def test_an_entry_belongs_to_one_processor_and_layout_of_arrays(folder, monkeypatch):
    assert cpu_compiles()
    assert cpu_compiles(POINTS[::-1])
    assert not cpu_compiles(np.asfortranarray(POINTS))
    triple, *_ = cpu_loop.host()
    monkeypatch.setattr(cpu_loop, "host", lambda: (triple, "generic", ""))
    assert cpu_compiles()


def test_an_entry_belongs_to_one_numba(folder, monkeypatch):
    assert importlib.metadata.version("numba") == cpu_loop._NUMBA_VERSION
    assert [cpu_compiles(), cpu_compiles()] == [True, False]
    monkeypatch.setattr(cpu_loop, "_NUMBA_VERSION", "0.0")
    assert cpu_compiles()


@pytest.mark.parametrize("edited", ["layout.py", "cpu/vec3.py"])
def test_an_edit_to_what_a_loop_uses_outdates_it(folder, tmp_path, monkeypatch, edited):
    assert cpu_compiles()
    copy = shutil.copytree(
        Path(cache.__file__).parents[1], tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(cache, "__file__", str(copy / "runtime" / "cache.py"))
    for addition, outdated in (("", False), ("\n", True)):
        (copy / edited).write_bytes((copy / edited).read_bytes() + addition.encode())
        monkeypatch.setattr(cpu_loop, "_DIGEST", cache.digest.__wrapped__(*cpu_loop._SOURCES))
        assert cpu_compiles() == outdated


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_raises_does_not_pass_for_finished(folder):
    @cpu_loop.loop
    def choose(which, out):
        out[0] = (1.0, 2.0)[which]

    out = np.zeros(1)
    choose(1, out)
    assert out[0] == 2
    with pytest.raises(RuntimeError, match="choose"):
        choose(5, out)


@pytest.mark.parametrize(("quiet", "lines"), [(False, 1), (True, 0)])
def test_without_a_terminal_compiling_takes_one_line(capsys, quiet, lines):
    with Progress(quiet) as progress:
        progress("reading")
        compiling.announce("a.b")
        compiling.announce("a.c")
    compiling.announce("a.d")
    assert capsys.readouterr() == (
        "",
        "regcli: note: compiling kernels for this machine (first use only)\n" * lines,
    )


def test_a_job_tells_what_it_compiles_and_warns_once_if_that_is_lost(folder):
    folder.write_text("a file where the folder should be")
    told, warned = [], []
    device.run(
        lambda _: (cpu_compiles(), cpu_compiles()),
        device.Request("cpu"),
        True,
        told.append,
        warned.append,
    )
    assert told == ["compiling grid.gather (first use only)"] * 2
    assert len(warned) == 1 and "REGCLI_CACHE" in warned[0]


def test_the_warm_up_process_compiles_only_forms_that_a_job_uses():
    def forms(work):
        used = set()

        def note(values, words, flatten=cpu_loop.flatten):
            kinds = flatten(values, words)
            used.add(kinds)
            return kinds

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpu_loop, "flatten", note)
            work()
        return used

    early = forms(lambda: warm_up.use_later_loops(NumbaScans()))
    assert early and early <= forms(
        lambda: regcli.align(SAMPLES / "scan_a.ply", SAMPLES / "scan_b.ply", device="cpu")
    )


AFTER_WARMING = """
import os, sys

class Absent:
    def find_spec(name, *_):
        if name in ("triton", "torch", "open3d", "resource"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent)
vars(os).pop("sched_getaffinity", None)
from regcli.cli.main import _run
from regcli_kernels.runtime import cpu_loop

def command(*arguments):
    sys.argv[1:] = arguments
    assert _run() == 0, arguments

# A loop that needs Numba's runtime would work, but start a second later.
def load_alone(code, load=cpu_loop._load):
    assert not any(name.startswith(("numba", "NRT")) for name in code.imports), code.symbol
    return load(code)

cpu_loop._load = load_alone
command("doctor", "--warm", "--device", "cpu", "--json")
cpu_loop._code = lambda *arguments: sys.exit(f"not warmed: {arguments}")
os.dup2(2, 1)
command("align", "src.ply", "tgt.ply", "--device", "numba", "--loss", "cauchy")
command("align", "scan_a.ply", "scan_b.ply", "--method", "plane", "--max-distance", "1")
command("align", "src.ply", "tgt.ply", "--pairing", "none", "--model", "sim3")
command("compare", "scan_a.ply", "scan_b.ply")
command("hash", "keys.npy", "--lookup", "keys_lookup.npy", "--device", "numba")
command("spline", "splines.npz", "spline_x.npy", "--device", "numba", "--json")
"""


def test_after_warming_the_commands_compile_nothing_even_without_triton_or_torch():
    run = subprocess.run(
        [sys.executable, "-c", AFTER_WARMING],
        cwd=SAMPLES,
        env=os.environ | {"REGCLI_DEVICE": "cpu"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    warm = json.loads(run.stdout)["warm"]
    assert (warm["devices"], warm["problems"]) == (["cpu"], [])
