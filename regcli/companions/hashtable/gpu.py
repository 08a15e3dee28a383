"""Slot reservation and the hash table on a device that runs Triton kernels."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from regcli.backends import tensors
from regcli.companions.hashtable.inputs import Geometry, like, on_host
from regcli_kernels.runtime.device import Argument, Constant, DeviceArray, KernelDevice

BLOCKS = {"reserve": 256, "insert": 256, "find": 128, "renumber": 1024}  # rows per program
WARPS = 4
# Each inserted row gets a serial number for its slot's tag. They are renumbered when they run out.
FIRST_SERIAL = 2
SERIALS = 1 << 39


class Transfer:
    """Moves arrays to and from a device.

    Given a CUDA `tensor`, it works in torch's current stream on that tensor's GPU. Torch then owns
    the memory, and tensors that are already there are not copied.
    """

    def __init__(self, device: KernelDevice, tensor: Any = None) -> None:
        self.device = device if tensor is None else tensors.gpu_of(tensor)
        self._tensor = tensor

    def send(self, values: Any) -> DeviceArray:
        if self._tensor is not None:
            return tensors.view(like(self._tensor, values).contiguous())
        values = on_host(values)
        return self.device.upload(values.view(np.uint8) if values.dtype == bool else values)

    def empty(self, rows: int, dtype: str) -> DeviceArray:
        if self._tensor is not None:
            torch_type = getattr(sys.modules["torch"], dtype)
            return tensors.view(self._tensor.new_empty(rows, dtype=torch_type))
        return self.device.empty(rows, "uint8" if dtype == "bool" else dtype)

    def receive(self, array: DeviceArray) -> Any:
        if self._tensor is not None:
            return array.owner
        values = self.device.download(array)
        return values.view(bool) if values.dtype == np.uint8 else values


def unsigned(array: DeviceArray) -> DeviceArray:
    return DeviceArray(array.address, array.shape, f"u{array.dtype.itemsize}", array.owner)


def _launch(
    device: KernelDevice, kernel: str, rows: int, *arguments: Argument, **constants: Constant
) -> None:
    block = BLOCKS[kernel]
    programs = -(-rows // block)
    name = f"hashtable.{kernel}"
    device.launch(name, programs, *arguments, warps=WARPS, **constants, BLOCK=block)


def _bounds(geometry: Geometry) -> tuple[Argument, ...]:
    """The last bucket, the bucket size and the last probe, which all fit in 32 bits."""
    last_bucket = np.int32(geometry.capacity - 1)
    last_probe = np.int32(geometry.max_probes - 1)
    return last_bucket, np.int32(geometry.bucket_size), last_probe


def reserve(
    device: KernelDevice,
    geometry: Geometry,
    occ: DeviceArray,
    start: DeviceArray,
    step: DeviceArray,
    active: DeviceArray | None,
    bucket: DeviceArray,
    slot: DeviceArray,
    inserted: DeviceArray,
) -> bool:
    """Update `occ`, wait, and tell whether all active requests were valid.

    An invalid request changes nothing.
    """
    flags = device.zeros(2, np.int32)
    mask = inserted if active is None else active  # without MASKED, the kernel does not read it
    arguments = (occ, start, step, mask, len(start), *_bounds(geometry))
    out = (bucket, slot, inserted, flags)
    _launch(device, "reserve", len(start), *arguments, *out, MASKED=active is not None)
    any_invalid = device.download(flags)[0]
    return not any_invalid


class GpuTable:
    """Slots of an unsigned key and a tag.

    Each method takes the device, because the caller's stream can change between calls. The
    constructor, `insert` and `find` wait for the GPU, so any stream may use or free the table next.
    """

    def __init__(self, device: KernelDevice, geometry: Geometry) -> None:
        self._geometry = geometry
        self._slots = device.empty((geometry.slots, 2), np.int64)
        self.clear(device)
        device.download(self._slots[:1])  # waits

    def clear(self, device: KernelDevice) -> None:
        device.fill_bytes(self._slots, 0)
        self._serial = FIRST_SERIAL

    def insert(
        self,
        device: KernelDevice,
        keys: DeviceArray,
        active: DeviceArray | None,
        index: DeviceArray,
        inserted: DeviceArray,
        unique: DeviceArray,
    ) -> tuple[int, int]:
        """The numbers of new keys and of failed rows."""
        if self._serial + len(keys) > SERIALS:
            _launch(device, "renumber", self._geometry.slots, self._slots, self._geometry.slots)
            self._serial = FIRST_SERIAL
        totals = device.zeros(2, np.int64)
        device.fill_bytes(inserted, 1)
        device.fill_bytes(unique, 1)
        mask = inserted if active is None else active  # without MASKED, the kernel does not read it
        arguments = (*self._arguments(keys), mask, index, inserted, unique, totals)
        _launch(device, "insert", len(keys), *arguments, MASKED=active is not None)
        self._serial += len(keys)
        new, failed = device.download(totals).tolist()
        return new, failed

    def find(
        self, device: KernelDevice, keys: DeviceArray, out: DeviceArray, probes: bool = False
    ) -> None:
        """Fill `out` with each key's index or, with `probes`, its probe length."""
        _launch(device, "find", len(keys), *self._arguments(keys), out, probes)
        device.download(out[:1])  # waits

    def _arguments(self, keys: DeviceArray) -> tuple[Argument, ...]:
        geometry = self._geometry
        return self._slots, *_bounds(geometry), geometry.salt, self._serial, keys, len(keys)
