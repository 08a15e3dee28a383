"""Clocks, and the times that this machine cannot beat, measured in the benchmarks' own run."""

from __future__ import annotations

import functools
import math
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from typing import NamedTuple

import numpy as np

from regcli.backends.threads import in_parallel, thread_count
from regcli.core.arrays import blocks
from regcli.core.errors import MachineError
from regcli_kernels.runtime import driver
from regcli_kernels.runtime.gpu import Gpu

Clock = Callable[[Callable[[], object]], float]  # the seconds that some work takes

_COPY_BYTES = 1 << 28
_START_CUDA = "from regcli_kernels.runtime import driver; driver.wake({}); import numpy"


def wall_clock(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def run_python(arguments: Sequence[str]) -> str:
    """The standard output of a new Python process."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or ["no message"]
        raise MachineError(f"a benchmark's process failed: {lines[-1]}")
    return done.stdout


class Limit(NamedTuple):
    """A lower bound on a job's time."""

    name: str
    seconds: float


class Limits:
    """Each rate is measured once, when it is first needed."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu

    def memory(self, size: int) -> Limit:
        """To read or write this many bytes where the job runs."""
        return Limit("memory traffic at the copy rate", size / self.copy_rate)

    def host_memory(self, size: int) -> Limit:
        return Limit("memory traffic at the host's copy rate", size / self._host_rate)

    def arrival(self, size: int) -> Limit:
        """For this many bytes of NumPy arrays to reach the processor that works on them."""
        if self._gpu:
            return Limit("a pinned upload", size / self._upload_rate)
        return self.host_memory(size)

    def process(self, with_gpu: bool = True) -> Limit:
        """To start a process that does no work."""
        if self._gpu and with_gpu:
            program = _START_CUDA.format(self._gpu.card.ordinal)
            return Limit("starting Python, NumPy and CUDA", _process_seconds(program))
        return Limit("starting Python and NumPy", _process_seconds("import numpy"))

    @functools.cached_property
    def copy_rate(self) -> float:
        """Bytes read plus bytes written per second, by a large copy within the device's memory."""
        gpu = self._gpu
        if not gpu:
            return self._host_rate
        size = min(4 * _COPY_BYTES, gpu.card.memory()[0] // 4)
        source = gpu.empty(size, np.uint8)
        copy = gpu.empty(size, np.uint8)
        gpu.fill_bytes(source, 0x5A)
        return 2 * size / _median_seconds(lambda: gpu.copy(copy, source), gpu.seconds)

    @functools.cached_property
    def _host_rate(self) -> float:
        source = np.full(_COPY_BYTES, 0x5A, np.uint8)
        copy = np.empty(_COPY_BYTES, np.uint8)
        parts = list(blocks(_COPY_BYTES, math.ceil(_COPY_BYTES / thread_count())))

        def copy_on_all_cores() -> None:
            in_parallel(lambda part: np.copyto(copy[part], source[part]), parts)

        return 2 * _COPY_BYTES / _median_seconds(copy_on_all_cores)

    @functools.cached_property
    def _upload_rate(self) -> float:
        gpu = self._gpu
        assert gpu is not None
        on_gpu = gpu.empty(_COPY_BYTES, np.uint8)
        pinned = driver.get(c_void_p, "cuMemHostAlloc", _COPY_BYTES, 0)
        try:
            upload = functools.partial(
                driver.call, "cuMemcpyHtoDAsync_v2", on_gpu.address, pinned, _COPY_BYTES, gpu.stream
            )
            return _COPY_BYTES / _median_seconds(upload, gpu.seconds)
        finally:
            driver.call("cuMemFreeHost", pinned)


@functools.cache
def _process_seconds(program: str) -> float:
    return _median_seconds(lambda: run_python(["-c", program]), runs=5)


def _median_seconds(work: Callable[[], object], clock: Clock = wall_clock, runs: int = 11) -> float:
    work()  # warm-up
    return float(np.median([clock(work) for _ in range(runs)]))
