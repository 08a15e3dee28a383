"""The X-ray loss and its gradient, beside TorchRef's kernel and the formula in plain torch.

Every row is timed by the wall clock, from the call until the device is idle, so Python's share is included. The
exception is the job of the kernels alone, which CUDA events time. An error is the worst gradient's, against float64,
over max(1/sigma, |gradient|).
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from regcli.bench.align_peers import load_outside
from regcli.bench.measure import Bench, Row
from regcli.companions import xray
from regcli.companions.xray import gpu as on_device
from regcli.companions.xray.inputs import Evaluation, gather
from regcli.core.arrays import Array
from regcli_kernels.runtime.gpu import Gpu

ON_GPU, ON_CPU = 10_000_000, 1_000_000
ENTRY_POINT = "ml_xray_loss_math_triton"
ROW_BYTES = 18  # three amplitudes and two flags in, a gradient out
_PROBES = 200_000
_BURST, _TURNS = 10, 5
_JOBS = {
    1: "tensors: one call, then wait",
    _BURST: f"tensors: {_BURST} calls, then wait (per call)",
}

Error = Callable[[Any], float]
Work = Callable[[], Any]


def reflections(count: int) -> tuple[Array, ...]:
    """fo, fc, sigma, centric and mask: Wilson amplitudes at 2 to 100 sigma, and a model that is 20% off."""
    rng = np.random.default_rng(0)
    fo = rng.rayleigh(100, count)
    amplitudes = fo, fo * np.abs(rng.normal(1, 0.2, count)), fo / 2 / 50 ** rng.random(count) + 0.1
    return (
        *(each.astype(np.float32) for each in amplitudes),
        rng.random(count) < 0.1,
        rng.random(count) < 0.95,
    )


def run(bench: Bench) -> tuple[int, list[Row]]:
    count = bench.points or (ON_GPU if bench.gpu else ON_CPU)
    arrays = reflections(count)
    due = xray.evaluate(
        *(each[:_PROBES].astype(np.float64) for each in arrays), device="cpu"
    ).gradient

    def error(gradient: Any) -> float:
        found = np.array(gradient[:_PROBES].tolist())
        return float(np.max(np.abs(found - due) / np.maximum(1 / arrays[2][:_PROBES], np.abs(due))))

    rows = [_kernels(bench, bench.gpu, arrays, error)] if bench.gpu else []
    try:
        rows += _on_tensors(bench, arrays, error)
    except (
        ImportError,
        AssertionError,
    ) as problem:  # the second is how torch says that it was built without CUDA
        rows.append(Row.not_run(_JOBS[1], "regcli", problem))
    for device in dict.fromkeys((bench.device, "cpu")):
        work = functools.partial(xray.evaluate, *arrays, device=device)
        row = bench.time(
            "NumPy arrays in and out", f"regcli, {device}", work, lambda r: error(r.gradient)
        )
        rows.append(
            row.within(
                (bench.limits.host_memory if device == "cpu" else bench.limits.arrival)(
                    ROW_BYTES * count
                )
            )
        )
    return count, rows


def _kernels(bench: Bench, gpu: Gpu, arrays: tuple[Array, ...], error: Error) -> Row:
    fo, fc, sigma, centric, mask = (
        gpu.upload(each, np.uint8 if each.dtype == bool else None) for each in arrays
    )
    terms = gather(fo, fc, sigma, centric, mask, None, None, None)
    out = Evaluation(gpu.empty(1, np.float64), gpu.empty(len(fo), np.float32), None)
    launch = functools.partial(
        on_device.launch, gpu, terms, out, gpu.empty(on_device.programs(len(fo)), np.float64)
    )

    def clock(work: Callable[[], object]) -> float:
        return gpu.seconds(lambda: [work() for _ in range(_BURST)]) / _BURST

    row = bench.time(
        "the kernels alone", "regcli", launch, lambda _: error(gpu.download(out.gradient)), clock
    )
    row.bytes_moved = ROW_BYTES * len(fo)
    return row


def _on_tensors(bench: Bench, arrays: tuple[Array, ...], error: Error) -> list[Row]:
    import torch

    fo, fc, *rest = (torch.from_numpy(each).to(bench.device) for each in arrays)
    leaf, small = fc.clone().requires_grad_(), fc[:1].clone().requires_grad_()
    wait = torch.cuda.current_stream(fo.device).synchronize if bench.gpu else lambda: None

    def fused(check: bool) -> Work:
        return lambda: xray.evaluate(fo, fc, *rest, check=check, device=bench.device).gradient

    def backward(loss: Callable[..., Any], **options: Any) -> Work:
        return lambda: torch.autograd.grad(loss(fo, leaf, *rest, **options), leaf)[0]

    works = {
        "regcli, fused": fused(True),
        "regcli, fused, check=False": fused(False),
        "regcli, autograd": backward(xray.loss, device=bench.device),
        "regcli, autograd, check=False": backward(xray.loss, device=bench.device, check=False),
        "plain torch, autograd": backward(functools.partial(_eager, torch)),
    }
    missing = []
    try:
        (original := backward(_original(bench)))()
        works["TorchRef, autograd"] = original
    except Exception as problem:
        missing.append(Row.not_run(_JOBS[1], "TorchRef, autograd", problem))
    errors = {name: error(work()) for name, work in works.items()}
    works["limit: autograd on the sum of one number"] = lambda: torch.autograd.grad(
        small.sum(), small
    )

    rows = []
    for calls in _JOBS if bench.gpu else [1]:
        for name, seconds in _in_turns(bench, works, calls, wait).items():
            moved = ROW_BYTES * len(fo) if name in errors else None
            rows.append(Row(_JOBS[calls], name, seconds, errors.get(name), moved))
        rows += missing if calls == 1 else []
    return rows


def _in_turns(
    bench: Bench, works: dict[str, Work], calls: int, wait: Work
) -> dict[str, list[float]]:
    """Seconds per call. The rows take turns, because the cost of waking autograd's thread drifts."""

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


def _original(bench: Bench) -> Callable[..., Any]:
    if not bench.gpu:
        raise RuntimeError("it needs a GPU")
    if (path := bench.outside(ENTRY_POINT)) is None:
        raise ImportError(f"give --against a Python file that has {ENTRY_POINT}")
    return load_outside(path, ENTRY_POINT)


def _eager(torch: Any, fo: Any, fc: Any, sigma: Any, centric: Any, mask: Any) -> Any:
    v = sigma * sigma
    z, square = 2 * fo * fc.abs() / v, (fo - fc.abs()) ** 2 / v
    rice = square - torch.log(2 * fo / v * torch.special.i0e(z))
    woolfson = square / 2 - torch.log((1 + torch.exp(-z)) / torch.sqrt(2 * math.pi * v))
    return torch.where(mask, torch.where(centric, woolfson, rice), 0).sum()
