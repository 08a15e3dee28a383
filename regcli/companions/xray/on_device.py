"""Launching the kernels."""

from __future__ import annotations

import numpy as np

from regcli.companions.xray.terms import Evaluation, Terms
from regcli_kernels.device import Device, DeviceArray

BLOCK = 1024
WARPS = {4: 4, 8: 16}  # by the bytes of a number: float64's long series leave registers for only two rows a thread
TOTAL_BLOCK, TOTAL_WARPS = 8192, 16


def programs(count: int) -> int:
    return max(-(-count // BLOCK), 1)


def launch(device: Device, terms: Terms, out: Evaluation, partials: DeviceArray) -> None:
    """Everything is on `device` already. `partials` has one float64 for each of `programs`."""
    launch_rows(device, terms, out.gradient, out.losses, partials)
    launch_total(device, partials, out.total)


def launch_rows(
    device: Device, terms: Terms, gradient: DeviceArray | None, losses: DeviceArray | None, partials: DeviceArray
) -> None:
    count, model_error = len(terms.fo), terms.beta is not None
    arguments = [False if each is None else each for each in (*terms, losses, gradient)]
    aligned = {each.address % 16 for each in arguments if type(each) is DeviceArray} == {0}
    device.launch(
        "xray.loss", len(partials), *arguments, partials, count, count // BLOCK * aligned,
        warps=WARPS[terms.fo.dtype.itemsize], MODEL_ERROR=model_error, BLOCK=BLOCK,
    )  # fmt: skip


def launch_total(device: Device, partials: DeviceArray, total: DeviceArray) -> None:
    device.launch("xray.total", 1, partials, len(partials), total, warps=TOTAL_WARPS, BLOCK=TOTAL_BLOCK)


def evaluate(device: Device, terms: Terms, gradient: bool, losses: bool) -> Evaluation:
    """Host arrays in and out."""
    count, dtype = len(terms.fo), terms.fo.dtype
    there = terms.converted(lambda _, array: device.upload(array.view(np.uint8) if array.dtype == bool else array))
    rows = [device.empty(count, dtype) if wanted else None for wanted in (gradient, losses)]
    out = Evaluation(device.empty(1, np.float64), *rows)
    launch(device, there, out, device.empty(programs(count), np.float64))
    return Evaluation(float(device.download(out.total)[0]), *(None if a is None else device.download(a) for a in rows))
