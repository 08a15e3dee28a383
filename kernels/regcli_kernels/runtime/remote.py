"""One process's GPU, lent to others: each `Borrowed` device is a stream of the `Lender`'s.

Python runs one search at a time, so filling a card takes several processes. With a context each
they would take turns on the card. Streams of one context run side by side.

A borrower queues its commands, and sends them when it needs an answer. Each message gets one reply:
the results of its last command, or the error of any.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regcli_kernels.runtime.device import (
    Argument,
    Block,
    Copy,
    DeviceArray,
    KernelDevice,
    LendableDevice,
    Variant,
    finished,
    packing_of,
    values_of,
)

Command = tuple[Any, ...]  # a code, and its arguments
Reply = Callable[[], Any]  # gives None while the device is still at work

_LAUNCH, _FILL, _WRITE, _DECLARE, _READ, _RESERVE = range(6)
_SLAB_BYTES = 32 << 20
_LEAST_BLOCK_BYTES = 512


class Borrowed(KernelDevice):
    """`ask` sends commands to the lender, and returns its reply.

    Blocks are cut from slabs and reused by size, and go back only when the loan ends.
    """

    def __init__(
        self, ask: Callable[[list[Command]], Any], name: str, multiprocessors: int
    ) -> None:
        self.name, self.multiprocessors = name, multiprocessors
        self._ask = ask
        self._queued: list[Command] = []
        self._kernels: dict[Variant, tuple[int, Callable[..., bytes]]] = {}
        self._free_lists: dict[int, list[int]] = {}
        self._slab = self._slab_end = 0

    def fill_bytes(self, array: DeviceArray, byte: int) -> None:
        self._queued.append((_FILL, array.address, array.nbytes, byte))

    def write(self, copies: Sequence[Copy]) -> Future[None]:
        for array, host in copies:
            self._queued.append((_WRITE, array.address, np.asarray(host, array.dtype).tobytes()))
        return finished()

    def download(self, array: DeviceArray) -> NDArray[Any]:
        return self.download_all([array])[0]

    def download_all(self, arrays: Sequence[DeviceArray]) -> list[NDArray[Any]]:
        spans = [(array.address, array.nbytes) for array in arrays]
        return [
            np.ndarray(array.shape, array.dtype, content).copy()
            for array, content in zip(arrays, self._finish(_READ, spans), strict=True)
        ]

    def bind_variant(
        self, variant: Variant, programs: int, arguments: Sequence[Argument]
    ) -> Callable[[], None]:
        if variant not in self._kernels:
            self._kernels[variant] = self._finish(_DECLARE, variant), packing_of(variant).pack
        number, pack = self._kernels[variant]
        command = _LAUNCH, number, programs, pack(*values_of(arguments))
        return functools.partial(self._queue, command, arguments)

    def _queue(self, command: Command, _owners: object) -> None:
        self._queued.append(command)

    def _allocate(self, size: int) -> tuple[int, object]:
        size = max(1 << (size - 1).bit_length(), _LEAST_BLOCK_BYTES)
        free_list = self._free_lists.setdefault(size, [])
        if free_list:
            address = free_list.pop()
        else:
            if self._slab + size > self._slab_end:
                self._slab = self._finish(_RESERVE, max(size, _SLAB_BYTES))
                self._slab_end = self._slab + max(size, _SLAB_BYTES)
            address = self._slab
            self._slab += size
        return address, Block(address, free_list.append)

    def _finish(self, *command: Any) -> Any:
        commands, self._queued = self._queued, []
        return self._ask([*commands, command])


class Lender:
    """Carries out one borrower's commands on a device that has nothing else to do."""

    def __init__(self, device: LendableDevice) -> None:
        self._device = device
        self._launchers: list[Callable[[int, bytes], None]] = []
        self._slabs: list[DeviceArray] = []

    def begin(self, commands: list[Command]) -> Reply:
        """Queues the commands, and waits for none."""
        device = self._device
        *earlier, (code, subject) = commands
        with device:
            for command in earlier:
                if command[0] == _LAUNCH:
                    self._launchers[command[1]](command[2], command[3])
                elif command[0] == _FILL:
                    device.fill_bytes(_span(command[1], command[2]), command[3])
                else:
                    device.write_bytes(command[1], command[2])
            if code == _READ:
                return device.begin_reading(subject)
            if code == _DECLARE:
                self._launchers.append(device.launcher(subject))
                return lambda: len(self._launchers) - 1
            self._slabs.append(device.empty(subject, np.uint8))
            return lambda: self._slabs[-1].address

    def close(self) -> None:
        self._slabs.clear()
        self._device.close()


def _span(address: int, size: int) -> DeviceArray:
    return DeviceArray(address, (size,), np.uint8, None)
