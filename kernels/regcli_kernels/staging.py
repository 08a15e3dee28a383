"""Large uploads. Threads copy chunks into pinned buffers while earlier chunks cross the bus.

The driver stages ordinary memory on one thread, which is several times slower than the bus.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regcli_kernels.card import Card
from regcli_kernels.device import DeviceArray
from regcli_kernels.driver import call, get

# More threads or larger chunks upload a little faster, but pinning their buffers costs a command more than that.
CHUNK_BYTES = 4 << 20
THREADS = 6
_NON_BLOCKING, _NO_TIMING = 1, 2

Copy = tuple[DeviceArray, NDArray[Any]]


class _Lane:
    """One thread's stream, and two pinned buffers that it fills in turn."""

    def __init__(self, card: Card, address: int) -> None:
        self._card = card
        self._stream = get(c_void_p, "cuStreamCreate", _NON_BLOCKING)
        self._buffers = [(ctypes.c_char * CHUNK_BYTES).from_address(address + i * CHUNK_BYTES) for i in range(2)]
        self._sent = [get(c_void_p, "cuEventCreate", _NO_TIMING) for _ in self._buffers]

    def send(self, chunks: Iterator[Copy]) -> None:
        with self._card:
            try:
                for turn, (array, host) in enumerate(chunks):
                    buffer, sent = self._buffers[turn % 2], self._sent[turn % 2]
                    call("cuEventSynchronize", sent)
                    np.copyto(np.ndarray(array.shape, array.dtype, memoryview(buffer)), host, casting="unsafe")
                    call("cuMemcpyHtoDAsync_v2", array.address, buffer, array.nbytes, self._stream)
                    call("cuEventRecord", sent, self._stream)
            finally:
                call("cuStreamSynchronize", self._stream)


class Stager:
    def __init__(self, card: Card) -> None:
        count = min(THREADS, os.cpu_count() or 1)
        pinned = get(c_void_p, "cuMemHostAlloc", 2 * CHUNK_BYTES * count, 0)
        self._lanes = [_Lane(card, pinned + 2 * CHUNK_BYTES * i) for i in range(count)]
        self._workers = ThreadPoolExecutor(count, "upload")
        self._queue = ThreadPoolExecutor(1, "upload-queue")  # one upload at a time owns the lanes

    def write(self, copies: Sequence[Copy]) -> Future[None]:
        return self._queue.submit(self._write, copies)

    def _write(self, copies: Sequence[Copy]) -> None:
        chunks, size = [], min(CHUNK_BYTES, sum(array.nbytes for array, _ in copies) // (2 * len(self._lanes)))
        for array, host in copies:
            rows = max(size * len(array) // max(array.nbytes, 1), 1)
            chunks += [(array[i : i + rows], host[i : i + rows]) for i in range(0, len(array), rows)]
        shared = iter(chunks)
        jobs = [self._workers.submit(lane.send, shared) for lane in self._lanes]
        wait(jobs)
        for job in jobs:
            job.result()


@functools.cache
def stager(card: Card) -> Stager:
    return Stager(card)
