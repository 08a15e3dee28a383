"""Paired rows in Triton kernels.

The state stays on the device, and steps are queued until a result is asked for.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence

import numpy as np

from regcli.backends.paired.base import (
    Data,
    PairBackend,
    Pairs,
    State,
    Tally,
    add_tallies,
    evenly_spaced,
)
from regcli.core.arrays import Array, blocks, working_type
from regcli.core.errors import InputError
from regcli.core.losses import Loss
from regcli.core.procrustes import Model
from regcli_kernels import layout
from regcli_kernels.runtime.device import Argument, Constant, DeviceArray, KernelDevice

Launch = Callable[[], None]

# The size of a program of the IRLS pass; float32 doubles both numbers. One such program fills a
# multiprocessor's registers, which leaves the refit few partial sums to add.
BLOCK = 512
WARPS = 8
# With this many rows, float32 rounding averages out far below the stopping tolerance.
SINGLE_FROM_ROWS = 1 << 18

# A pass over this many rows outlasts the host's work on the next launch. So if they are on the
# device already, each launch goes out at once and the rest of that work is hidden.
_EAGER_ROWS = 1 << 20

_SMALL_BLOCK = 256  # of the other kernels
_RESIDUALS_AT_ONCE = 1 << 22
_SURELY_FITS = 256 << 20  # below this many bytes, the driver is not asked how much memory is free


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def gather(device: KernelDevice, array: Data, rows: Array | slice) -> Array:
    """Rows of a host or device array, on the host."""
    if isinstance(array, np.ndarray):
        if isinstance(rows, slice) or not array.flags.c_contiguous:
            return array[rows]
        return array.take(rows, axis=0)
    return device.download(_gather_on_device(device, array, rows))


def _gather_on_device(device: KernelDevice, array: DeviceArray, rows: Array | slice) -> DeviceArray:
    chosen = np.arange(*rows.indices(len(array))) if isinstance(rows, slice) else rows
    width = math.prod(array.shape[1:])
    out = device.empty((len(chosen), *array.shape[1:]), array.dtype)
    arguments = array, device.upload(chosen, np.int64), out, len(chosen), width
    programs = ceil_div(len(chosen) * width, _SMALL_BLOCK)
    device.launch("pairs.gather", programs, *arguments, BLOCK=_SMALL_BLOCK)
    return out


def model_arguments(model: Model) -> tuple[Argument, ...]:
    """A model as the kernels take it."""
    up = -1 if model.up is None else model.up
    return float(model.scale_low), float(model.scale_high), model.umeyama, np.int32(up)


class TritonPairs(PairBackend):
    """Host arrays upload in the background, until the first kernel needs them.

    If they do not fit on the device, every pass streams them through in blocks, whose sums add.
    """

    name = "triton"

    def __init__(self, pairs: Pairs, device: KernelDevice) -> None:
        super().__init__(pairs)
        self._device = device
        self._blocks = list(blocks(len(pairs), _rows_that_fit(pairs, device))) or [slice(0, 0)]
        self._block_rows = self._blocks[0].stop
        self._buffers = [self._buffer_for(array) for array in pairs.arrays]
        self._queued: list[Launch] = []
        self._step_launches: dict[tuple[object, ...], list[Launch]] = {}  # by the step's settings
        self._load(self._blocks[0])
        resident = all(isinstance(array, DeviceArray) for array in pairs.arrays)
        self._eager = resident and len(pairs) >= _EAGER_ROWS
        self._weights_wanted = 0
        self._weights_read: list[Array] = []

        self.steps_per_readback = 8 if len(self._blocks) == 1 else 1
        all_float32 = all(buffer.dtype == np.float32 for buffer in self._buffers)
        self._single = all_float32 and len(pairs) >= SINGLE_FROM_ROWS
        self._programs = max(min(device.multiprocessors, ceil_div(self._block_rows, BLOCK)), 1)
        self._state = device.empty(layout.STATE, np.float64)
        partial_rows = len(self._blocks) * self._programs + 1  # the last is for their sum
        self._partials = device.empty((partial_rows, layout.MOMENTS_STRIDE), np.float64)

    def _buffer_for(self, array: Data) -> DeviceArray:
        """A device array is used in place. A host array gets room for one block."""
        if isinstance(array, DeviceArray):
            return array
        return self._device.empty((self._block_rows, *array.shape[1:]), working_type(array.dtype))

    def _take(self, array: Data, rows: Array | slice) -> Array:
        return gather(self._device, array, rows)

    def some_weights(self, count: int) -> Callable[[], Array]:
        alone = super().some_weights(count)
        if isinstance(self.pairs.weights, DeviceArray):
            self._weights_wanted = count
        return lambda: self._weights_read[0] if self._weights_read else alone()

    def begin(self, start: State | None) -> None:
        if start is not None:
            self._flush()
            self._device.write([(self._state, start.values)]).result()
            return
        for rows in self._blocks:  # until one has a usable row
            self._queue(rows, "pairs.centre", 1, BLOCK=_SMALL_BLOCK)
            if rows == self._blocks[-1] or self.state().values.any():
                break

    def step(self, loss: Loss, delta: float, model: Model, tolerance: float) -> None:
        settings = loss.code, delta, model, tolerance
        if settings in self._step_launches:
            self._queued += self._step_launches[settings]
        else:
            self._queue_step(loss, delta, model, tolerance)
            if len(self._blocks) == 1:
                self._step_launches[settings] = self._queued[-2:]
        if self._eager:
            self._flush()

    def _queue_step(self, loss: Loss, delta: float, model: Model, tolerance: float) -> None:
        factor = 2 if self._single else 1
        for k, rows in enumerate(self._blocks):
            self._queue(
                rows,
                "pairs.accumulate",
                self._programs,
                self._partials[k * self._programs :] if k else self._partials,
                np.int32(loss.code),
                1 / delta,
                warps=WARPS * factor,
                SINGLE=self._single,
                BLOCK=BLOCK * factor,
            )
        partials = self._partials, np.int32(len(self._partials) - 1)
        arguments = *partials, self._state, *model_arguments(model), float(tolerance)
        self._queued.append(self._device.bind("pairs.refit", 1, *arguments, warps=8, ROWS=256))

    def state(self) -> State:
        self._flush()
        arrays, weights = [self._state], self.pairs.weights
        if self._weights_wanted and not self._weights_read:
            assert isinstance(weights, DeviceArray)
            rows = evenly_spaced(len(weights), self._weights_wanted)
            arrays.append(_gather_on_device(self._device, weights, rows))
        values, *found = self._device.download_all(arrays)
        self._weights_read += found
        return State(values)

    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        device = self._device
        histograms = max(len(buckets), 1)
        programs = min(8 * device.multiprocessors, self._block_rows // _SMALL_BLOCK + 1)
        partials = device.empty((len(self._blocks) * programs, layout.TALLY), np.float64)
        counts = device.zeros((histograms, 256, 256), np.int32)
        fine_buckets = [np.int32(bucket) for bucket in buckets]
        fine_buckets += [np.int32(-1)] * (layout.FINE_BUCKETS - len(buckets))
        settings: list[Argument] = [float(threshold), *fine_buckets]
        for k, rows in enumerate(self._blocks):
            outputs = partials[k * programs :], counts
            self._queue(rows, "pairs.tally", programs, *settings, *outputs, BLOCK=_SMALL_BLOCK)

        # The kernel swaps the two bytes of each key.
        self._flush()
        swapped, sums = device.download_all([counts, partials])
        in_order = swapped.view(np.uint32).transpose(0, 2, 1).astype(np.int64, order="C")
        return Tally(add_tallies(sums), in_order.reshape(histograms, layout.BUCKETS))

    def residuals(self) -> Array:
        out = np.empty(len(self.pairs), np.float32)
        buffer = self._device.empty(min(self._block_rows, _RESIDUALS_AT_ONCE), np.float32)
        for rows in self._blocks:
            for part in blocks(rows.stop - rows.start, _RESIDUALS_AT_ONCE):
                size = part.stop - part.start
                programs = ceil_div(size, _SMALL_BLOCK)
                arguments = part.start, buffer
                self._queue(rows, "pairs.residuals", programs, *arguments, BLOCK=_SMALL_BLOCK)
                out[rows][part] = self._download(buffer[:size])
        return out

    def _load(self, rows: slice) -> None:
        """Make this block the current one, and start to upload its rows of the host arrays."""
        self._loaded_rows = rows
        self._loaded: list[DeviceArray] = []
        copies = []
        for buffer, array in zip(self._buffers, self.pairs.arrays, strict=True):
            if isinstance(array, DeviceArray):
                self._loaded.append(array[rows])
            else:
                destination = buffer[: rows.stop - rows.start]
                self._loaded.append(destination)
                copies.append((destination, array[rows]))
        self._upload = self._device.write(copies)

    def _queue(
        self,
        rows: slice,
        kernel: str,
        programs: int,
        *arguments: Argument,
        warps: int = 4,
        **constants: Constant,
    ) -> None:
        """Queue a kernel whose first arguments are one block's rows and the state."""
        if rows is not self._loaded_rows:
            self._flush()
            self._upload.result()
            self._load(rows)
        source, target = self._loaded[:2]
        weighted = self.pairs.weights is not None
        weights = self._loaded[2] if weighted else source  # any pointer serves if it is not read
        shared = source, target, weights, len(source), *self.holes, self._state
        launch = self._device.bind(
            kernel, programs, *shared, *arguments, warps=warps, WEIGHTED=weighted, **constants
        )
        self._queued.append(launch)

    def _flush(self) -> None:
        if self._queued:
            self._upload.result()
            self._device.run(self._queued)
            self._queued = []

    def _download(self, array: DeviceArray) -> Array:
        self._flush()
        return self._device.download(array)


def _rows_that_fit(pairs: Pairs, device: KernelDevice) -> int:
    """How many rows of the host arrays the device may hold at once."""
    row_bytes = sum(
        working_type(array.dtype).itemsize * math.prod(array.shape[1:])
        for array in pairs.arrays
        if isinstance(array, np.ndarray)
    )
    row_bytes = max(row_bytes, 1)
    allowed = _allowed_bytes()
    if row_bytes * len(pairs) > _SURELY_FITS:
        allowed = min(allowed, 0.8 * device.free_bytes())
    return int(max(min(allowed / row_bytes, len(pairs)), BLOCK))


def _allowed_bytes() -> float:
    try:
        megabytes = float(os.environ.get("REGCLI_GPU_MEMORY_MB") or "inf")
    except ValueError:
        megabytes = math.nan
    if not megabytes > 0:
        raise InputError("REGCLI_GPU_MEMORY_MB must be a positive number")
    return megabytes * 1e6
