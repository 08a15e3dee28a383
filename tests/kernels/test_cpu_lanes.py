"""Compiled lanes against their definitions in NumPy, and the threads that share a loop's tasks."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from regcli_kernels.runtime import cpu_lanes as lanes
from regcli_kernels.runtime import cpu_loop
from regcli_kernels.runtime.cpu_loop import parallel_loop


def every_function(task, floats, words, float_rows, int_rows):
    x, y = lanes.load(floats, task, 0), lanes.load(floats, task, 3)
    mask = (abs(x) > 0.5) & (lanes.numbers() < 13) | (y >= x)
    kept = lanes.scratch((2, lanes.WIDTH), np.float32)
    lanes.store(lanes.compress(mask, x), kept, 1, 0)
    chosen = lanes.where(lanes.numbers() < lanes.count(mask), lanes.load(kept, 1, 0), 0)
    lanes.store(chosen, float_rows, task, 0, 0)
    lanes.store(lanes.minimum(x, y) / 2 - lanes.maximum(x, 0.25), float_rows, task, 1, 0)
    lanes.store(lanes.sqrt(abs(y)) + lanes.floor(x), float_rows, task, 2, 0)
    lanes.store(lanes.to_float(lanes.to_int(8 * x)) + lanes.total(y), float_rows, task, 3, 0)
    one, other = lanes.load(words, task, 0), lanes.load(words, task, 1)
    lanes.store(lanes.add_byte_products(lanes.splat(7), one, other), int_rows, task, 0, 0)
    lanes.store(lanes.reinterpreted(x), int_rows, task, 1, 0)
    word = lanes.bits(mask) | 1 << 15
    int_rows[task, 2, 0] = lanes.least(one)
    int_rows[task, 2, 1] = word
    int_rows[task, 2, 2] = lanes.lowest_bit(word) + 100 * lanes.bit_count(word)


def check_every_function():
    rng = np.random.default_rng(0)
    floats = rng.normal(size=(50, 19)).astype("f4")
    words = rng.integers(128, size=(50, 68)).astype("u1")
    words[0] = 127
    found, expected = ((np.zeros((50, 4, 16), "f4"), np.zeros((50, 3, 16), "i4")) for _ in "12")
    parallel_loop(every_function)(50, floats, words.view("i4"), *found)
    for task in range(50):
        every_function(task, floats, words.view("i4"), *expected)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    np.testing.assert_array_equal(found[1], expected[1])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REGCLI_CACHE", str(tmp_path))


@pytest.mark.parametrize("features", [None, "+avx2", ""])
def test_lanes_do_what_their_definitions_say_on_older_processors_too(features):
    if features and features not in cpu_loop.host()[2].split(","):
        features = ""  # this processor could not run the code
    older = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    program = "import test_cpu_lanes; test_cpu_lanes.check_every_function()"
    env = os.environ | ({} if features is None else older)
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, env=env, check=True)


@parallel_loop
def count_calls(task, failing, calls):
    calls[task] += (1, 2)[2 * (task == failing)]


def each_runs_once(tasks):
    calls = np.zeros(tasks, np.int64)
    count_calls(tasks, -1, calls)
    return (calls == 1).all()


@pytest.mark.parametrize("threads", ["1", "5"])
def test_every_task_runs_once_whoever_calls(monkeypatch, threads):
    monkeypatch.setenv("REGCLI_THREADS", threads)
    assert each_runs_once(0)
    time.sleep(0.05)  # the helpers fall asleep
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(each_runs_once, list(range(40)) * 50))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_failed_task_fails_its_loop_and_no_later_one():
    with pytest.raises(RuntimeError, match="count_calls"):
        count_calls(9, 4, np.zeros(9, np.int64))
    assert each_runs_once(9)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_has_a_team_of_its_own():
    assert each_runs_once(30)
    child = os.fork()
    if child == 0:
        os._exit(0 if each_runs_once(30) else 1)
    assert os.waitpid(child, 0)[1] == 0
