"""Paired rows in Triton kernels. The state stays on the device, so steps queue without waiting for one another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from regcli.backends.pairs import Data, PairBackend, Pairs, State, Tally, add_tallies
from regcli.core.arrays import Array, blocks, working_type
from regcli.core.losses import Loss
from regcli.core.procrustes import Model
from regcli_kernels import layout
from regcli_kernels.device import Argument, Constant, Device, DeviceArray

BLOCK, WARPS = 512, 8  # the best of nine shapes tried on Hopper
SINGLE_FROM_ROWS = 1 << 18  # with this many rows, float32 rounding averages out far below the stopping tolerance
_RESIDUALS_AT_ONCE = 1 << 22


def gather(device: Device, array: Data, rows: Array | slice) -> Array:
    """Rows of a host or device array, on the host."""
    if isinstance(array, np.ndarray):
        return array[rows] if isinstance(rows, slice) or not array.flags.c_contiguous else array.take(rows, axis=0)
    chosen = np.arange(*rows.indices(len(array))) if isinstance(rows, slice) else rows
    out, width = device.empty((len(chosen), *array.shape[1:]), array.dtype), 3 if len(array.shape) == 2 else 1
    programs = -(-len(chosen) * width // 256)
    device.launch("pairs.gather", programs, array, device.upload(chosen, "i8"), out, len(chosen), width, BLOCK=256)
    return device.download(out)


def model_arguments(model: Model) -> tuple[Argument, ...]:
    return (
        float(model.scale_low),
        float(model.scale_high),
        model.umeyama,
        np.int32(-1 if model.up is None else model.up),
    )


class TritonPairs(PairBackend):
    name = "triton"
    steps_per_look = 8

    def __init__(self, pairs: Pairs, device: Device) -> None:
        """Host arrays upload in the background, until the first kernel needs them."""
        super().__init__(pairs)
        self._device = device
        self._arrays = [
            array if isinstance(array, DeviceArray) else device.empty(array.shape, working_type(array.dtype))
            for array in pairs.arrays
        ]
        copies = zip(self._arrays, pairs.arrays, strict=True)
        self._upload = device.write([(array, host) for array, host in copies if isinstance(host, np.ndarray)])
        self._single = len(pairs) >= SINGLE_FROM_ROWS and all(array.dtype == np.float32 for array in self._arrays)
        resident = 2 if self._single else 1  # programs that one multiprocessor has the registers for
        self._programs = max(min(device.multiprocessors * resident, -(-len(pairs) // BLOCK)), 1)
        self._state = device.empty(layout.STATE, np.float64)
        self._partials = device.empty((self._programs + 1, layout.MOMENTS_STRIDE), np.float64)

    def _take(self, array: Data, rows: Array | slice) -> Array:
        return gather(self._device, array, rows)

    def begin(self, start: State | None) -> None:
        if start is None:
            self._over_rows("moments.centre", 1, BLOCK=256)
        else:
            self._device.write([(self._state, start.values)]).result()

    def step(self, loss: Loss, delta: float, model: Model, tolerance: float) -> None:
        self._over_rows(
            "moments.accumulate", self._programs, self._partials, np.int32(loss.code), 1 / delta,
            warps=WARPS, SINGLE=self._single, BLOCK=BLOCK,
        )  # fmt: skip
        self._device.launch(
            "update.refit", 1, self._partials, np.int32(self._programs), self._state,
            *model_arguments(model), float(tolerance), warps=8, ROWS=256,
        )  # fmt: skip

    def state(self) -> State:
        return State(self._device.download(self._state))

    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        device = self._device
        programs, rows = min(8 * device.multiprocessors, len(self.pairs) // 256 + 1), max(len(buckets), 1)
        partials, counts = device.empty((programs, layout.TALLY), np.float64), device.zeros((rows, 256, 256), np.int32)
        named = [np.int32(bucket) for bucket in (*buckets, *[-1] * layout.FINE_BUCKETS)][: layout.FINE_BUCKETS]
        self._over_rows("residuals.tally", programs, float(threshold), *named, partials, counts, BLOCK=256)
        in_order = device.download(counts).view(np.uint32).transpose(0, 2, 1).astype(np.int64, order="C")
        return Tally(add_tallies(device.download(partials)), in_order.reshape(rows, layout.BUCKETS))

    def residuals(self) -> Array:
        out = np.empty(len(self.pairs), np.float32)
        scratch = self._device.empty(min(len(out), _RESIDUALS_AT_ONCE), np.float32)
        for rows in blocks(len(out), _RESIDUALS_AT_ONCE):
            size = rows.stop - rows.start
            self._over_rows("residuals.each", -(-size // 256), rows.start, scratch, BLOCK=256)
            out[rows] = self._device.download(scratch[:size])
        return out

    def _over_rows(
        self, kernel: str, programs: int, *arguments: Argument, warps: int = 4, **constants: Constant
    ) -> None:
        """Launch a kernel whose first arguments are the rows and the state."""
        source, target, *weights = self._arrays
        launch = self._device.bind(
            kernel, programs, source, target, weights[0] if weights else source, len(source), *self.holes, self._state,
            *arguments, warps=warps, WEIGHTED=bool(weights), **constants,
        )  # fmt: skip
        self._upload.result()
        launch()
