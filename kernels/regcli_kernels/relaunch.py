"""A launch that is repeated on other arrays, for kernels so short that the host's share decides their speed."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import c_uint64, c_void_p

from regcli_kernels import driver
from regcli_kernels.card import Card
from regcli_kernels.device import Variant


class Relaunch:
    """The kernel's arguments are addresses, given at each call, and then `scalars`, which stay.

    It spares what `Device.launch` repeats: the look-up, ctypes' conversion of arguments and the switch of context.
    """

    def __init__(self, card: Card, variant: Variant, programs: int, scalars: Sequence[object]) -> None:
        with card:
            function = card.function(variant, lambda _: None)
        addresses, count = len(variant.types) - len(scalars), len(function._slots)
        self.card, self._lock = card, threading.Lock()
        self._slots, self._stream = (c_uint64 * count)(), c_void_p()
        function._pack(self._slots, 0, *[0] * addresses, *scalars)
        self._pack = struct.Struct(f"<{addresses}Q").pack_into
        pointers = (c_void_p * count)(*(ctypes.addressof(self._slots) + 8 * i for i in range(count)))
        self._arguments = (c_void_p(function._handle), programs, 1, 1, *function._block, self._stream, pointers, None)
        self._unconverted = driver._library()["cuLaunchKernel"]  # indexing gives a function without a prototype

    def __call__(self, current: bool, stream: int, *addresses: int) -> None:
        """`current` says that the card is the calling thread's current device."""
        with self._lock:
            self._pack(self._slots, 0, *addresses)
            self._stream.value = stream
            # A thread that has not used CUDA yet has no context, and its launch is refused.
            if not current or self._unconverted(*self._arguments):
                with self.card:
                    driver.call("cuLaunchKernel", *self._arguments)
