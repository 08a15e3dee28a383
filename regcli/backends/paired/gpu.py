"""Paired rows in Triton kernels. The state stays on the device, and steps are queued until a result is asked for."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np

from regcli.backends.paired.base import Data, PairBackend, Pairs, State, Tally, add_tallies
from regcli.core.arrays import Array, blocks, working_type
from regcli.core.errors import InputError
from regcli.core.losses import Loss
from regcli.core.procrustes import Model
from regcli_kernels import layout
from regcli_kernels.runtime.device import Argument, Constant, DeviceArray, KernelDevice

# One program fills a multiprocessor's registers, which leaves the refit few sums to add. Float32 doubles both.
BLOCK, WARPS = 512, 8
SINGLE_FROM_ROWS = (
    1 << 18
)  # with this many rows, float32 rounding averages out far below the stopping tolerance
_RESIDUALS_AT_ONCE = 1 << 22
_SURELY_FITS = 256 << 20  # bytes, below which the driver is not asked


def gather(device: KernelDevice, array: Data, rows: Array | slice) -> Array:
    """Rows of a host or device array, on the host."""
    if isinstance(array, np.ndarray):
        return (
            array[rows]
            if isinstance(rows, slice) or not array.flags.c_contiguous
            else array.take(rows, axis=0)
        )
    chosen = np.arange(*rows.indices(len(array))) if isinstance(rows, slice) else rows
    out, width = (
        device.empty((len(chosen), *array.shape[1:]), array.dtype),
        3 if len(array.shape) == 2 else 1,
    )
    programs = -(-len(chosen) * width // 256)
    device.launch(
        "pairs.gather",
        programs,
        array,
        device.upload(chosen, "i8"),
        out,
        len(chosen),
        width,
        BLOCK=256,
    )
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

    def __init__(self, pairs: Pairs, device: KernelDevice) -> None:
        """Host arrays upload in the background, until the first kernel needs them.

        If they do not fit, every pass streams them through in blocks, whose sums add.
        """
        super().__init__(pairs)
        self._device, self._blocks = (
            device,
            list(blocks(len(pairs), _rows_that_fit(pairs, device))) or [slice(0, 0)],
        )
        self._arrays = [
            array
            if isinstance(array, DeviceArray)
            else device.empty((self._blocks[0].stop, *array.shape[1:]), working_type(array.dtype))
            for array in pairs.arrays
        ]
        self._queued: list[Callable[[], None]] = []
        self._steps: dict[
            tuple[object, ...], list[Callable[[], None]]
        ] = {}  # their launches, by their settings
        self._load(self._blocks[0])
        self.steps_per_readback = 8 if len(self._blocks) == 1 else 1
        self._single = len(pairs) >= SINGLE_FROM_ROWS and all(
            array.dtype == np.float32 for array in self._arrays
        )
        self._programs = max(min(device.multiprocessors, -(-self._blocks[0].stop // BLOCK)), 1)
        self._state = device.empty(layout.STATE, np.float64)
        self._partials = device.empty(
            (len(self._blocks) * self._programs + 1, layout.MOMENTS_STRIDE), np.float64
        )

    def _take(self, array: Data, rows: Array | slice) -> Array:
        return gather(self._device, array, rows)

    def begin(self, start: State | None) -> None:
        if start is not None:
            self._flush()
            self._device.write([(self._state, start.values)]).result()
            return
        for rows in self._blocks:  # until one has a usable row
            self._over_rows(rows, "moments.centre", 1, BLOCK=256)
            if rows == self._blocks[-1] or self.state().values.any():
                break

    def step(self, loss: Loss, delta: float, model: Model, tolerance: float) -> None:
        if known := self._steps.get(settings := (loss.code, delta, model, tolerance)):
            self._queued += known
            return
        for k, rows in enumerate(self._blocks):
            partials = self._partials[k * self._programs :] if k else self._partials
            self._over_rows(
                rows, "moments.accumulate", self._programs, partials, np.int32(loss.code), 1 / delta,
                warps=WARPS << self._single, SINGLE=self._single, BLOCK=BLOCK << self._single,
            )  # fmt: skip
        refit = self._device.bind(
            "update.refit", 1, self._partials, np.int32(len(self._partials) - 1), self._state,
            *model_arguments(model), float(tolerance), warps=8, ROWS=256,
        )  # fmt: skip
        self._queued.append(refit)
        if len(self._blocks) == 1:
            self._steps[settings] = self._queued[-2:]

    def state(self) -> State:
        return State(self._download(self._state))

    def tally(self, threshold: float, buckets: Sequence[int] = ()) -> Tally:
        device, kinds = self._device, max(len(buckets), 1)
        programs = min(8 * device.multiprocessors, self._blocks[0].stop // 256 + 1)
        partials = device.empty((len(self._blocks) * programs, layout.TALLY), np.float64)
        counts = device.zeros((kinds, 256, 256), np.int32)
        named = [np.int32(bucket) for bucket in (*buckets, *[-1] * layout.FINE_BUCKETS)][
            : layout.FINE_BUCKETS
        ]
        for k, rows in enumerate(self._blocks):
            own = partials[k * programs :]
            self._over_rows(
                rows, "residuals.tally", programs, float(threshold), *named, own, counts, BLOCK=256
            )
        in_order = (
            self._download(counts).view(np.uint32).transpose(0, 2, 1).astype(np.int64, order="C")
        )
        return Tally(
            add_tallies(device.download(partials)), in_order.reshape(kinds, layout.BUCKETS)
        )

    def residuals(self) -> Array:
        out = np.empty(len(self.pairs), np.float32)
        scratch = self._device.empty(min(self._blocks[0].stop, _RESIDUALS_AT_ONCE), np.float32)
        for rows in self._blocks:
            for some in blocks(rows.stop - rows.start, _RESIDUALS_AT_ONCE):
                size = some.stop - some.start
                self._over_rows(
                    rows, "residuals.each", -(-size // 256), some.start, scratch, BLOCK=256
                )
                out[rows][some] = self._download(scratch[:size])
        return out

    def _load(self, rows: slice) -> None:
        both = list(zip(self._arrays, self.pairs.arrays, strict=True))
        self._loaded = rows
        self._rows = [
            own[rows] if own is given else own[: rows.stop - rows.start] for own, given in both
        ]
        copies = zip(self._rows, self.pairs.arrays, strict=True)
        self._upload = self._device.write(
            [(own, host[rows]) for own, host in copies if isinstance(host, np.ndarray)]
        )

    def _over_rows(
        self,
        rows: slice,
        kernel: str,
        programs: int,
        *arguments: Argument,
        warps: int = 4,
        **constants: Constant,
    ) -> None:
        """Queue a kernel whose first arguments are one block's rows and the state."""
        if rows is not self._loaded:
            self._flush()
            self._upload.result()
            self._load(rows)
        source, target, *weights = self._rows
        launch = self._device.bind(
            kernel, programs, source, target, weights[0] if weights else source, len(source), *self.holes, self._state,
            *arguments, warps=warps, WEIGHTED=bool(weights), **constants,
        )  # fmt: skip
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
    hosts = [array for array in pairs.arrays if isinstance(array, np.ndarray)]
    row_bytes = max(
        sum(working_type(a.dtype).itemsize * (3 if a.ndim == 2 else 1) for a in hosts), 1
    )
    try:
        allowed = float(os.environ.get("REGCLI_GPU_MEMORY_MB") or "inf") * 1e6
    except ValueError:
        allowed = 0
    if not allowed > 0:
        raise InputError("REGCLI_GPU_MEMORY_MB must be a positive number")
    if row_bytes * len(pairs) > _SURELY_FITS:
        allowed = min(allowed, 0.8 * device.free_bytes())
    return int(max(min(allowed / row_bytes, len(pairs)), BLOCK))
