"""Large uploads. Threads copy chunks into pinned buffers while earlier chunks cross the bus.

The driver stages ordinary memory on one thread, which is several times slower than the bus. Pinning the caller's own
array takes twice as long as sending it.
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
from regcli_kernels.driver import Enum, call, call_briefly, get

CHUNK_BYTES, _LEAST_BYTES = 4 << 20, 1 << 20
# Pinning a lane's buffers takes 4 ms, so a process gets more lanes only once it has enough to send to repay them.
_FIRST_LANES, _MOST_LANES, _REPAYING_BYTES = 6, 16, 600 << 20
_FLAGS = 0
_SHARE = 1.5

Copy = tuple[DeviceArray, NDArray[Any]]


class _Lane:
    """One thread's stream, and two pinned buffers that it fills in turn."""

    def __init__(self, card: Card) -> None:
        self._card = card
        with card:
            address = get(c_void_p, "cuMemHostAlloc", 2 * CHUNK_BYTES, _FLAGS)
            self._stream = get(c_void_p, "cuStreamCreate", Enum.STREAM_NON_BLOCKING)
            self._sent = [get(c_void_p, "cuEventCreate", Enum.EVENT_DISABLE_TIMING) for _ in range(2)]
        self._buffers = [(ctypes.c_char * CHUNK_BYTES).from_address(address + i * CHUNK_BYTES) for i in range(2)]

    def send(self, chunks: Iterator[Copy]) -> None:
        call_briefly("cuCtxPushCurrent_v2", self._card.context)
        try:
            for turn, (array, host) in enumerate(chunks):
                buffer, sent = self._buffers[turn % 2], self._sent[turn % 2]
                if turn >= 2:
                    call("cuEventSynchronize", sent)
                np.copyto(np.ndarray(array.shape, array.dtype, memoryview(buffer)), host, casting="unsafe")
                call_briefly("cuMemcpyHtoDAsync_v2", array.address, buffer, array.nbytes, self._stream)
                call_briefly("cuEventRecord", sent, self._stream)
        finally:
            call_briefly("cuCtxPopCurrent_v2", c_void_p())

    def finish(self) -> None:
        call("cuStreamSynchronize", self._stream)


class Stager:
    def __init__(self, card: Card) -> None:
        self._card, self._sent_bytes = card, 0
        self._lanes: list[_Lane] = []
        self._workers = ThreadPoolExecutor(_MOST_LANES, "upload")
        self._queue = ThreadPoolExecutor(1, "upload-queue")  # one upload at a time owns the lanes

    def write(self, copies: Sequence[Copy]) -> Future[None]:
        return self._queue.submit(self._write, copies)

    def _write(self, copies: Sequence[Copy]) -> None:
        self._sent_bytes += sum(array.nbytes for array, _ in copies)
        count = min(_FIRST_LANES if self._sent_bytes < _REPAYING_BYTES else _MOST_LANES, os.cpu_count() or 1)
        shared, jobs = iter(list(chunks(copies, count))), []
        try:
            for k in range(count):
                if k == len(self._lanes):  # those before it are already sending
                    self._lanes.append(_Lane(self._card))
                jobs.append(self._workers.submit(self._lanes[k].send, shared))
        finally:
            wait(jobs)
            with self._card:
                for lane in self._lanes:
                    lane.finish()
        for job in jobs:
            job.result()


def chunks(copies: Sequence[Copy], lanes: int) -> Iterator[Copy]:
    """They shrink toward the end, so that the lanes finish together and little is then left to cross the bus."""
    left = sum(array.nbytes for array, _ in copies)
    for array, host in copies:
        first, row_bytes = 0, array.nbytes // max(len(array), 1)
        while first < len(array) and row_bytes:
            size = min(max(int(left / (_SHARE * lanes)), _LEAST_BYTES), CHUNK_BYTES)
            rows = slice(first, first := first + max(size // row_bytes, 1))
            left -= (part := array[rows]).nbytes
            yield part, host[rows]


@functools.cache
def stager(card: Card) -> Stager:
    return Stager(card)
