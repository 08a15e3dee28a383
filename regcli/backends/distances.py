"""Many distances in a backend's memory, and their exact order statistics."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from regcli.backends.threads import in_parallel
from regcli.core.arrays import Array, blocks
from regcli_kernels.runtime.device import DeviceArray, KernelDevice

_DIGIT_BITS = 4
_DIGITS = 1 << _DIGIT_BITS
_BLOCK = 512
_FEW = 100_000  # it is quicker to download and sort this many than to ask the device repeatedly


class Totals(NamedTuple):
    known: int  # the distances that are not NaN
    sum: float
    squares: float
    largest: float

    @classmethod
    def of(cls, parts: ArrayLike) -> Totals:
        known, sums, squares, largest = np.transpose(parts)
        return cls(int(known.sum()), float(sums.sum()), float(squares.sum()), float(largest.max()))

    @property
    def mean(self) -> float:
        return self.sum / self.known

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.known)


class Distances(ABC):
    """Finite and not negative, or NaN where there is none. They are float32 or float64."""

    dtype: np.dtype[Any]

    @property
    @abstractmethod
    def host(self) -> Array:
        """All of them, in their own order."""

    @property
    @abstractmethod
    def totals(self) -> Totals: ...

    @abstractmethod
    def count_below(self, edges: Array) -> Array:
        """How many distances are less than each of the `edges`, which must be of `dtype`."""

    def at_ranks(self, ranks: Array) -> Array:
        """In float64. This is radix selection: a positive float sorts as its bits do."""
        word = np.dtype(f"u{self.dtype.itemsize}")
        infinity = np.array(np.inf, self.dtype).view(word)
        bits = np.zeros((len(ranks), 1), word)
        for shift in reversed(range(0, 8 * word.itemsize, _DIGIT_BITS)):
            steps = np.arange(_DIGITS, dtype=word) << word.type(shift)
            tried = np.minimum(bits + steps, infinity)
            counts = self.count_below(tried.view(self.dtype).ravel()).reshape(tried.shape)
            digits = (counts <= ranks[:, None]).sum(axis=1, keepdims=True) - 1
            bits = np.take_along_axis(tried, digits, axis=1)
        return bits.view(self.dtype).ravel().astype(np.float64)


class HostDistances(Distances):
    """`values` is multiplied by `unit` in place. Pieces of a copy are sorted side by side."""

    def __init__(self, values: Array, unit: float = 1.0) -> None:
        self.dtype = values.dtype
        if unit != 1:
            values *= values.dtype.type(unit)
        self._values = values

    @property
    def host(self) -> Array:
        return self._values

    @property
    def totals(self) -> Totals:
        return self._sorted[1]

    def count_below(self, edges: Array) -> Array:
        return np.sum([piece.searchsorted(edges) for piece in self._sorted[0]], axis=0)

    def at_ranks(self, ranks: Array) -> Array:
        first, *others = self._sorted[0]
        return super().at_ranks(ranks) if others else first[ranks].astype(np.float64)

    @cached_property
    def _sorted(self) -> tuple[tuple[Array, ...], Totals]:
        def sort(rows: slice) -> tuple[Array, tuple[float, ...]]:
            # NumPy sorts integers the faster, and the bits of any NaN lie above those of infinity.
            bits = np.sort(self._values[rows].view(f"u{self.dtype.itemsize}"))
            known = bits.searchsorted(np.array(np.inf, self.dtype).view(bits.dtype))
            piece = bits[:known].view(self.dtype)
            wide = piece.astype(np.float64, copy=False)
            return piece, (len(piece), wide.sum(), np.einsum("i,i", wide, wide), wide[-1:].sum())

        count = len(self._values)
        found = in_parallel(sort, blocks(count, max(1 << 17, count // 16)))
        pieces, totals = zip(*found, strict=True)
        return pieces, Totals.of(totals)


class DeviceDistances(Distances):
    """`values` is multiplied by `unit` in place. Use it while the device is open."""

    def __init__(self, device: KernelDevice, values: DeviceArray, unit: float = 1.0) -> None:
        self.dtype = values.dtype
        self._device, self._values = device, values
        self._parts = min(math.ceil(len(values) / _BLOCK), 4 * device.multiprocessors)
        self._partials = device.empty((self._parts, len(Totals._fields)), np.float64)
        arguments = values, len(values), float(unit), self._partials
        device.launch("distances.totals", self._parts, *arguments, BLOCK=_BLOCK)

    @cached_property
    def host(self) -> Array:
        return self._device.download(self._values)

    @cached_property
    def totals(self) -> Totals:
        return Totals.of(self._device.download(self._partials))

    def count_below(self, edges: Array) -> Array:
        device, groups = self._device, math.ceil(len(edges) / _DIGITS)
        counts = device.zeros(groups * _DIGITS, np.int64)
        filled = device.upload(np.resize(edges, len(counts)), self.dtype)
        arguments = self._values, len(self._values), filled, np.int32(groups), counts
        programs = groups * self._parts
        device.launch("distances.below", programs, *arguments, EDGES=_DIGITS, BLOCK=_BLOCK)
        return device.download(counts)[: len(edges)]


def from_device(
    device: KernelDevice,
    values: DeviceArray,
    unit: float = 1.0,
    download: Callable[[DeviceArray], Array] | None = None,
) -> Distances:
    """A short array comes to the host, by `download` if it is given. A long one stays."""
    if len(values) > _FEW:
        return DeviceDistances(device, values, unit)
    return HostDistances((download or device.download)(values), unit)
