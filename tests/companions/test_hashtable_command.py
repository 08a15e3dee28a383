"""`regcli hash` and its benchmark."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest

from helpers import SAMPLES, cli
from regcli.bench import hash as benchmark
from regcli.bench.measure import Bench
from regcli.companions.hashtable import files
from regcli.core.errors import InputError

KEYS, LOOKUP = SAMPLES / "keys.npy", SAMPLES / "keys_lookup.npy"


def run(keys, **flags):
    return files.run(str(keys), **flags)


@pytest.mark.parametrize("where", ["auto", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_sample(tmp_path, where):
    out, answers = tmp_path / "index.npy", tmp_path / "found.npy"
    done = cli(
        "hash",
        KEYS,
        "--lookup",
        LOOKUP,
        "-o",
        out,
        "--lookup-out",
        answers,
        "--json",
        "--device",
        where,
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["unique"], report["lookup"]["found"]) == (0, 1500, 300)
    assert sum(report["probes"]["histogram"]) == 1500 and report["load"] == 1500 / 4096
    index = dict(zip(np.load(KEYS).tolist(), np.load(out).tolist(), strict=True))
    assert (
        len(set(index.values())) == 1500
        and [index[key] for key in np.load(KEYS).tolist()] == np.load(out).tolist()
    )
    assert np.load(answers).tolist() == [index.get(key, -1) for key in np.load(LOOKUP).tolist()]


def test_the_summary_needs_no_heavy_import():
    program = (
        "import sys; from regcli.cli.main import _run; _run();"
        "print({'torch', 'triton', 'numba'} & {*sys.modules})"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, "hash", KEYS], text=True)
    assert "1,500 distinct" in printed and "keys/s" in printed and printed.endswith("set()\n")


def test_pipes():
    done = cli("hash", "-", "-o", "-", input=KEYS.read_bytes(), text=False)
    assert len(np.unique(np.load(io.BytesIO(done.stdout)))) == 1500


def test_a_full_table_is_an_error_and_writes_nothing(tmp_path):
    done = cli("hash", KEYS, "--capacity", 64, "-o", tmp_path / "index.npy", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], report["unique"], report["stored"]) == (
        2,
        "full",
        1500,
        128,
    )
    assert "the table is full: 1,372 of 1,500" in done.stderr and not list(tmp_path.iterdir())


def test_archives_masks_and_other_integer_types(tmp_path):
    np.savez(
        path := tmp_path / "a.npz",
        keys=np.array([3, -1, 3, 9], ">i2"),
        active=[True] * 3 + [False],
        lookup=[9, -1],
    )
    report = run(path, active=str(path), lookup=f"{path}:lookup")
    assert (report["active"], report["unique"], report["lookup"]["found"]) == (3, 2, 1)


def test_bad_files_are_named(tmp_path):
    path = tmp_path / "bad.npy"
    for array, words in (
        (np.ones(3), "expected integers"),
        (np.ones((3, 2), int), r"the shape is \(3, 2\)"),
    ):
        np.save(path, array)
        with pytest.raises(InputError, match=f"bad.npy: keys: {words}"):
            run(path)
    with pytest.raises(InputError, match="never overwritten"):
        run(path, out=str(path))
    with pytest.raises(InputError, match="neither NPY nor NPZ"):
        run(SAMPLES / "src.ply")


def test_the_benchmark_checks_its_answers():
    size, rows = benchmark.run(Bench(1000, 1, None, None, lambda _: None))
    assert size == 1000 and [row.error for row in rows if row.name == "regcli"] == [0] * 5
