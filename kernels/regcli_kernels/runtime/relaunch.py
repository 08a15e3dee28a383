"""A launch that is repeated on other arrays, for kernels so short that the host sets their pace."""

from __future__ import annotations

from regcli_kernels.runtime.card import Card
from regcli_kernels.runtime.device import Variant
from regcli_kernels.runtime.driver import GpuError


class Relaunch:
    """Skips the work of `KernelDevice.launch`: typing the arguments, look-up, context switch."""

    def __init__(self, card: Card, variant: Variant, programs: int, *last: object) -> None:
        """`last` are the kernel's last arguments, which stay the same."""
        with card:
            self._function = card.function(variant, lambda _: None)
        self.card = card
        self.programs = programs
        self._last = last

    def __call__(self, current: bool, stream: int, *values: object) -> None:
        """`current` says that the card is this thread's current device. Arrays are addresses."""
        description = self._function.describe(self.programs, stream, values + self._last)
        if current:
            try:
                return self._function.launch(description)
            except GpuError:  # a thread that has not used CUDA yet has no context
                pass
        with self.card:
            return self._function.launch(description)
