"""What needs a real GPU: uploads, torch's memory and streams, the cache, and sizes past 32 bits."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import regcli
from helpers import SAMPLES, SHARED, TRUTH, cli, miss, pair
from regcli import compat
from regcli.bench import align_peers
from regcli.bench.align import make_pairs
from regcli.bench.scenes import terrain
from regcli.core.errors import MachineError
from regcli.core.sim3 import Sim3, rotation_about
from regcli_kernels.runtime.driver import GpuError

pytestmark = pytest.mark.gpu
SAMPLE = [SAMPLES / "src.ply", SAMPLES / "tgt.ply"]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_cpu_and_gpu_agree_and_reruns_repeat(dtype):
    source, target = (points.astype(dtype) for points in pair(count=2_000_003, wrong=0.3))
    first, second, cpu = (
        regcli.align(source, target, device=name) for name in ("cuda", "auto", "cpu")
    )
    assert (first.backend, second.backend, cpu.backend) == ("triton", "triton", "numba")
    assert first.converged and first.matrix.tobytes() == second.matrix.tobytes()
    assert first.residuals == second.residuals
    assert miss(first.transform, cpu.transform, source) < 1e-6 * 20
    assert first.residuals.median == pytest.approx(cpu.residuals.median, rel=1e-4)


def test_tensors_are_used_in_place_on_the_callers_stream(gpu):
    torch = pytest.importorskip("torch")
    source, target = pair(count=3_000_000, wrong=0.2)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = [torch.tensor(points, device="cuda") for points in (source, target * 0)]
        expected = torch.tensor(target, device="cuda")
        gpu.card.take_peak()
        torch.cuda._sleep(200_000_000)
        tensors[1].copy_(expected)  # still queued when align starts
        result = regcli.align(*tensors, weights=torch.ones(len(source), device="cuda"))
    assert miss(result.transform, TRUTH, source) < 1e-4
    assert gpu.card.take_peak() <= 64e6


@pytest.mark.whole_gpu
def test_more_than_2_to_the_31_coordinates(gpu):
    torch = pytest.importorskip("torch")
    if gpu.card.memory()[0] < 24e9:
        pytest.skip("needs 24 GB of free GPU memory")
    source, target = (torch.full((720_000_000, 3), torch.nan, device="cuda") for _ in range(2))
    tail = pair(count=1_000_000)
    source[-1_000_000:], target[-1_000_000:] = (torch.tensor(points) for points in tail)
    result = regcli.align(source, target, pairing="rows")
    assert (result.pairs, result.dropped["non_finite"]) == (1_000_000, 719_000_000)
    assert miss(result.transform, TRUTH, tail[0]) < 1e-4
    del source, target
    torch.cuda.empty_cache()


@pytest.mark.whole_gpu
def test_more_than_2_to_the_31_coordinates_without_pairs(gpu):
    """Every row is a point of the terrain, so that the grid and its searches pass 32 bits too."""
    torch = pytest.importorskip("torch")
    if gpu.card.memory()[0] < 70e9:
        pytest.skip("needs 70 GB of free GPU memory")
    truth = Sim3(1.0, rotation_about([0, 0, 0.01]), np.array([0.002, 0, 0]))
    small = terrain(200_000, 1)
    large = torch.tensor(terrain(7_200_000, 2), dtype=torch.float32, device="cuda").repeat(100, 1)
    for clouds in ((truth.inverse().apply(small), large), (large, truth.apply(small))):
        result = regcli.align(*clouds, pairing="none", init="identity")
        assert miss(result.transform, truth, small) < 1e-3 and result.fitness > 0.95
    del large, clouds
    torch.cuda.empty_cache()


@pytest.mark.whole_gpu
def test_on_a_full_gpu_pairs_stream_and_scans_fall_back_or_say_why(gpu):
    source, target = pair(count=12_000_000, wrong=0.2)
    scans = terrain(12_000_000, 1), terrain(12_000_000, 2)
    expected = regcli.align(source, target, device="cuda")
    # Load the kernels while there is room.
    regcli.align(*(scan[:50_000] for scan in scans), pairing="none", init="identity", device="cuda")
    gpu.card.take_peak()
    hog = gpu.empty(gpu.card.memory()[0] - (160 << 20), "u1")
    try:
        streamed = regcli.align(source, target, device="cuda")
        assert miss(streamed.transform, expected.transform, source) < 1e-6 * 20
        with pytest.raises(
            MachineError, match=r"cannot provide another .* out of memory.*--device cpu"
        ):
            regcli.align(*scans, pairing="none", init="identity", device="cuda")
        result = regcli.align(*scans, pairing="none", init="identity")
        assert result.backend == "numba" and "out of memory" in result.warnings[0]
        assert miss(result.transform, Sim3(), scans[0][:1000]) < 1e-3
    finally:
        del hog
        gpu.card.take_peak()


def test_running_out_of_memory_is_an_error_that_leaves_the_gpu_usable(gpu):
    with pytest.raises(GpuError, match="out of memory"):
        gpu.empty(2 * gpu.card.memory()[1], "u1")
    assert gpu.download(gpu.zeros(3, "i4")).tolist() == [0, 0, 0]


def test_a_warm_cache_needs_neither_torch_nor_triton():
    assert cli("align", *SAMPLE, "--device", "cuda").returncode == 0
    program = (
        "import sys, regcli; regcli.align(*sys.argv[1:], device='cuda'); "
        "print({'torch', 'triton'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, *SAMPLE], text=True) == "set()\n"


def test_with_an_unwritable_cache_auto_falls_back_and_cuda_compiles(tmp_path):
    files = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for file, points in zip(files, pair(count=600_000), strict=True):
        np.save(file, points)
    environment = os.environ | {"REGCLI_CACHE": str(files[0] / "cache")}
    auto, forced = (
        json.loads(cli("align", *files, "--json", "--device", d, env=environment).stdout)
        for d in ("auto", "cuda")
    )
    assert (auto["backend"], forced["backend"]) == ("numba", "triton")
    assert "cannot be written" in auto["warnings"][0]


@pytest.mark.parametrize("method", ["sim3", "se3"])
def test_the_drop_in_matches_the_original(method):
    original = SHARED / "originals" / "da3_alignment.py"
    if not original.exists():
        pytest.skip("Depth-Anything-3's file is not beside the checkout")
    # With any tolerance, the original stops whenever two of its float32 costs happen to be equal,
    # which varies by run.
    options = {"max_iters": 5, "tol": 0.0, "align_method": method}
    arrays = make_pairs(1_000_000)
    expected = align_peers.load_outside(str(original))(*arrays, **options)
    found = compat.robust_weighted_estimate_sim3_triton(*arrays, **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours) is type(theirs)
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)
