"""QKAN activations beside QKAN's `flash_exact_solver`, where that package is installed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regcli.bench.measure import Bench, Row
from regcli.bench.timing import wall_clock
from regcli.companions import qkan
from regcli.companions.choices import ANSATZES
from regcli.core.arrays import Array

WIDTH, ROUNDS, CHECKED = (
    64,
    3,
    32,
)  # inputs and outputs; rounds; the samples whose y is compared with float64


class Case(NamedTuple):
    ansatz: str
    backward: bool
    pre: bool = False
    dtype: str = "float32"

    @property
    def job(self) -> str:
        passes = "forward and backward" if self.backward else "forward"
        return f"{self.ansatz}{' with w and b' * self.pre}, {self.dtype}, {passes}"

    def arrays(self, batch: int) -> list[Array]:
        """x, theta, w, b and gy."""
        ansatz, edges, normal = (
            ANSATZES[self.ansatz],
            (WIDTH, WIDTH),
            np.random.default_rng(0).standard_normal,
        )
        shapes = [
            (batch, WIDTH),
            (*edges, ROUNDS + (not ansatz.sinusoid), ansatz.width),
            *[(*edges, ROUNDS)] * 2,
        ]
        return [
            normal(shape, np.float32)
            for shape in (*shapes, (batch if self.backward else 0, *edges))
        ]

    def error(self, arrays: list[Array]) -> Callable[[Array], float]:
        x, *parameters = arrays[: 4 if self.pre else 2]
        due = qkan.activations(
            x[:CHECKED], *parameters, ansatz=self.ansatz, dtype="float64", device="cpu"
        )
        return lambda y: float(np.abs(y - due).max())

    def bytes_moved(self, batch: int) -> int:
        """y written once and gy read once; the rest is small beside them."""
        return batch * WIDTH * WIDTH * (2 if self.dtype == "bfloat16" else 4) * (1 + self.backward)


MAIN_CASES = (Case("pz", False), Case("pz", True), Case("real", True))  # these get every clock
CASES = (
    *MAIN_CASES, Case("pz", False, True), Case("pz", True, True), Case("rpz", True, True),
    Case("pz", True, dtype="bfloat16"),
)  # fmt: skip
CLOCKS = ("in a loop", "one call", "GPU time", "in a loop, autograd on the calling thread")
_LOOP, _LONG_SECONDS = 10, 0.02  # calls in a loop, unless one takes this long
_BUSY_CYCLES = 10_000_000  # keep the GPU waiting for about 5 ms, while the host queues a call


def run(bench: Bench) -> tuple[int, list[Row]]:
    batch = max((bench.points or (1 << 24 if bench.gpu else 1 << 20)) // WIDTH**2, 1)
    cases = CASES if bench.gpu else [case for case in CASES if case.dtype == "float32"]
    return batch * WIDTH**2, [
        row for case in cases for row in (_on_gpu if bench.gpu else _on_cpu)(bench, case, batch)
    ]


def _on_cpu(bench: Bench, case: Case, batch: int) -> list[Row]:
    *arrays, gy = case.arrays(batch)
    used = arrays[: 4 if case.pre else 2]

    def work() -> Array:
        if case.backward:
            qkan.gradients(*used, gy=gy, ansatz=case.ansatz, device="cpu")
        return qkan.activations(*used, ansatz=case.ansatz, device="cpu")[:CHECKED]

    row = bench.time(case.job, "regcli, NumPy", work, case.error(arrays))
    row.bytes_moved = case.bytes_moved(batch)

    def in_torch() -> Callable[[], Array]:
        """QKAN's fused solver needs a GPU."""
        torch, solver = (
            importlib.import_module("torch"),
            importlib.import_module("qkan.solver").torch_exact_solver,
        )
        leaves = [torch.from_numpy(array).requires_grad_(case.backward) for array in arrays]

        def step() -> Array:
            y = solver(
                *leaves,
                ROUNDS,
                ansatz=case.ansatz,
                preacts_trainable=case.pre,
                out_dim=WIDTH,
                device="cpu",
            )
            if case.backward:
                torch.autograd.grad(y, leaves[: len(used)], torch.from_numpy(gy))
            return y.detach()[:CHECKED].numpy()

        return step

    return [row, bench.peer(case.job, "QKAN torch_exact_solver", in_torch, case.error(arrays))]


def _on_gpu(bench: Bench, case: Case, batch: int) -> list[Row]:
    """Both solvers get the same tensors and the same clocks.

    "In a loop" is the wall time per call of calls in a row, and "one call" runs from an idle GPU to an idle GPU; both
    include Python and autograd. "GPU time" lies between two events, with the call queued before the GPU gets to it.
    """
    import torch

    dtype, arrays = getattr(torch, case.dtype), case.arrays(batch)
    *leaves, gy = (torch.from_numpy(array).to(bench.device, dtype) for array in arrays)
    error = case.error([leaf.float().cpu().numpy() for leaf in leaves])
    wanted = [leaf.requires_grad_(case.backward) for leaf in leaves[: 4 if case.pre else 2]]
    options = {
        "ansatz": case.ansatz,
        "preacts_trainable": case.pre,
        "out_dim": WIDTH,
        "dtype": dtype,
    }

    def measured(name: str, solver: Callable[..., Any], real: bool = True) -> list[Row]:
        def step() -> Any:
            y = solver(*leaves, ROUNDS, **options)
            if case.backward:
                torch.autograd.grad(y, wanted, gy, allow_unused=not real)
            return y

        missed = error(step().detach()[:CHECKED].float().cpu().numpy()) if real else None
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        calls = 1 if _per_call(torch, step, 1) > _LONG_SECONDS else _LOOP
        memory = torch.cuda.max_memory_allocated() - held
        clocks: list[Any] = [
            lambda work: _per_call(torch, work, calls),
            lambda work: _per_call(torch, work, 1),
            (lambda work: _gpu_time(torch, work)) if real else None,
            (lambda work: _on_one_thread(torch, work, calls)) if case.backward else None,
        ]
        timed = list(zip(CLOCKS, clocks, strict=True))[: None if case in MAIN_CASES else 1]
        rows = [
            bench.time(f"{case.job}: {how}", name, step, clock=clock)
            for how, clock in timed
            if clock
        ]
        for row in rows if real else ():
            row.error, row.memory, row.bytes_moved = missed, memory, case.bytes_moved(batch)
        return rows

    with torch.cuda.device(bench.device):
        rows, peer = measured("regcli", qkan.flash_exact_solver), "QKAN flash_exact_solver"
        try:
            rows += measured(peer, importlib.import_module("qkan.solver").flash_exact_solver)
        except Exception as problem:
            rows.append(Row.not_run(rows[0].job, peer, problem))
        if case.backward:
            rows += measured(
                "limit: an empty autograd function", _empty_solver(torch, gy), real=False
            )
    return sorted(rows, key=lambda row: CLOCKS.index(row.job.split(": ")[1]))


def _per_call(torch: Any, work: Callable[[], object], calls: int) -> float:
    def loop() -> None:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return wall_clock(loop) / calls


def _on_one_thread(torch: Any, work: Callable[[], object], calls: int) -> float:
    """Without the hand-over to autograd's worker thread and back."""
    with torch.autograd.set_multithreading_enabled(False):
        return _per_call(torch, work, calls)


def _gpu_time(torch: Any, work: Callable[[], object]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_BUSY_CYCLES)
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3


def _empty_solver(torch: Any, like: Any) -> Callable[..., Any]:
    """What autograd costs by itself: this allocates y and launches nothing."""

    class Empty(torch.autograd.Function):  # type: ignore[misc]
        forward = staticmethod(lambda context, x: torch.empty_like(like))
        backward = staticmethod(lambda context, gy: None)

    return lambda x, *_, **__: Empty.apply(x)
