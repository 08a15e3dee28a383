"""Evaluation of NumPy arrays, on whichever device suits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from regcli.backends import device as choice
from regcli.backends import tensors as foreign
from regcli.backends.device import Device, Request
from regcli.backends.threads import in_parallel
from regcli.companions.spline import kernel, portable
from regcli.companions.spline.job import Wanted, result_shape, table_shape
from regcli.core.arrays import Array, blocks, working_type
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener

LARGE_QUERIES = 8_000_000  # NumPy does about this many while Numba or CUDA starts
_NUMBERS_PER_QUERY = (
    16  # with more in the tables than this, the CPU is done before they are uploaded
)


def real(value: Any, name: str) -> Array:
    """As float32 or float64."""
    array = foreign.to_host(value, name)
    if array.dtype.names:
        raise InputError(
            f"{name}: expected plain numbers, and got records; pass one of their fields"
        )
    return np.require(array, working_type(array.dtype), ["C", "A", "E"])


def parse_device(device: object) -> Request:
    """As for every other job, and also `mps`."""
    text = str(Options(device=None if device is None else str(device)).device)
    if text.strip().lower() in ("mps", "mps:0"):
        return Request("mps")
    try:
        return Request.parse(text)
    except InputError as error:
        raise InputError(f"{error}, mps") from None


def run(
    knots: Array,
    coeffs: Array,
    x: Array,
    wanted: Wanted,
    request: Request,
    tell: Listener,
    warn: Listener,
) -> tuple[Array, Array | None, str, str]:
    """The values, the pieces if they are wanted, and the device and backend that found them."""
    if request.kind == "mps":
        from regcli.companions.spline import tensors

        return *tensors.round_trip(knots, coeffs, x, wanted, "mps"), "mps", "torch"
    count = math.prod(result_shape(x.shape, table_shape(knots.shape, coeffs.shape)[0]))
    if request.kind == "auto" and knots.size + coeffs.size > _NUMBERS_PER_QUERY * count:
        request = Request("cpu")

    def job(place: Device) -> tuple[Array, Array | None, str, str]:
        backend = "triton" if place.gpu else "numba" if place.compiled else "numpy"
        return *evaluate(place, knots, coeffs, x, wanted), place.name, backend

    return choice.run(job, request, count >= LARGE_QUERIES, tell, warn)


def evaluate(
    place: Device, knots: Array, coeffs: Array, x: Array, wanted: Wanted
) -> tuple[Array, Array | None]:
    table = table_shape(knots.shape, coeffs.shape)
    shape = result_shape(x.shape, table[0])
    knots, coeffs = knots.reshape(-1, table[1] + 1), coeffs.reshape(table)
    x = np.ascontiguousarray(np.broadcast_to(x, shape), np.result_type(knots, coeffs, x)).reshape(
        -1
    )
    if place.gpu and len(x):
        guided = len(x) >= kernel.CACHED_FROM * len(
            knots
        )  # fewer do not repay gathering a guide on the host
        y, piece = kernel.evaluate(place.gpu, knots, coeffs, x, wanted, guided)
    else:
        y, piece = _on_cpu(knots, coeffs, x, wanted, place.compiled)
    return y.reshape(shape), piece.reshape(shape) if wanted.indices and piece is not None else None


def _on_cpu(
    knots: Array, coeffs: Array, x: Array, wanted: Wanted, compiled: bool
) -> tuple[Array, Array]:
    y, piece = np.empty_like(x), np.empty(len(x), np.int32)
    if compiled:
        from regcli_kernels.cpu import spline as loops

    def work(some: slice) -> None:
        spline = np.arange(some.start, some.stop) // (len(x) // len(coeffs))
        if compiled:
            factors, clamp = np.array(wanted.factors(coeffs.shape[2])), wanted.outside == "clamp"
            beyond, fill = wanted.beyond or 0.0, wanted.beyond is not None
            loops.evaluate(
                knots, coeffs, factors, x[some], spline, clamp, beyond, fill, y[some], piece[some]
            )
        else:
            with np.errstate(all="ignore"):  # far queries overflow to infinity, as they should
                y[some], piece[some] = portable.evaluate(knots, coeffs, x[some], spline, wanted)

    in_parallel(work, blocks(len(x), 1 << 15))
    return y, piece
