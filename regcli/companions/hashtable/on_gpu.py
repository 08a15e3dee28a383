"""Reservation and the table on a device that runs Triton kernels. Arrays are the device's own."""

from __future__ import annotations

import numpy as np

from regcli.companions.hashtable.geometry import Geometry
from regcli_kernels.runtime.device import Argument, Constant, DeviceArray, KernelDevice

TILES = {
    "reserve": (256, 4),
    "insert": (256, 4),
    "find": (128, 4),
    "renumber": (1024, 4),
}  # rows and warps
SERIALS = 1 << 39  # that a tag can hold


def _launch(
    device: KernelDevice, kernel: str, rows: int, *arguments: Argument, **constants: Constant
) -> None:
    block, warps = TILES[kernel]
    device.launch(
        f"hashtable.{kernel}", -(-rows // block), *arguments, warps=warps, **constants, BLOCK=block
    )


def _bounds(shape: Geometry) -> tuple[Argument, ...]:
    return np.int32(shape.capacity - 1), np.int32(shape.width), np.int32(shape.limit - 1)


def reserve(
    device: KernelDevice, shape: Geometry, occ: DeviceArray, start: DeviceArray, step: DeviceArray,
    active: DeviceArray | None, bucket: DeviceArray, slot: DeviceArray, inserted: DeviceArray,
) -> bool:  # fmt: skip
    """Update `occ`, wait, and tell whether every active request was valid. Invalid ones touch nothing."""
    flags, masked = device.zeros(2, np.int32), active is not None
    requests = start, step, inserted if active is None else active, len(start)
    _launch(
        device,
        "reserve",
        len(start),
        occ,
        *requests,
        *_bounds(shape),
        bucket,
        slot,
        inserted,
        flags,
        MASKED=masked,
    )
    return not device.download(flags)[0]


class GpuTable:
    """Each call takes the device afresh, since the caller's stream can change. Keys are unsigned."""

    def __init__(self, device: KernelDevice, shape: Geometry) -> None:
        self._shape, self._slots = shape, device.empty((shape.slots, 2), np.int64)
        self.clear(device)
        device.download(self._slots[:1])  # which waits, so that any stream may come next

    def clear(self, device: KernelDevice) -> None:
        device.fill_bytes(self._slots, 0)
        self._serial = 2

    def _arguments(self, keys: DeviceArray) -> tuple[Argument, ...]:
        return self._slots, *_bounds(self._shape), self._shape.salt, self._serial, keys, len(keys)

    def insert(
        self, device: KernelDevice, keys: DeviceArray, active: DeviceArray | None, index: DeviceArray,
        inserted: DeviceArray, unique: DeviceArray,
    ) -> tuple[int, int]:  # fmt: skip
        """Wait, and return the numbers of new keys and of failed rows."""
        if self._serial + len(keys) > SERIALS:
            _launch(device, "renumber", self._shape.slots, self._slots, self._shape.slots)
            self._serial = 2
        totals, mask = device.zeros(2, np.int64), inserted if active is None else active
        for flags in (inserted, unique):
            device.fill_bytes(flags, 1)
        out = index, inserted, unique, totals
        _launch(
            device,
            "insert",
            len(keys),
            *self._arguments(keys),
            mask,
            *out,
            MASKED=active is not None,
        )
        self._serial += len(keys)
        new, failed = device.download(totals).tolist()
        return new, failed

    def find(
        self, device: KernelDevice, keys: DeviceArray, out: DeviceArray, probes: bool = False
    ) -> None:
        """Waits too, so that the table can be changed or freed in another stream."""
        _launch(device, "find", len(keys), *self._arguments(keys), out, probes)
        device.download(out[:1])
