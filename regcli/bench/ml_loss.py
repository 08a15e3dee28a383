"""The X-ray loss and its gradient, beside TorchRef's kernel and the formula in plain torch.

Rows are timed by the wall clock, from the call until the device is idle, so Python's share is
included. Only "the kernels alone" is timed by CUDA events. An error is the worst gradient's,
against float64, over max(1/sigma, |gradient|).
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from regcli.bench.align_peers import load_outside
from regcli.bench.measure import Bench, Row
from regcli.companions import xray
from regcli.companions.xray import gpu
from regcli.companions.xray.inputs import Evaluation, gather
from regcli.core.arrays import Array
from regcli_kernels.runtime.gpu import Gpu

GPU_ROWS = 10_000_000
CPU_ROWS = 1_000_000
ENTRY_POINT = "ml_xray_loss_math_triton"  # TorchRef's function
ROW_BYTES = 18  # three amplitudes and two flags in, a gradient out
_CHECKED = 200_000  # rows whose gradient is compared with float64
_BURST = 10  # calls between two waits
_TURNS = 5
_JOBS = {
    1: "tensors: one call, then wait",
    _BURST: f"tensors: {_BURST} calls, then wait (per call)",
}

Error = Callable[[Any], float]
Work = Callable[[], Any]


def reflections(count: int) -> tuple[Array, ...]:
    """fo, fc, sigma, centric and mask: Wilson amplitudes at 2 to 100 sigma, and fc 20% off."""
    rng = np.random.default_rng(0)
    fo = rng.rayleigh(100, count)
    fc = fo * np.abs(rng.normal(1, 0.2, count))
    sigma = fo / 2 / 50 ** rng.random(count) + 0.1
    centric = rng.random(count) < 0.1
    mask = rng.random(count) < 0.95
    return fo.astype(np.float32), fc.astype(np.float32), sigma.astype(np.float32), centric, mask


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or (GPU_ROWS if bench.gpu else CPU_ROWS)
    arrays = reflections(count)
    error = _gradient_error(arrays)
    rows = [_kernels(bench, bench.gpu, arrays, error)] if bench.gpu else []
    try:
        rows += _on_tensors(bench, arrays, error)
    except (ImportError, AssertionError) as problem:  # a torch without CUDA raises the second
        rows.append(Row.not_run(_JOBS[1], "regcli", problem))
    for device in dict.fromkeys((bench.device, "cpu")):
        row = bench.time(
            "NumPy arrays in and out",
            f"regcli, {device}",
            functools.partial(xray.evaluate, *arrays, device=device),
            lambda result: error(result.gradient),
        )
        limit = bench.limits.host_memory if device == "cpu" else bench.limits.arrival
        rows.append(row.within(limit(ROW_BYTES * count)))
    return count, rows


def _gradient_error(arrays: tuple[Array, ...]) -> Error:
    doubles = [array[:_CHECKED].astype(np.float64) for array in arrays]
    expected = xray.evaluate(*doubles, device="cpu").gradient
    sigma = arrays[2][:_CHECKED]
    scale = np.maximum(1 / sigma, np.abs(expected))

    def error(gradient: Any) -> float:
        found = np.array(gradient[:_CHECKED].tolist())
        return float(np.max(np.abs(found - expected) / scale))

    return error


def _kernels(bench: Bench, device: Gpu, arrays: tuple[Array, ...], error: Error) -> Row:
    fo, fc, sigma = (device.upload(array) for array in arrays[:3])
    centric, mask = (device.upload(array, np.uint8) for array in arrays[3:])
    terms = gather(fo, fc, sigma, centric, mask, None, None, None)
    out = Evaluation(device.empty(1, np.float64), device.empty(len(fo), np.float32), None)
    partials = device.empty(gpu.programs(len(fo)), np.float64)
    launch = functools.partial(gpu.launch, device, terms, out, partials)

    def clock(work: Callable[[], object]) -> float:
        return device.seconds(lambda: [work() for _ in range(_BURST)]) / _BURST

    row = bench.time(
        "the kernels alone", "regcli", launch, lambda _: error(device.download(out.gradient)), clock
    )
    row.bytes_moved = ROW_BYTES * len(fo)
    return row


def _on_tensors(bench: Bench, arrays: tuple[Array, ...], error: Error) -> list[Row]:
    import torch

    fo, fc, *rest = (torch.from_numpy(array).to(bench.device) for array in arrays)
    leaf = fc.clone().requires_grad_()
    one_number = fc[:1].clone().requires_grad_()
    wait = torch.cuda.current_stream(fo.device).synchronize if bench.gpu else lambda: None

    def fused(check: bool) -> Work:
        return lambda: xray.evaluate(fo, fc, *rest, check=check, device=bench.device).gradient

    def backward(loss: Callable[..., Any], **options: Any) -> Work:
        return lambda: torch.autograd.grad(loss(fo, leaf, *rest, **options), leaf)[0]

    def autograd_alone() -> Any:
        return torch.autograd.grad(one_number.sum(), one_number)

    works = {
        "regcli, fused": fused(True),
        "regcli, fused, check=False": fused(False),
        "regcli, autograd": backward(xray.loss, device=bench.device),
        "regcli, autograd, check=False": backward(xray.loss, device=bench.device, check=False),
        "plain torch, autograd": backward(functools.partial(_plain_torch, torch)),
    }
    not_run = []
    try:
        torchref = backward(_torchref(bench))
        torchref()
        works["TorchRef, autograd"] = torchref
    except Exception as problem:
        not_run.append(Row.not_run(_JOBS[1], "TorchRef, autograd", problem))
    errors = {name: error(work()) for name, work in works.items()}
    works["limit: autograd on the sum of one number"] = autograd_alone

    def timed(calls: int) -> Iterator[Row]:
        for name, seconds in _in_turns(bench, works, calls, wait).items():
            moved = ROW_BYTES * len(fo) if name in errors else None
            yield Row(_JOBS[calls], name, seconds, errors.get(name), moved)

    rows = [*timed(1), *not_run]
    if bench.gpu:
        rows += timed(_BURST)
    return rows


def _in_turns(
    bench: Bench, works: dict[str, Work], calls: int, wait: Work
) -> dict[str, list[float]]:
    """Seconds per call. The rows take turns, since the cost of waking autograd's thread drifts."""

    def clock(work: Work) -> float:
        wait()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - began) / calls

    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(_TURNS if bench.gpu else 1):
        for name, work in works.items():
            seconds[name] += bench.time(_JOBS[calls], name, work, clock=clock).seconds
    return seconds


def _torchref(bench: Bench) -> Callable[..., Any]:
    if not bench.gpu:
        raise RuntimeError("it needs a GPU")
    path = bench.outside(ENTRY_POINT)
    if path is None:
        raise ImportError(f"give --against a Python file that has {ENTRY_POINT}")
    return load_outside(path, ENTRY_POINT)


def _plain_torch(torch: Any, fo: Any, fc: Any, sigma: Any, centric: Any, mask: Any) -> Any:
    v = sigma * sigma
    z = 2 * fo * fc.abs() / v
    square = (fo - fc.abs()) ** 2 / v
    rice = square - torch.log(2 * fo / v * torch.special.i0e(z))
    woolfson = square / 2 - torch.log((1 + torch.exp(-z)) / torch.sqrt(2 * math.pi * v))
    return torch.where(mask, torch.where(centric, woolfson, rice), 0).sum()
