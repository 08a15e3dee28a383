"""`auto` falls back and says why; a forced GPU does not."""

import pytest

import regcli
from helpers import pair
from regcli.backends import device
from regcli_kernels.runtime.driver import GpuError, NoGpuError


def broken_gpu(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(device, "open_gpu", fail)
    monkeypatch.setattr(device, "LARGE_ROWS", 100)


def test_an_unusable_gpu_is_explained(monkeypatch):
    broken_gpu(monkeypatch, GpuError("the card is too old"))
    result = regcli.align(*pair())
    assert (result.ok, result.backend, result.device) == (True, "numba", "cpu")
    assert "the card is too old" in result.warnings[0]
    with pytest.raises(regcli.MachineError, match="the card is too old"):
        regcli.align(*pair(), device="cuda")


def test_having_no_gpu_is_no_cause_for_a_warning(monkeypatch):
    broken_gpu(monkeypatch, NoGpuError("no driver"))
    assert regcli.align(*pair()).warnings == []


def test_small_jobs_start_nothing(monkeypatch):
    broken_gpu(monkeypatch, AssertionError("the GPU was opened"))
    assert regcli.align(*pair(count=99)).backend == "numpy"
