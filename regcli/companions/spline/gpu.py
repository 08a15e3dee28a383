"""The launch of the spline kernel.

The guide is a small table of 8 knots from each row. The kernel reads it in order, and it places a
query within a few cache lines of its segment.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from regcli.companions.spline.inputs import Settings
from regcli.core.arrays import Array
from regcli_kernels.runtime.device import Argument, Constant, KernelDevice

KERNEL = "spline.evaluate"
WARPS = 8
GUIDE_KNOTS = 8
# From this many queries per row of knots, the row stays in the cache and arithmetic sets the speed.
MANY_QUERIES = 16


class Launch(NamedTuple):
    """The kernel's arguments, except for the six arrays that come first."""

    programs: int
    sizes: tuple[int, int, int, np.int32]
    constants: dict[str, Constant]


def plan(
    table: tuple[int, ...], knot_rows: int, queries: int, settings: Settings, guided: bool
) -> Launch:
    splines, segments, terms = table
    many = queries >= MANY_QUERIES * knot_rows
    block = 512 if many else 256
    constants: dict[str, Constant] = {
        "TERMS": terms,
        "DERIVATIVE": min(settings.derivative, terms),
        "OUTSIDE": settings.outside,
        "INDICES": settings.indices,
        "GUIDE": GUIDE_KNOTS if guided else 0,
        "PROBES": 1 if many else 4,
        "BLOCK": block,
    }
    sizes = (queries, queries // splines, knot_rows, np.int32(segments))
    return Launch(-(-queries // block), sizes, constants)


def guide_columns(knots: int) -> list[int]:
    """Which of a row's knots the guide holds."""
    span = -(-(knots - 1) // (GUIDE_KNOTS - 1))
    return [min(level * span, knots - 1) for level in range(GUIDE_KNOTS)]


def evaluate(
    device: KernelDevice, knots: Array, coeffs: Array, x: Array, settings: Settings, guided: bool
) -> tuple[Array, Array | None]:
    """Host arrays in and out. `x` is flat and not empty, with each spline's queries together."""
    launch = plan(coeffs.shape, len(knots), len(x), settings, guided)
    guide = knots[:, guide_columns(knots.shape[1])].T if guided else knots[0, :1]
    inputs = [device.upload(array) for array in (knots, coeffs, guide, x)]
    y = device.empty(len(x), x.dtype)
    segment = device.empty(len(x) if settings.indices else 0, np.int32)
    arguments: list[Argument] = [*inputs, y, segment, *launch.sizes]
    device.bind(KERNEL, launch.programs, *arguments, warps=WARPS, **launch.constants)()
    return device.download(y), device.download(segment) if settings.indices else None
