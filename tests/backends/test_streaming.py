"""Paired clouds that do not fit the GPU, or the host."""

import subprocess
import sys

import numpy as np
import pytest

import regcli
from helpers import pair
from regcli.backends.paired.base import Pairs
from regcli.backends.paired.gpu import TritonPairs
from regcli.bench.align import make_pairs
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.registration.paired.irls import irls

# Read-only maps of files do not count towards this limit, and everything else does.
CAPPED = """
import re, resource, sys, numpy as np, regcli
files, options = sys.argv[1:], dict(pairing="rows", device="numpy", max_iters=2)
regcli.align(*(np.load(file, "r")[:5000] for file in files), **options)
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + (30 << 20),) * 2)
print(*regcli.align(*files, **options).matrix.ravel().tolist())
"""


def test_blocks_give_what_the_whole_gives(device, monkeypatch):
    source, target = pair(count=1300, wrong=0.1)
    source[:600] = np.nan
    weights = np.linspace(1, 2, 1300)
    found = []
    for megabytes in ("", "0.03"):
        monkeypatch.setenv("REGCLI_GPU_MEMORY_MB", megabytes)
        backend = TritonPairs(Pairs(source + 1e6, target, weights), device)
        state = irls(backend, None, LOSSES["huber"], 0.1, Model(), 2, 0.0)
        found.append((state.transform.linear, *backend.tally(0.1), backend.residuals()))
    assert len(backend._blocks) == 3
    for streamed, whole in zip(*found, strict=True):
        np.testing.assert_allclose(streamed, whole, rtol=1e-6, atol=1e-9)


@pytest.mark.gpu
def test_a_capped_gpu_takes_less_and_answers_the_same(gpu, monkeypatch):
    source, target, weights = make_pairs(8_000_000)
    whole = regcli.align(source, target, weights=weights, device="cuda")
    monkeypatch.setenv("REGCLI_GPU_MEMORY_MB", "50")
    gpu.card.take_peak()
    streamed = regcli.align(source, target, weights=weights, device="cuda")
    assert gpu.card.take_peak() < source.nbytes + target.nbytes and streamed.pairs == whole.pairs
    np.testing.assert_allclose(streamed.matrix, whole.matrix, atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap uses Linux's interfaces")
def test_files_larger_than_the_memory_allowed(tmp_path):
    files = [tmp_path / "a.npy", tmp_path / "b.npy"]
    arrays = [points.astype("f8") for points in make_pairs(1_500_000)[:2]]
    for file, array in zip(files, arrays, strict=True):
        np.save(file, array)
        assert array.nbytes > 30 << 20
    printed = subprocess.check_output([sys.executable, "-c", CAPPED, *files], text=True)
    expected = regcli.align(*arrays, pairing="rows", device="numpy", max_iters=2).matrix
    assert list(map(float, printed.split())) == expected.ravel().tolist()
