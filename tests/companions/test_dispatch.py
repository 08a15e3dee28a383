"""The dispatch that the four companions share."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from regcli.companions import dispatch


@pytest.mark.parametrize(
    ("device", "large", "backend"),
    [("auto", False, "numpy"), ("cpu", True, "numba"), ("numpy", True, "numpy")],
)
def test_the_size_of_a_job_picks_the_cpu_backend(device, large, backend):
    assert dispatch.run(dispatch.backend_name, dispatch.request(device), large) == backend


def test_the_environment_sets_the_default_device(monkeypatch):
    monkeypatch.setenv("REGCLI_DEVICE", "numba")
    assert dispatch.request(None).kind == "numba"
    assert dispatch.request("numpy").kind == "numpy"


@pytest.mark.parametrize(
    ("device", "in_place"),
    [(None, True), ("auto", True), ("cuda:1", True), ("cuda:0", False), ("cpu", False)],
)
def test_a_cuda_tensor_stays_on_its_gpu_unless_another_device_is_named(device, in_place):
    on_gpu_1 = SimpleNamespace(is_cuda=True, get_device=lambda: 1)
    assert dispatch.works_in_place(on_gpu_1, device) == in_place


def test_the_choices_load_without_numpy():
    program = "import sys, regcli.companions.choices; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
