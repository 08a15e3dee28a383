"""The Triton kernel's launch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.companions.spline.job import Wanted
from regcli.core.arrays import Array
from regcli_kernels.runtime.device import Constant, KernelDevice

NAME = "spline.evaluate"
GUIDE, WARPS = 8, 8
CACHED_FROM = 16  # with this many queries per row of knots, the cache holds the row and arithmetic sets the pace


class Launch(NamedTuple):
    """All but the six arrays that lead the kernel's arguments."""

    programs: int
    sizes: tuple[int, int, int, np.int32]
    constants: dict[str, Constant]


def plan(
    table: tuple[int, ...], knot_rows: int, count: int, wanted: Wanted, guided: bool
) -> Launch:
    splines, pieces, terms = table
    probes, block = (1, 512) if count >= CACHED_FROM * knot_rows else (4, 256)
    constants: dict[str, Constant] = {
        "TERMS": terms,
        "DERIVATIVE": min(wanted.derivative, terms),
        "OUTSIDE": wanted.outside,
        "INDICES": wanted.indices,
        "GUIDE": GUIDE if guided else 0,
        "PROBES": probes,
        "BLOCK": block,
    }
    return Launch(
        -(-count // block), (count, count // splines, knot_rows, np.int32(pieces)), constants
    )


def guide_columns(knots: int) -> list[int]:
    """Which knots the guide holds. Read in order, they place a query within a few cache lines of its piece."""
    span = -(-(knots - 1) // (GUIDE - 1))
    return [min(level * span, knots - 1) for level in range(GUIDE)]


def evaluate(
    device: KernelDevice, knots: Array, coeffs: Array, x: Array, wanted: Wanted, guided: bool
) -> tuple[Array, Array | None]:
    """From host arrays to host arrays. x is flat and not empty, with each spline's queries together."""
    launch = plan(coeffs.shape, len(knots), len(x), wanted, guided)
    guide = knots[:, guide_columns(knots.shape[1])].T if guided else knots[0, :1]
    inputs = [device.upload(array) for array in (knots, coeffs, guide, x)]
    y, piece = device.empty(len(x), x.dtype), device.empty(len(x) * wanted.indices, np.int32)
    device.bind(
        NAME, launch.programs, *inputs, y, piece, *launch.sizes, warps=WARPS, **launch.constants
    )()
    return device.download(y), device.download(piece) if wanted.indices else None
