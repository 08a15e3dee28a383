"""Without a GPU the Triton kernels run in the interpreter. With one they run for real: a process cannot do both."""

import importlib.util
import os

import pytest
from hypothesis import settings

from regcli_kernels import driver

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.pop("REGCLI_DEVICE", None)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

try:
    driver.context(0)
    NO_GPU = None
except driver.GpuError as error:
    NO_GPU = str(error)
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if NO_GPU and item.get_closest_marker("gpu"):
        pytest.skip(f"needs a GPU: {NO_GPU}")


@pytest.fixture(scope="session")
def interpreter():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if not NO_GPU:
        pytest.skip("the kernels run on the GPU here")
    from regcli_kernels.interpreter import Interpreter

    return Interpreter()


@pytest.fixture
def gpu():
    from regcli_kernels.gpu import Gpu

    with Gpu() as device:
        yield device


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
