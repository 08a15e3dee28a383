"""Without a GPU the Triton kernels run in the interpreter, and with one they run on it.

One process cannot do both.
"""

import dataclasses
import importlib.util
import os
import re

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


# Under --no-skips a test may skip only for lack of hardware or of the real data, which no
# installation provides. Its reason must say so in one of these ways.
EXCUSED_SKIPS = re.compile(
    r"GPU|80-bit floats|REGCLI_SHARED|beside the checkout|the real \w+ (is|are) not here"
)


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="fail a test that would skip for lack of a package or a program",
    )
    parser.addoption(
        "--sanitized",
        action="store_true",
        help="under compute-sanitizer: exact blocks, and every kernel",
    )


def fail_unless_excused(report, config):
    if not report.skipped or hasattr(report, "wasxfail") or not config.getoption("--no-skips"):
        return report
    _file, _line, reason = report.longrepr
    if not EXCUSED_SKIPS.search(reason):
        report.outcome = "failed"
        report.longrepr = f"{reason} (which --no-skips forbids)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_unless_excused((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    """A whole module can skip while it is imported."""
    return fail_unless_excused((yield), collector.config)


@pytest.fixture(scope="session", autouse=True)
def sanitized(request):
    """A block that is rounded up would hide an access past its end."""
    if not request.config.getoption("--sanitized"):
        yield
        return
    from helpers import written_kernels
    from regcli_kernels.runtime import gpu

    gpu._MAX_REUSED_BYTES = 0
    yield
    assert written_kernels() - {variant.name for variant in gpu.card(0)._functions} == set()


def pytest_itemcollected(item):
    """Mark the "gpu" half of each test that holds a kernel to its reference."""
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
    from triton.runtime.interpreter import interpreter_builder as builder

    from regcli_kernels.runtime.interpreter import Interpreter

    # Outside its debug mode, Triton tests each integer sum for overflow and drops the result.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    return Interpreter()


@pytest.fixture
def gpu():
    from regcli_kernels.runtime.gpu import Gpu

    with Gpu() as device:
        yield device


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
