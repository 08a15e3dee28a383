"""A job on host arrays: their values checked, their precision set, and the work done on the CPU or a device."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from regcli.backends import device as choice
from regcli.backends import tensors
from regcli.companions.qkan import on_cpu, on_device
from regcli.companions.qkan.circuit import Circuit, Gradients, check_arccos, describe, precision
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener
from regcli_kernels.runtime.device import DeviceArray, KernelDevice

R = TypeVar("R")
LARGE = (
    60_000_000  # outputs times rounds, for which NumPy needs about as long as CUDA does to start
)


def bfloat16_bits(values: Array) -> Array:
    """Of finite float32 values, rounded to the nearest and ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def numbers(role: str, value: Any, kind: str) -> Array:
    """Finite, contiguous and in the precision `kind`. NumPy has no bfloat16, so float32 holds those values."""
    given = tensors.to_host(value, role)
    if given.dtype.names:
        raise InputError(f"{role}: expected real numbers, and got records; save a plain array")
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.asarray(given, np.float64 if kind == "float64" else np.float32, order="C")
        if kind == "bfloat16":
            array = np.where(np.isfinite(array), from_bfloat16(bfloat16_bits(array)), array)
    if not (finite := np.isfinite(array)).all():
        at = tuple(np.argwhere(~finite)[0].tolist())
        raise InputError(
            f"{role}: expected numbers that are finite in {kind}, and got {given[at]} at {at}; replace it"
        )
    return array


def _check_memory(circuit: Circuit, itemsize: int) -> None:
    """A small file can ask for a huge y, and the system would end the process without a word."""
    size = math.prod(circuit.shape) * itemsize
    if hasattr(os, "sysconf") and size > (
        held := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ):
        raise InputError(
            f"y: the shape {circuit.shape} needs {size / 1e9:,.1f} GB, and this machine has {held / 1e9:,.1f} GB; "
            "use fewer samples or outputs"
        )


@dataclass(frozen=True)
class Job:
    circuit: Circuit
    kind: str
    arrays: list[Array]  # x, theta and perhaps w and b

    @classmethod
    def of(
        cls,
        x: Any,
        theta: Any,
        w: Any,
        b: Any,
        ansatz: str,
        fast: bool,
        outputs: int | None,
        dtype: Any,
    ) -> Self:
        kind = precision(dtype, x.dtype if hasattr(x, "dtype") else np.float64)
        given = {"x": x, "theta": theta} | {
            role: value for role, value in (("w", w), ("b", b)) if value is not None
        }
        arrays = {role: numbers(role, value, kind) for role, value in given.items()}
        circuit = describe(
            ansatz, bool(fast), outputs, **{role: array.shape for role, array in arrays.items()}
        )
        _check_memory(circuit, arrays["x"].itemsize)
        check_arccos(circuit, arrays["x"], arrays.get("w"), arrays.get("b"))
        return cls(circuit, kind, list(arrays.values()))

    def upstream(self, gy: Any) -> Array:
        """The checked gradient by y; ones if there is none."""
        if gy is None:
            return np.broadcast_to(self.arrays[0].dtype.type(1), self.circuit.shape)
        array = numbers("gy", gy, self.kind)
        if array.shape != self.circuit.shape:
            raise InputError(
                f"gy: expected the shape of y, {self.circuit.shape}, and got {array.shape}; reshape it"
            )
        return array

    def run(
        self,
        work: Callable[[KernelDevice | None], R],
        device: str | None,
        tell: Listener,
        warn: Listener,
    ) -> R:
        """Call `work` with the device that suits, or with None for the CPU."""
        batch, outputs, inputs = self.circuit.shape
        request = choice.Request.parse(Options(device=device).device)
        large = batch * outputs * inputs * self.circuit.rounds >= LARGE
        return choice.run(lambda place: work(place.gpu), request, large, tell, warn)

    def forward(self, device: KernelDevice | None) -> Array:
        if device is None:
            y = on_cpu.forward(self.circuit, *self.arrays)
            return from_bfloat16(bfloat16_bits(y)) if self.kind == "bfloat16" else y
        arrays = [self._upload(device, array) for array in self.arrays]
        out = device.empty(self.circuit.shape, arrays[0].dtype)
        on_device.forward(device, self.circuit, arrays, out)()
        return (
            from_bfloat16(device.download(out)) if self.kind == "bfloat16" else device.download(out)
        )

    def backward(self, device: KernelDevice | None, gy: Array) -> Gradients:
        if device is None:
            return Gradients(*on_cpu.backward(self.circuit, gy, *self.arrays))
        upstream, *arrays = (self._upload(device, array) for array in (gy, *self.arrays))
        found = [device.empty(array.shape, array.dtype) for array in self.arrays]
        scratch = device.empty(
            on_device.scratch_size(device, self.circuit, self.kind == "float64"), gy.dtype
        )
        for launch in on_device.backward(device, self.circuit, arrays, upstream, found, scratch):
            launch()
        return Gradients(*map(device.download, found))

    def _upload(self, device: KernelDevice, array: Array) -> DeviceArray:
        return device.upload(bfloat16_bits(array) if self.kind == "bfloat16" else array)
