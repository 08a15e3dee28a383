"""A Triton, an assembler or a driver that does not suit is named. The driver here is a fake."""

import importlib.metadata
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import regcli
from helpers import pair
from regcli.backends import device
from regcli.jobs.doctor import check_machine
from regcli_kernels.runtime import cache, card, driver, gpu, gpu_compiler, toolchain
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.driver import Enum, GpuError

VARIANT = Variant("pairs.gather", ("*fp32", "*i64", "*fp32", "i64", "i64"), (("BLOCK", 256),), 4)
CUDA_13 = cache.Binary("gather_kernel", 128, 0, b"\x7fELF Cuda compilation tools, release 13.4, V")
BUILD = """
import pickle, sys
from regcli_kernels.runtime.gpu_compiler import build
sys.stdout.buffer.write(build(pickle.load(sys.stdin.buffer), 90).cubin)
"""


@pytest.fixture(autouse=True)
def clean_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("REGCLI_CACHE", str(tmp_path / "cache"))
    for name in toolchain._PTXAS_SETTINGS:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def old_driver(monkeypatch):
    """An sm_90 card behind a driver for CUDA 12.4, which refuses every cubin."""
    attributes = {
        Enum.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 9,
        Enum.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: 0,
    }

    def fake(name):
        def function(*arguments):
            if name == "cuDeviceGetAttribute":
                arguments[0]._obj.value = attributes.get(arguments[1], 1)
            elif name == "cuDriverGetVersion":
                arguments[0]._obj.value = 12040
            elif name == "cuMemHostAlloc":
                arguments[0]._obj.value = 4096
            elif name == "cuGetErrorString":
                arguments[1]._obj.value = b"device kernel image is invalid"
            return 200 if name == "cuModuleLoadData" else 0

        return function

    library = SimpleNamespace(**{name: fake(name) for name in driver.PROTOTYPES})
    monkeypatch.setattr(driver, "_library", lambda: library)
    monkeypatch.setattr(driver, "_function_holding_gil", fake)
    monkeypatch.setattr(driver, "context", lambda _: 1)
    monkeypatch.setattr(gpu, "card", card.Card)  # so that no later test is given this card


def test_the_oldest_triton_is_the_declared_one():
    major, minor = toolchain.OLDEST_TRITON
    pyproject = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'"triton>={major}.{minor};' in pyproject


def test_tritons_version_is_read_without_importing_it():
    pytest.importorskip("triton")
    assert importlib.metadata.version("triton").startswith(toolchain.triton_version())
    assert toolchain.why_triton_is_too_old() is None


@pytest.mark.parametrize("version", [None, "unknown", "3.10.0", "4.0.0+git"])
def test_a_triton_that_is_not_known_to_be_old_is_tried(monkeypatch, version):
    monkeypatch.setattr(toolchain, "triton_version", lambda: version)
    assert toolchain.why_triton_is_too_old() is None


def test_with_an_old_triton_auto_takes_the_cpu_and_says_why(old_driver, monkeypatch):
    monkeypatch.setattr(toolchain, "triton_version", lambda: "3.1.0")
    monkeypatch.setattr(device, "LARGE_ROWS", 100)
    cause = "Triton 3.1.0 is too old"
    result = regcli.align(*pair())
    assert (result.ok, result.device) == (True, "cpu")
    assert cause in result.warnings[0]
    with pytest.raises(regcli.MachineError, match=cause):
        regcli.align(*pair(), device="cuda")
    report = check_machine(None, lambda _: None)
    assert (report["ok"], report["auto"]) == (True, "cpu")
    assert cause in report["checks"]["cuda"]["detail"]


def test_a_kernel_with_more_hidden_arguments_than_a_launch_has_is_refused(monkeypatch):
    pytest.importorskip("triton")
    ptx = ".visible .entry gather_kernel(" + ", ".join([".param .u64 p"] * 10) + ")"
    metadata = SimpleNamespace(name="gather_kernel", num_warps=4, shared=0)
    kernel = SimpleNamespace(metadata=metadata, asm={"ptx": ptx, "cubin": b""})
    monkeypatch.setattr(gpu_compiler, "_compile", lambda *_: kernel)
    with pytest.raises(GpuError, match="10 arguments in place of 5"):
        gpu_compiler.build(VARIANT, 90)


def test_a_refused_cubin_is_blamed_on_the_driver_only_if_that_is_older(old_driver):
    cache.store(VARIANT, 90, CUDA_13)
    with pytest.raises(GpuError, match=r"CUDA 13\.4.*driver 580.*CUDA 12\.4.*set TRITON_PTXAS"):
        card.Card(0).function(VARIANT, pytest.fail)
    cache.store(VARIANT, 90, CUDA_13._replace(cubin=b"\x7fELF"))
    with pytest.raises(GpuError, match="image is invalid"):
        card.Card(0).function(VARIANT, pytest.fail)
    assert toolchain.why_driver_is_too_old(CUDA_13.cubin, 90, 13000) is None


def test_the_advice_gets_a_cuda_12_cubin_from_the_installed_triton(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def problem():
        command = [sys.executable, "-c", BUILD]
        cubin = subprocess.check_output(command, input=pickle.dumps(VARIANT))
        return toolchain.why_driver_is_too_old(cubin, 90, 12040)

    advice = problem()
    assert bool(advice) == (toolchain._triton_release() >= (3, 9))
    if advice:
        assert "set TRITON_PTXAS_BLACKWELL_PATH" in advice
        monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", advice.partition("such as ")[2])
        assert problem() is None


@pytest.mark.parametrize("setting", ["TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"])
def test_an_entry_belongs_to_one_assembler(tmp_path, monkeypatch, setting):
    cache.store(VARIANT, 90, CUDA_13)
    ptxas = tmp_path / "ptxas"
    ptxas.write_text("12.8")
    monkeypatch.setenv(setting, str(ptxas))
    assert cache.load(VARIANT, 90) is None
    cache.store(VARIANT, 90, CUDA_13)
    assert cache.load(VARIANT, 90) == CUDA_13
    os.utime(ptxas, (0, 0))  # as an upgrade in place would change it
    assert cache.load(VARIANT, 90) is None
    monkeypatch.delenv(setting)
    assert cache.load(VARIANT, 90) == CUDA_13
