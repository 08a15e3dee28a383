"""What this machine cannot beat, measured in the same run as the benchmarks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from ctypes import c_void_p

import numpy as np

from regcli.backends.threads import in_parallel, thread_count
from regcli.bench.timing import Clock, Limit, run_python, wall_clock
from regcli.core.arrays import blocks
from regcli_kernels.runtime import driver
from regcli_kernels.runtime.gpu import Gpu

_BYTES = 1 << 28
_START = "from regcli_kernels.runtime import driver; driver.wake({}); import numpy"


class Limits:
    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu

    def memory(self, size: int) -> Limit:
        """To read or write this many bytes where the job runs."""
        return Limit("memory traffic at the copy rate", size / self.copy_rate)

    def host_memory(self, size: int) -> Limit:
        return Limit("memory traffic at the host's copy rate", size / self._host_rate)

    def arrival(self, size: int) -> Limit:
        """For this many bytes of NumPy arrays to reach the processor that works on them."""
        return (
            Limit("a pinned upload", size / self._upload_rate)
            if self._gpu
            else self.host_memory(size)
        )

    def process(self, with_gpu: bool = True) -> Limit:
        if self._gpu and with_gpu:
            return Limit(
                "starting Python, NumPy and CUDA", _start(_START.format(self._gpu.card.ordinal))
            )
        return Limit("starting Python and NumPy", _start("import numpy"))

    @functools.cached_property
    def copy_rate(self) -> float:
        """Bytes read plus bytes written per second, by a large copy within the device's memory."""
        if not (gpu := self._gpu):
            return self._host_rate
        size = min(4 * _BYTES, gpu.card.memory()[0] // 4)
        source, copy = gpu.empty(size, np.uint8), gpu.empty(size, np.uint8)
        gpu.fill_bytes(source, 0x5A)
        return 2 * size / _median(lambda: gpu.copy(copy, source), gpu.seconds)

    @functools.cached_property
    def _host_rate(self) -> float:
        a, b = np.full(_BYTES, 0x5A, np.uint8), np.empty(_BYTES, np.uint8)
        parts = list(blocks(_BYTES, -(-_BYTES // thread_count())))
        return (
            2
            * _BYTES
            / _median(lambda: in_parallel(lambda part: np.copyto(b[part], a[part]), parts))
        )

    @functools.cached_property
    def _upload_rate(self) -> float:
        gpu = self._gpu
        assert gpu is not None
        there, pinned = (
            gpu.empty(_BYTES, np.uint8),
            driver.get(c_void_p, "cuMemHostAlloc", _BYTES, 0),
        )
        try:
            send = functools.partial(
                driver.call, "cuMemcpyHtoDAsync_v2", there.address, pinned, _BYTES, gpu.stream
            )
            return _BYTES / _median(send, gpu.seconds)
        finally:
            driver.call("cuMemFreeHost", pinned)


@functools.cache
def _start(program: str) -> float:
    return _median(lambda: run_python(["-c", program]), runs=5)


def _median(work: Callable[[], object], clock: Clock = wall_clock, runs: int = 11) -> float:
    work()
    return float(np.median([clock(work) for _ in range(runs)]))
