"""Without a GPU the Triton kernels run in the interpreter. With one they run for real: a process cannot do both."""

import importlib.util
import os

import pytest
from hypothesis import settings

from regcli_kernels.runtime import driver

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


def pytest_addoption(parser):
    parser.addoption(
        "--sanitized",
        action="store_true",
        help="under compute-sanitizer: exact blocks, and every kernel",
    )


@pytest.fixture(scope="session", autouse=True)
def sanitized(request):
    """A block that is rounded up would hide an access past its end."""
    if not request.config.getoption("--sanitized"):
        yield
        return
    from helpers import written_kernels
    from regcli_kernels.runtime import gpu

    gpu._SHELVED_BYTES = 0
    yield
    assert written_kernels() - {variant.name for variant in gpu.card(0)._functions} == set()


def pytest_itemcollected(item):
    """Tests that hold a kernel to its reference run it in the "interpreter" and on the "gpu"."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value.startswith("gpu") for value in parameters):
        item.add_marker("kernel")


def pytest_runtest_setup(item):
    if NO_GPU and item.get_closest_marker("gpu"):
        pytest.skip(f"needs a GPU: {NO_GPU}")


@pytest.fixture(scope="session")
def interpreter():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if not NO_GPU:
        pytest.skip("the kernels run on the GPU here")
    from regcli_kernels.runtime.interpreter import Interpreter

    return Interpreter()


@pytest.fixture
def gpu():
    from regcli_kernels.runtime.gpu import Gpu

    with Gpu() as device:
        yield device


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
