"""The launches that make up each pass.

`arrays` are x and theta, and w and b if there are any. On the device a bfloat16 array is uint16,
and its gradient is float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from regcli.companions.qkan.inputs import Circuit, Group, Job, bfloat16_bits, from_bfloat16
from regcli.core.arrays import Array
from regcli_kernels.runtime.device import DeviceArray, KernelDevice

TILE = 128  # outputs that a program computes in one pass
_MIN_PASSES = 8  # so that a program repays the cost of loading its parameters
_MAX_PASSES = 1 << 12  # so that a float32 sum stays accurate

Launch = Callable[[], None]


class _Plan(NamedTuple):
    chunks: int  # of the samples
    bands: int  # of the outputs
    programs: int
    sizes: tuple[Any, ...]
    options: dict[str, Any]


def forward(device: KernelDevice, job: Job) -> Array:
    """Host arrays in and out."""
    arrays = [_upload(device, job, array) for array in job.arrays]
    y = device.empty(job.circuit.shape, arrays[0].dtype)
    forward_launch(device, job.circuit, arrays, y)()
    values = device.download(y)
    return from_bfloat16(values) if job.precision == "bfloat16" else values


def backward(device: KernelDevice, job: Job, gy: Array) -> list[Array]:
    """Host arrays in and out."""
    upstream = _upload(device, job, gy)
    arrays = [_upload(device, job, array) for array in job.arrays]
    gradients = [device.empty(array.shape, array.dtype) for array in job.arrays]
    scratch = device.empty(scratch_size(device, job.circuit, job.precision == "float64"), gy.dtype)
    for launch in backward_launches(device, job.circuit, arrays, upstream, gradients, scratch):
        launch()
    return [device.download(gradient) for gradient in gradients]


def _upload(device: KernelDevice, job: Job, array: Array) -> DeviceArray:
    return device.upload(bfloat16_bits(array) if job.precision == "bfloat16" else array)


def forward_launch(
    device: KernelDevice, circuit: Circuit, arrays: Sequence[DeviceArray], y: DeviceArray
) -> Launch:
    plan = _plan(circuit, TILE, device.multiprocessors, False, y.dtype.itemsize == 8)
    return _bind_circuit(device, plan, arrays, y, y, y)  # it ignores the two gradient arguments


def scratch_size(device: KernelDevice, circuit: Circuit, double: bool) -> int:
    plan = _plan(circuit, TILE, device.multiprocessors, True, double)
    x_sums, chunk_sums = _count_partial_sums(circuit, plan)
    return x_sums + plan.chunks * chunk_sums


def backward_launches(
    device: KernelDevice,
    circuit: Circuit,
    arrays: Sequence[DeviceArray],
    gy: DeviceArray,
    gradients: Sequence[DeviceArray],
    scratch: DeviceArray,
) -> list[Launch]:
    """The launches that fill a gradient for each of `arrays`.

    `scratch` has `scratch_size` elements of the gradients' type. It takes each band's partial sums
    for x, if there are several bands, and then each chunk's for the parameters.
    """
    samples, outputs, inputs = circuit.shape
    gx, *parameter_gradients = gradients
    plan = _plan(circuit, TILE, device.multiprocessors, True, gy.dtype.itemsize == 8)
    x_sums, chunk_sums = _count_partial_sums(circuit, plan)
    x_out = scratch if x_sums else gx
    launches = [_bind_circuit(device, plan, arrays, gy, x_out, scratch[x_sums:])]
    if x_sums:
        shape = (1, samples, inputs)
        stride = samples * inputs
        launches.append(_bind_total(device, scratch, gx, plan.bands, stride, shape, shape[1:]))

    layouts = [(circuit.thetas, circuit.theta_group)]
    if circuit.w_group:
        layouts += [(circuit.rounds, circuit.w_group), (circuit.rounds, circuit.w_group)]
    offset = x_sums
    for gradient, (parameters, group) in zip(parameter_gradients, layouts, strict=True):
        shape = (parameters, outputs, inputs)
        sums = scratch[offset:]
        launches.append(_bind_total(device, sums, gradient, plan.chunks, chunk_sums, shape, group))
        offset += parameters * outputs * inputs
    return launches


@functools.lru_cache(256)
def _plan(circuit: Circuit, tile: int, multiprocessors: int, backward: bool, double: bool) -> _Plan:
    """A program takes a tile of edges through a chunk of the samples, a few in each pass."""
    samples, outputs, inputs = circuit.shape
    ansatz = circuit.ansatz
    columns = min(_next_power_of_two(inputs), 32)
    rows = min(_next_power_of_two(outputs), tile // columns)
    samples_per_pass = tile // (rows * columns)
    bands = -(-outputs // rows)
    tiles = bands * -(-inputs // columns)

    warps = _warps(circuit, backward, double)
    resident_warps = 32 if ansatz.sinusoid else 16  # per multiprocessor, as measured on an H100
    chunks_to_fill_gpu = max(multiprocessors * resident_warps // (tiles * warps), 1)
    passes = -(-samples // (chunks_to_fill_gpu * samples_per_pass))
    chunk = samples_per_pass * min(max(passes, _MIN_PASSES), _MAX_PASSES)
    chunks = max(-(-samples // chunk), 1)

    edge_sizes = (outputs, inputs, *circuit.theta_group, *(circuit.w_group or (1, 1)))
    sizes = (samples, chunk, *map(np.int32, edge_sizes))
    options = {
        "warps": warps,
        "FIRST": ansatz.first,
        "SECOND": ansatz.second,
        "DATA": ansatz.data,
        "ARCCOS": ansatz.arccos,
        "ROUNDS": circuit.rounds,
        "THETAS": circuit.thetas,
        "PRE": circuit.w_group is not None,
        "FAST": circuit.fast_measure,
        "BACKWARD": backward,
        "SAMPLES": samples_per_pass,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    return _Plan(chunks, bands, chunks * tiles, sizes, options)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _warps(circuit: Circuit, backward: bool, double: bool) -> int:
    """A lane takes four edges, or fewer if their parameters and sums exceed its registers."""
    words = 1 if circuit.ansatz.sinusoid else circuit.rounds
    if double:
        words *= 2
    if backward:
        words *= 2
    if words <= 8:
        return 1
    return 2 if words <= 16 else 4


def _count_partial_sums(circuit: Circuit, plan: _Plan) -> tuple[int, int]:
    """How many there are for x, and how many for the parameters in each chunk."""
    samples, outputs, inputs = circuit.shape
    x_sums = plan.bands * samples * inputs if plan.bands > 1 else 0
    parameters = circuit.thetas + (2 * circuit.rounds if circuit.w_group else 0)
    return x_sums, parameters * outputs * inputs


def _bind_circuit(
    device: KernelDevice, plan: _Plan, arrays: Sequence[DeviceArray], *others: DeviceArray
) -> Launch:
    x, theta, *preactivations = arrays
    w, b = preactivations or (x, x)  # without PRE, the kernel does not read them
    arguments = (x, theta, w, b, *others, *plan.sizes)
    return device.bind("qkan.circuit", plan.programs, *arguments, **plan.options)


def _bind_total(
    device: KernelDevice,
    sums: DeviceArray,
    out: DeviceArray,
    count: int,
    stride: int,
    shape: tuple[int, int, int],
    group: Group,
) -> Launch:
    """Add `count` arrays of `shape` that lie `stride` apart, and the edges that share an entry."""
    entries = group[0] * group[1]
    long_sums = shape[1] * shape[2] >= 16 * entries or count > 256
    terms, block = (512, 4) if long_sums else (16, 128)
    programs = -(-shape[0] * entries // block)
    arguments = (sums, out, count, stride, *shape, *group)
    return device.bind(
        "qkan.total", programs, *arguments, GROUPED=group != shape[1:], TERMS=terms, BLOCK=block
    )
