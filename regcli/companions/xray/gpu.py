"""The launches of the loss: one kernel sums each block of rows, and a second adds those sums."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from regcli.companions.xray.inputs import Evaluation, Terms
from regcli.core.arrays import Array
from regcli_kernels.runtime.device import DeviceArray, KernelDevice, Variant, types_of

BLOCK = 1024
WARPS = {"*fp32": 8, "*fp64": 16}  # float64's long series leave registers for two rows a thread
TOTAL_BLOCK = 8192
TOTAL_WARPS = 16


def programs(count: int) -> int:
    return max(-(-count // BLOCK), 1)


def whole_blocks(count: int, address_bits: int) -> int:
    """The number of programs that may skip their masks and load 16 bytes at once.

    `address_bits` is the bitwise OR of the arrays' addresses.
    """
    return 0 if address_bits % 16 else count // BLOCK


def variants(types: Sequence[str], model_error: bool, total_type: str) -> tuple[Variant, Variant]:
    """The two kernels. `types` are Triton's for the terms, the losses and the gradient."""
    constants = (("MODEL_ERROR", model_error), ("BLOCK", BLOCK))
    loss = Variant("xray.loss", (*types, "*fp64", "i64", "i64"), constants, WARPS[types[0]])
    total_constants = (("BLOCK", TOTAL_BLOCK),)
    total = Variant("xray.total", ("*fp64", total_type, "i64"), total_constants, TOTAL_WARPS)
    return loss, total


def launch(device: KernelDevice, terms: Terms, out: Evaluation, partials: DeviceArray) -> None:
    """Everything is on `device` already. `partials` has one float64 for each of `programs`."""
    arguments = [False if value is None else value for value in (*terms, out.losses, out.gradient)]
    address_bits = 0
    for argument in arguments:
        if type(argument) is DeviceArray:
            address_bits |= argument.address
    loss, total = variants(types_of(arguments), terms.beta is not None, *types_of([out.total]))
    count = len(terms.fo)
    arguments += [partials, whole_blocks(count, address_bits), count]
    device.bind_variant(loss, len(partials), arguments)()
    device.bind_variant(total, 1, [partials, out.total, len(partials)])()


def evaluate(device: KernelDevice, terms: Terms, gradient: bool, losses: bool) -> Evaluation:
    """Host arrays in and out."""

    def upload(name: str, array: Array) -> DeviceArray:
        return device.upload(array.view(np.uint8) if array.dtype == bool else array)

    count = len(terms.fo)
    uploaded = terms.converted(upload)
    out = Evaluation(
        device.empty(1, np.float64),
        device.empty(count, terms.fo.dtype) if gradient else None,
        device.empty(count, terms.fo.dtype) if losses else None,
    )
    launch(device, uploaded, out, device.empty(programs(count), np.float64))
    return Evaluation(
        float(device.download(out.total)[0]),
        device.download(out.gradient) if gradient else None,
        device.download(out.losses) if losses else None,
    )
