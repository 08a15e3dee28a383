"""Without a GPU: every kernel compiles for an old and a new one, and the cache survives misuse."""

import importlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from helpers import ROOT, pair, written_kernels
from regcli.backends.paired import gpu as paired_gpu
from regcli.backends.paired.base import Pairs
from regcli.backends.unpaired import gpu as unpaired_gpu
from regcli.backends.unpaired import poses
from regcli.backends.unpaired.base import Compatibility, IcpSettings, Order, Surface
from regcli.core.losses import LOSSES
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli.registration.paired.irls import irls
from regcli_kernels import layout
from regcli_kernels.runtime import cache
from regcli_kernels.runtime.device import Variant

COMPILE = """
import pickle, sys
from regcli_kernels.runtime.gpu_compiler import build
for variant in pickle.load(sys.stdin.buffer):
    assert build(variant, int(sys.argv[1])).cubin.startswith(b"\\x7fELF")
"""


def launch_every_kernel(device, monkeypatch):
    source, target = pair(count=50)
    monkeypatch.setattr(paired_gpu, "SINGLE_FROM_ROWS", 0)
    for arrays in ((source, target), (source.astype("f4"), target.astype("f4"), np.ones(50, "f4"))):
        backend = paired_gpu.TritonPairs(Pairs(*map(device.upload, arrays)), device)
        irls(backend, None, LOSSES["l2"], 1.0, Model(), 0, 0.0)
        backend.tally(1.0)
        backend.residuals()
        backend.take(slice(3))

    monkeypatch.setattr(unpaired_gpu, "_SHORT_PREFIX", 0)
    scans = unpaired_gpu.TritonScans(device)
    identity = poses.of([Sim3()])
    points, _ = scans.load(source[:4], np.zeros(3), 1.0)
    scans.joined([points], identity)
    scans.occupancy(points, 1, 0.1)
    surface = scans.surface(scans.voxel_downsample(points, 0.1), 20.0)
    surface = Surface(
        surface.grid, surface.normals, 20.0, surface.on_surface, *scans.describe(surface)
    )
    (table,) = scans.correspondences(surface, surface, Order(0, 8, 1, 0))
    scans.propose(table, np.ones(1), Compatibility(0.1), Model())
    scans.contact(surface, surface, identity, 1)
    scans.sight(surface, scans.render(points, 1, np.ones(3)), identity, 1, 0.1)
    scans.distances(points, lambda cell: scans.search_grid(points, cell), identity[0], [1.0])
    settings = IcpSettings(
        surface, surface, Model(), layout.GICP, LOSSES["l2"], 1.0, (1.0, 1.0), 0.0
    )
    identity[:, layout.WIDTH] = 1.0
    scans.begin(settings, identity)
    scans.step()


def test_every_kernel_compiles_for_sm_75_and_sm_90(interpreter, monkeypatch):
    """Each test module that has a `launch_every_kernel` launches those of its own subject."""
    device = type(interpreter)()
    for file in sorted((ROOT / "tests").rglob("test_*.py")):
        if "\ndef launch_every_kernel(" in file.read_text():
            monkeypatch.syspath_prepend(file.parent)
            importlib.import_module(file.stem).launch_every_kernel(device, monkeypatch)
    assert {variant.name for variant in device.launched} == written_kernels()
    monkeypatch.delenv("TRITON_INTERPRET")
    compilers = [
        subprocess.Popen([sys.executable, "-c", COMPILE, sm], stdin=subprocess.PIPE)
        for sm in ("75", "90")
    ]
    for compiler in compilers:
        with compiler.stdin as pipe:
            pickle.dump(device.launched, pipe)
    assert [compiler.wait() for compiler in compilers] == [0, 0]


def test_the_launcher_imports_neither_torch_nor_triton():
    program = (
        "import sys, regcli.api, regcli.backends.paired.gpu, regcli_kernels.runtime.gpu\n"
        "from regcli_kernels.runtime import cache\n"
        "cache.triton_version()\n"
        "print(sorted({'torch', 'triton', 'numba', 'open3d'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_the_losses_and_options_load_without_numpy():
    program = "import sys, regcli.core.options; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


VARIANT = Variant("a.b", ("*fp32",), (("BLOCK", 4),), 4)
BINARY = cache.Binary("b_kernel", 128, 0, b"\x7fELF\n\0code")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REGCLI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_belongs_to_one_variant_gpu_and_triton(folder, monkeypatch):
    cache.store(VARIANT, 90, BINARY)
    assert cache.load(VARIANT, 90) == BINARY
    assert cache.load(VARIANT, 75) is None
    assert cache.load(VARIANT._replace(warps=8), 90) is None
    monkeypatch.setattr(cache, "triton_version", lambda: "0.0")
    assert cache.load(VARIANT, 90) is None


def test_a_damaged_entry_is_a_miss(folder):
    cache.store(VARIANT, 90, BINARY)
    (entry,) = folder.iterdir()
    os.truncate(entry, entry.stat().st_size - 1)
    assert cache.load(VARIANT, 90) is None


def test_an_unwritable_cache_is_explained_and_harmless(folder):
    folder.write_text("a file where the folder should be")
    cache.store(VARIANT, 90, BINARY)
    assert cache.load(VARIANT, 90) is None
    assert "REGCLI_CACHE" in cache.why_unwritable()
