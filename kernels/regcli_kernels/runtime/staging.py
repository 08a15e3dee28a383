"""Large transfers. Threads copy chunks to or from pinned buffers while other chunks cross the bus.

The driver stages ordinary memory on one thread however many threads ask, which is several times
slower than the bus. Pinning the caller's own array and releasing it takes twice as long as
sending it.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regcli_kernels.runtime.card import Card
from regcli_kernels.runtime.device import Copy, DeviceArray
from regcli_kernels.runtime.driver import Enum, call, call_holding_gil, get

# Each chunk makes its thread wait for the GIL, so small ones are slow. Uneven ones are no faster.
CHUNK_BYTES = 5 << 20
MIN_BYTES_PER_WORKER = 3 << 19
_MAX_WORKERS = 15
# Pinning a worker's buffers takes 5 ms, so a process gets one more worker each time that it has
# moved this much. Only a transfer that is large enough itself waits for more than one.
_BYTES_PER_NEW_WORKER = 32 << 20

Chunk = tuple[DeviceArray, NDArray[Any], slice]  # a copy, and the rows of it that the chunk covers


class Worker:
    """One thread's stream, and two pinned buffers that it uses in turn."""

    def __init__(self) -> None:
        pinned = get(c_void_p, "cuMemHostAlloc", 2 * CHUNK_BYTES, 0)
        buffer_type = ctypes.c_char * CHUNK_BYTES
        starts = (pinned, pinned + CHUNK_BYTES)
        self._buffers = [memoryview(buffer_type.from_address(start)) for start in starts]
        self._sent = [get(c_void_p, "cuEventCreate", Enum.EVENT_DISABLE_TIMING) for _ in starts]
        self.stream = get(c_void_p, "cuStreamCreate", Enum.STREAM_NON_BLOCKING)

    def upload(self, chunks: Iterator[Chunk]) -> None:
        stream = self.stream
        for turn, (array, host, rows) in enumerate(chunks):
            part = array[rows]
            buffer = self._buffers[turn % 2]
            sent = self._sent[turn % 2]
            if turn >= 2:  # the buffer's previous chunk must have left
                call("cuEventSynchronize", sent)
            np.copyto(np.ndarray(part.shape, part.dtype, buffer), host[rows], casting="unsafe")
            call_holding_gil("cuMemcpyHtoDAsync_v2", part.address, buffer.obj, part.nbytes, stream)
            call_holding_gil("cuEventRecord", sent, stream)

    def download(self, chunks: Iterator[Chunk]) -> None:
        stream = self.stream
        buffer = self._buffers[0]
        for array, host, rows in chunks:
            part = array[rows]
            call_holding_gil("cuMemcpyDtoHAsync_v2", buffer.obj, part.address, part.nbytes, stream)
            call("cuStreamSynchronize", stream)
            np.copyto(host[rows], np.ndarray(part.shape, part.dtype, buffer))


Direction = Callable[[Worker, Iterator[Chunk]], None]  # `Worker.upload` or `Worker.download`


class Stager:
    """The workers of one GPU."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._bytes_moved = 0
        self._workers: list[Worker] = []
        self._threads = ThreadPoolExecutor(_MAX_WORKERS, "transfer")
        # One transfer at a time owns the workers.
        self._queue = ThreadPoolExecutor(1, "transfer-queue")

    def workers_for(self, size: int) -> int:
        """How many should share a transfer of `size` bytes; 0 if it is better left to the driver.

        It also counts the bytes as moved.
        """
        self._bytes_moved += size
        workers = min(
            self._bytes_moved // _BYTES_PER_NEW_WORKER,
            max(size // _BYTES_PER_NEW_WORKER, len(self._workers) + 1, 2),
            size // MIN_BYTES_PER_WORKER,
            _MAX_WORKERS,
            os.cpu_count() or 1,
        )
        return workers if workers > 1 else 0

    def start(self, direction: Direction, copies: Sequence[Copy], workers: int) -> Future[None]:
        # The workers share one iterator, from which each takes its next chunk.
        remaining = iter(split_into_chunks(copies, workers))
        return self._queue.submit(self._transfer, direction, remaining, workers)

    def _transfer(self, direction: Direction, chunks: Iterator[Chunk], workers: int) -> None:
        def work(worker: Worker) -> None:
            with self._card:
                direction(worker, chunks)

        jobs = []
        with self._card:
            try:
                for index in range(workers):
                    if index == len(self._workers):  # the others copy while its buffers are pinned
                        self._workers.append(Worker())
                    jobs.append(self._threads.submit(work, self._workers[index]))
            finally:
                wait(jobs)
                for worker in self._workers[:workers]:
                    call("cuStreamSynchronize", worker.stream)
        for job in jobs:
            job.result()


def split_into_chunks(copies: Sequence[Copy], workers: int) -> list[Chunk]:
    """As few chunks, and as equal, as will keep every worker busy to the end."""
    total_bytes = sum(array.nbytes for array, _ in copies)
    rounds = max(math.ceil(total_bytes / (workers * CHUNK_BYTES)), 1)
    ideal_bytes = total_bytes / (workers * rounds)
    chunks: list[Chunk] = []
    for array, host in copies:
        if not array.nbytes:
            continue
        count = max(round(array.nbytes / ideal_bytes), 1)
        rows_per_buffer = CHUNK_BYTES * len(array) // array.nbytes
        rows = min(math.ceil(len(array) / count), rows_per_buffer)
        chunks += [(array, host, slice(row, row + rows)) for row in range(0, len(array), rows)]
    return chunks


def can_split(array: DeviceArray) -> bool:
    """Whether it has rows, each of which fits in a chunk."""
    return bool(array.shape) and array.nbytes <= len(array) * CHUNK_BYTES


@functools.cache
def stager(card: Card) -> Stager:
    return Stager(card)
