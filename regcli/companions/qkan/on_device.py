"""The launches that make up each pass. bfloat16 arrays are uint16 here, and their gradients float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.companions.qkan.circuit import Circuit
from regcli_kernels.runtime.device import DeviceArray, KernelDevice

TILE = 128  # outputs that a program computes at a time
_LEAST_PASSES = 8  # over which a program spreads the cost of its parameters
_MOST_PASSES = 1 << 12  # that one float32 sum takes in

Launch = Callable[[], None]


class _Plan(NamedTuple):
    chunks: int  # of the samples
    bands: int  # of the outputs
    programs: int
    sizes: tuple[Any, ...]
    options: dict[str, Any]


def _power_of_two(count: int, most: int) -> int:
    return min(1 << (count - 1).bit_length(), most)


@functools.lru_cache(256)
def _plan(circuit: Circuit, tile: int, multiprocessors: int, backward: bool, double: bool) -> _Plan:
    (batch, outputs, inputs), ansatz, pre = (
        circuit.shape,
        circuit.ansatz,
        circuit.w_group is not None,
    )
    columns = _power_of_two(inputs, 32)
    rows = _power_of_two(outputs, tile // columns)
    samples, bands = tile // (rows * columns), -(-outputs // rows)
    tiles = bands * -(-inputs // columns)
    # A lane takes four edges, or fewer where their parameters and sums would not fit in its registers.
    words = (1 if ansatz.sinusoid else circuit.rounds) * (1 + double) * (1 + backward)
    warps = 1 if words <= 8 else 2 if words <= 16 else 4
    resident = 32 if ansatz.sinusoid else 16  # warps to a multiprocessor, as measured on an H100
    wanted = max(multiprocessors * resident // (tiles * warps), 1)
    chunk = samples * min(max(-(-batch // (wanted * samples)), _LEAST_PASSES), _MOST_PASSES)
    chunks = max(-(-batch // chunk), 1)
    sizes = (
        batch,
        chunk,
        *map(np.int32, (outputs, inputs, *circuit.theta_group, *(circuit.w_group or (1, 1)))),
    )
    options = {
        "warps": warps, "FIRST": ansatz.first, "SECOND": ansatz.second, "DATA": ansatz.data, "ARCCOS": ansatz.arccos,
        "ROUNDS": circuit.rounds, "THETAS": circuit.thetas, "PRE": pre, "FAST": circuit.fast, "BACKWARD": backward,
        "SAMPLES": samples, "ROWS": rows, "COLUMNS": columns,
    }  # fmt: skip
    return _Plan(chunks, bands, chunks * tiles, sizes, options)


def _circuits(
    device: KernelDevice, plan: _Plan, arrays: Sequence[DeviceArray], *others: DeviceArray
) -> Launch:
    x, theta, *pre = arrays
    return device.bind(
        "qkan.circuit",
        plan.programs,
        x,
        theta,
        *(pre or (x, x)),
        *others,
        *plan.sizes,
        **plan.options,
    )


def forward(
    device: KernelDevice, circuit: Circuit, arrays: Sequence[DeviceArray], y: DeviceArray
) -> Launch:
    """`arrays` are x, theta and perhaps w and b."""
    plan = _plan(circuit, TILE, device.multiprocessors, False, y.dtype.itemsize == 8)
    return _circuits(device, plan, arrays, y, y, y)


def _partial_sums(circuit: Circuit, plan: _Plan) -> tuple[int, int]:
    """How many there are for x, and for the parameters in each chunk."""
    batch, outputs, inputs = circuit.shape
    planes = circuit.thetas + (2 * circuit.rounds if circuit.w_group else 0)
    return (plan.bands * batch * inputs if plan.bands > 1 else 0), planes * outputs * inputs


def scratch_size(device: KernelDevice, circuit: Circuit, double: bool) -> int:
    plan = _plan(circuit, TILE, device.multiprocessors, True, double)
    for_x, stride = _partial_sums(circuit, plan)
    return for_x + plan.chunks * stride


def backward(
    device: KernelDevice, circuit: Circuit, arrays: Sequence[DeviceArray], gy: DeviceArray,
    gradients: Sequence[DeviceArray], scratch: DeviceArray,
) -> list[Launch]:  # fmt: skip
    """These fill a gradient for each of `arrays`. `scratch` has `scratch_size` elements of the gradients' type."""
    (batch, outputs, inputs), (gx, *by_parameters) = circuit.shape, gradients
    plan = _plan(circuit, TILE, device.multiprocessors, True, gy.dtype.itemsize == 8)
    first, stride = _partial_sums(circuit, plan)
    launches = [_circuits(device, plan, arrays, gy, scratch if first else gx, scratch[first:])]
    if first:
        launches.append(
            _total(
                device, scratch, gx, plan.bands, batch * inputs, (1, batch, inputs), (batch, inputs)
            )
        )
    layouts = [(circuit.thetas, circuit.theta_group)]
    if circuit.w_group:
        layouts += [(circuit.rounds, circuit.w_group)] * 2
    for gradient, (planes, group) in zip(by_parameters, layouts, strict=True):
        launches.append(
            _total(
                device,
                scratch[first:],
                gradient,
                plan.chunks,
                stride,
                (planes, outputs, inputs),
                group,
            )
        )
        first += planes * outputs * inputs
    return launches


def _total(
    device: KernelDevice, parts: DeviceArray, out: DeviceArray, count: int, stride: int, shape: tuple[int, int, int],
    group: tuple[int, int],
) -> Launch:  # fmt: skip
    entries = group[0] * group[1]
    terms, block = (512, 4) if shape[1] * shape[2] >= 16 * entries or count > 256 else (16, 128)
    return device.bind(
        "qkan.total", -(-shape[0] * entries // block), parts, out, count, stride, *shape, *group,
        GROUPED=group != shape[1:], TERMS=terms, BLOCK=block,
    )  # fmt: skip
