"""Launching the kernels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from regcli.companions.xray.terms import Evaluation, Terms
from regcli_kernels.runtime.device import DeviceArray, KernelDevice, Variant, types_of

BLOCK = 1024
WARPS = {
    "*fp32": 8,
    "*fp64": 16,
}  # float64's long series leave registers for only two rows a thread
TOTAL_BLOCK, TOTAL_WARPS = 8192, 16


def programs(count: int) -> int:
    return max(-(-count // BLOCK), 1)


def whole_blocks(count: int, addresses: int) -> int:
    """The programs that may skip their masks and load 16 bytes at once. `addresses` are the arrays', or-ed together."""
    return 0 if addresses % 16 else count // BLOCK


def variants(types: Sequence[str], model_error: bool, total: str) -> tuple[Variant, Variant]:
    """`types` are Triton's for the terms, the losses and the gradient; `total` is its type for the sum."""
    constants = ("MODEL_ERROR", model_error), ("BLOCK", BLOCK)
    return (
        Variant("xray.loss", (*types, "*fp64", "i64", "i64"), constants, WARPS[types[0]]),
        Variant("xray.total", ("*fp64", total, "i64"), (("BLOCK", TOTAL_BLOCK),), TOTAL_WARPS),
    )


def launch(device: KernelDevice, terms: Terms, out: Evaluation, partials: DeviceArray) -> None:
    """Everything is on `device` already. `partials` has one float64 for each of `programs`."""
    arguments = [False if each is None else each for each in (*terms, out.losses, out.gradient)]
    addresses = functools.reduce(
        operator.or_, (each.address for each in arguments if type(each) is DeviceArray)
    )
    rows, total = variants(types_of(arguments), terms.beta is not None, *types_of([out.total]))
    count = len(terms.fo)
    device.bind_variant(
        rows, len(partials), [*arguments, partials, whole_blocks(count, addresses), count]
    )()
    device.bind_variant(total, 1, [partials, out.total, len(partials)])()


def evaluate(device: KernelDevice, terms: Terms, gradient: bool, losses: bool) -> Evaluation:
    """Host arrays in and out."""
    count, dtype = len(terms.fo), terms.fo.dtype
    there = terms.converted(
        lambda _, array: device.upload(array.view(np.uint8) if array.dtype == bool else array)
    )
    rows = [device.empty(count, dtype) if wanted else None for wanted in (gradient, losses)]
    out = Evaluation(device.empty(1, np.float64), *rows)
    launch(device, there, out, device.empty(programs(count), np.float64))
    return Evaluation(
        float(device.download(out.total)[0]),
        *(None if a is None else device.download(a) for a in rows),
    )
