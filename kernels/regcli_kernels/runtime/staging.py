"""Large transfers. Threads copy chunks to or from pinned buffers while other chunks cross the bus.

The driver stages ordinary memory on one thread, which is several times slower than the bus, however many threads ask.
Pinning the caller's own array and releasing it takes twice as long as sending it.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regcli_kernels.runtime.card import Card
from regcli_kernels.runtime.device import DeviceArray
from regcli_kernels.runtime.driver import Enum, address_of, call, call_briefly, failure, get

# Each chunk costs its thread a wait for Python's lock, so small ones are slow. Uneven ones are no faster.
CHUNK_BYTES, LEAST_BYTES = 5 << 20, 3 << 19
# Pinning a lane's buffers takes 5 ms, so a process gets another lane only for so many bytes that it has moved.
_BYTES_TO_EARN_A_LANE, _MOST_LANES = 32 << 20, 15
# Loading the compiled lane takes longer than one upload, so it is for processes that have moved this much before.
_BYTES_TO_EARN_MACHINE_CODE = 512 << 20
PIECE_BYTES = 2 << 20

Copy = tuple[DeviceArray, NDArray[Any]]
Chunk = tuple[DeviceArray, NDArray[Any], slice]


class Lane:
    """One thread's stream, and two pinned buffers that it uses in turn."""

    def __init__(self) -> None:
        address = get(c_void_p, "cuMemHostAlloc", 2 * CHUNK_BYTES, 0)
        self._buffers = [
            memoryview((ctypes.c_char * CHUNK_BYTES).from_address(address + k))
            for k in (0, CHUNK_BYTES)
        ]
        self._sent = [
            get(c_void_p, "cuEventCreate", Enum.EVENT_DISABLE_TIMING) for _ in self._buffers
        ]
        self._addresses = np.array([address, address + CHUNK_BYTES]), np.array(self._sent)
        self.stream = get(c_void_p, "cuStreamCreate", Enum.STREAM_NON_BLOCKING)

    def send(self, chunks: Iterator[Chunk]) -> None:
        for turn, (whole, host, rows) in enumerate(chunks):
            array, buffer, sent = whole[rows], self._buffers[turn % 2], self._sent[turn % 2]
            if turn >= 2:
                call("cuEventSynchronize", sent)
            np.copyto(np.ndarray(array.shape, array.dtype, buffer), host[rows], casting="unsafe")
            call_briefly(
                "cuMemcpyHtoDAsync_v2", array.address, buffer.obj, array.nbytes, self.stream
            )
            call_briefly("cuEventRecord", sent, self.stream)

    def send_compiled(self, pieces: NDArray[np.int64], shared: NDArray[np.int64]) -> None:
        """The same for arrays that need no conversion."""
        from regcli_kernels.runtime import upload

        upload.send(pieces, shared, *self._addresses, self.stream, _functions())
        if status := int(shared[upload.STATUS]):
            raise failure("an upload", status)

    def fetch(self, chunks: Iterator[Chunk]) -> None:
        for whole, host, rows in chunks:
            array = whole[rows]
            call_briefly(
                "cuMemcpyDtoHAsync_v2",
                self._buffers[0].obj,
                array.address,
                array.nbytes,
                self.stream,
            )
            call("cuStreamSynchronize", self.stream)
            np.copyto(host[rows], np.ndarray(array.shape, array.dtype, self._buffers[0]))


class Stager:
    def __init__(self, card: Card) -> None:
        self._card, self._moved = card, 0
        self._lanes: list[Lane] = []
        self._workers = ThreadPoolExecutor(_MOST_LANES, "transfer")
        self._queue = ThreadPoolExecutor(
            1, "transfer-queue"
        )  # one transfer at a time owns the lanes

    def lanes_for(self, size: int) -> int:
        """Counts a transfer of `size` bytes. With no lanes, it is better left to the driver."""
        self._moved += size
        lanes = min(
            self._moved // _BYTES_TO_EARN_A_LANE,
            size // LEAST_BYTES,
            _MOST_LANES,
            os.cpu_count() or 1,
        )
        return lanes if lanes > 1 else 0

    def send(self, copies: Sequence[Copy], lanes: int) -> Future[None]:
        plain = all(
            host.flags.c_contiguous and (host.dtype, host.shape) == (a.dtype, a.shape)
            for a, host in copies
        )
        earned = (
            self._moved - sum(array.nbytes for array, _ in copies) >= _BYTES_TO_EARN_MACHINE_CODE
        )
        if plain and earned and has_compiled_lane():
            return self._queue.submit(self._send_compiled, copies, lanes)
        return self._queue.submit(self._move, lanes, Lane.send, iter(chunks(copies, lanes)))

    def fetch(self, copies: Sequence[Copy], lanes: int) -> Future[None]:
        return self._queue.submit(self._move, lanes, Lane.fetch, iter(chunks(copies, lanes)))

    def _send_compiled(self, copies: Sequence[Copy], lanes: int) -> None:
        """Holds on to the arrays, of which the lanes have only the addresses."""
        self._move(lanes, Lane.send_compiled, pieces(copies, lanes), np.zeros(2, np.int64))

    def _move(self, lanes: int, way: Callable[..., None], *shared: object) -> None:
        def work(lane: Lane) -> None:
            with self._card:
                way(lane, *shared)

        jobs = []
        with self._card:
            try:
                for k in range(lanes):
                    if k == len(self._lanes):  # those before it are already at work
                        self._lanes.append(Lane())
                    jobs.append(self._workers.submit(work, self._lanes[k]))
            finally:
                wait(jobs)
                for lane in self._lanes[:lanes]:
                    call("cuStreamSynchronize", lane.stream)
        for job in jobs:
            job.result()


def chunks(copies: Sequence[Copy], lanes: int) -> list[Chunk]:
    """As few and as equal as will keep every lane busy to the end."""
    sizes, parts = [array.nbytes for array, _ in copies], []
    size = sum(sizes) / (lanes * max(-(-sum(sizes) // (lanes * CHUNK_BYTES)), 1))
    for (array, host), nbytes in zip(copies, sizes, strict=True):
        if nbytes:
            rows = min(
                -(-len(array) // max(round(nbytes / size), 1)), CHUNK_BYTES * len(array) // nbytes
            )
            parts += [
                (array, host, slice(first, first + rows)) for first in range(0, len(array), rows)
            ]
    return parts


def pieces(copies: Sequence[Copy], lanes: int) -> NDArray[np.int64]:
    """KernelDevice address, host address and size of each."""
    size = min(
        (sum(array.nbytes for array, _ in copies) // (2 * lanes) | 0xFFF) + 1, PIECE_BYTES
    )  # whole pages
    wholes = [(array.address, host.ctypes.data, array.nbytes) for array, host in copies]
    cut = [
        (to + at, host + at, min(size, end - at))
        for to, host, end in wholes
        for at in range(0, end, size)
    ]
    return np.array(cut, np.int64)


@functools.cache
def has_compiled_lane() -> bool:
    """Loads it, or compiles it. The GPU must work even where Numba does not."""
    try:
        from regcli_kernels.runtime import upload

        none = np.zeros(2, np.int64)
        upload.send(np.empty((0, 3), np.int64), none, none, none, 0, none)
    except Exception:
        return False
    return True


@functools.cache
def _functions() -> NDArray[np.int64]:
    names = "cuEventSynchronize", "cuMemcpyHtoDAsync_v2", "cuEventRecord"
    return np.array(
        [ctypes.cast(ctypes.memmove, c_void_p).value, *map(address_of, names)], np.int64
    )


def fits(array: DeviceArray) -> bool:
    """Whether it can be cut into chunks of whole rows."""
    return bool(array.shape) and array.nbytes <= len(array) * CHUNK_BYTES


@functools.cache
def stager(card: Card) -> Stager:
    return Stager(card)
