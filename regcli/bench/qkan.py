"""QKAN activations beside QKAN's `flash_exact_solver`, where that package is installed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regcli.bench.measure import Bench, Row
from regcli.bench.timing import Clock, wall_clock
from regcli.companions import qkan
from regcli.companions.choices import ANSATZES
from regcli.core.arrays import Array

WIDTH = 64  # inputs, and also outputs
ROUNDS = 3
CHECKED = 32  # samples whose y is compared with float64


class Case(NamedTuple):
    ansatz: str
    backward: bool
    preactivations: bool = False
    dtype: str = "float32"

    @property
    def job(self) -> str:
        circuit = f"{self.ansatz} with w and b" if self.preactivations else self.ansatz
        passes = "forward and backward" if self.backward else "forward"
        return f"{circuit}, {self.dtype}, {passes}"

    def arrays(self, batch: int) -> list[Array]:
        """x, theta, w, b and gy."""
        ansatz = ANSATZES[self.ansatz]
        shapes = [
            (batch, WIDTH),
            (WIDTH, WIDTH, ROUNDS + ansatz.closing_sets, ansatz.width),
            (WIDTH, WIDTH, ROUNDS),
            (WIDTH, WIDTH, ROUNDS),
            (batch if self.backward else 0, WIDTH, WIDTH),
        ]
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    def used(self, arrays: list[Any]) -> list[Any]:
        """Those of x, theta, w and b that the circuit reads."""
        return arrays[:4] if self.preactivations else arrays[:2]

    def error(self, arrays: list[Array]) -> Callable[[Array], float]:
        x, *parameters = self.used(arrays)
        expected = qkan.activations(
            x[:CHECKED], *parameters, ansatz=self.ansatz, dtype="float64", device="cpu"
        )
        return lambda y: float(np.abs(y - expected).max())

    def bytes_moved(self, batch: int) -> int:
        """y is written once and gy read once. The rest is small beside them."""
        y_bytes = batch * WIDTH * WIDTH * (2 if self.dtype == "bfloat16" else 4)
        return 2 * y_bytes if self.backward else y_bytes


# These get every clock, and the other cases only the first.
MAIN_CASES = (Case("pz", backward=False), Case("pz", backward=True), Case("real", backward=True))
CASES = (
    *MAIN_CASES,
    Case("pz", backward=False, preactivations=True),
    Case("pz", backward=True, preactivations=True),
    Case("rpz", backward=True, preactivations=True),
    Case("pz", backward=True, dtype="bfloat16"),
)
CLOCKS = ("in a loop", "one call", "GPU time", "in a loop, autograd on the calling thread")
_LOOP_CALLS = 10
_SLOW_SECONDS = 0.02  # a call that takes longer is not looped
_BUSY_CYCLES = 10_000_000  # keep the GPU waiting for about 5 ms, while the host queues a call


def run(bench: Bench) -> tuple[int, list[Row]]:
    outputs = bench.points or (1 << 24 if bench.gpu else 1 << 20)
    batch = max(outputs // WIDTH**2, 1)
    rows = []
    for case in CASES:
        if bench.gpu:
            rows += _on_gpu(bench, case, batch)
        elif case.dtype == "float32":
            rows += _on_cpu(bench, case, batch)
    return batch * WIDTH**2, rows


def _on_cpu(bench: Bench, case: Case, batch: int) -> list[Row]:
    *arrays, gy = case.arrays(batch)
    used = case.used(arrays)
    error = case.error(arrays)

    def work() -> Array:
        if case.backward:
            qkan.gradients(*used, gy=gy, ansatz=case.ansatz, device="cpu")
        return qkan.activations(*used, ansatz=case.ansatz, device="cpu")[:CHECKED]

    row = bench.time(case.job, "regcli, NumPy", work, error)
    row.bytes_moved = case.bytes_moved(batch)

    def prepare_peer() -> Callable[[], Array]:
        """QKAN's plain torch solver, since its fused one needs a GPU."""
        import torch

        solver = importlib.import_module("qkan.solver").torch_exact_solver
        leaves = [torch.from_numpy(array).requires_grad_(case.backward) for array in arrays]

        def step() -> Array:
            y = solver(*leaves, ROUNDS, **_solver_options(case), device="cpu")
            if case.backward:
                torch.autograd.grad(y, case.used(leaves), torch.from_numpy(gy))
            return y.detach()[:CHECKED].numpy()

        return step

    return [row, bench.peer(case.job, "QKAN torch_exact_solver", prepare_peer, error)]


def _solver_options(case: Case) -> dict[str, Any]:
    return {"ansatz": case.ansatz, "preacts_trainable": case.preactivations, "out_dim": WIDTH}


def _on_gpu(bench: Bench, case: Case, batch: int) -> list[Row]:
    """Both solvers get the same tensors and the same clocks.

    "In a loop" is the wall time per call of calls in a row, and "one call" runs from an idle GPU to
    an idle GPU; both include Python and autograd. "GPU time" lies between two events, with the call
    queued before the GPU gets to it.
    """
    import torch

    dtype = getattr(torch, case.dtype)
    *leaves, gy = (torch.from_numpy(array).to(bench.device, dtype) for array in case.arrays(batch))
    error = case.error([leaf.float().cpu().numpy() for leaf in leaves])
    used = [leaf.requires_grad_(case.backward) for leaf in case.used(leaves)]
    options = _solver_options(case) | {"dtype": dtype}

    def measure(name: str, solver: Callable[..., Any], empty: bool = False) -> list[Row]:
        """An `empty` solver computes nothing, so it has no error and no GPU time."""

        def step() -> Any:
            y = solver(*leaves, ROUNDS, **options)
            if case.backward:
                torch.autograd.grad(y, used, gy, allow_unused=empty)
            return y

        worst = None if empty else error(step().detach()[:CHECKED].float().cpu().numpy())
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        calls = 1 if _per_call(torch, step, 1) > _SLOW_SECONDS else _LOOP_CALLS
        memory = torch.cuda.max_memory_allocated() - allocated

        in_a_loop, one_call, gpu_time, on_one_thread = CLOCKS
        clocks: dict[str, Clock] = {in_a_loop: lambda work: _per_call(torch, work, calls)}
        if case in MAIN_CASES:
            clocks[one_call] = lambda work: _per_call(torch, work, 1)
            if not empty:
                clocks[gpu_time] = lambda work: _gpu_time(torch, work)
            if case.backward:
                clocks[on_one_thread] = lambda work: _on_one_thread(torch, work, calls)
        rows = []
        for how, clock in clocks.items():
            row = bench.time(f"{case.job}: {how}", name, step, clock=clock)
            if not empty:
                row.error = worst
                row.memory = memory
                row.bytes_moved = case.bytes_moved(batch)
            rows.append(row)
        return rows

    with torch.cuda.device(bench.device):
        rows = measure("regcli", qkan.flash_exact_solver)
        peer = "QKAN flash_exact_solver"
        try:
            rows += measure(peer, importlib.import_module("qkan.solver").flash_exact_solver)
        except Exception as problem:
            rows.append(Row.not_run(rows[0].job, peer, problem))
        if case.backward:
            limit = "limit: an empty autograd function"
            rows += measure(limit, _empty_solver(torch, gy), empty=True)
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
        forward = staticmethod(lambda ctx, x: torch.empty_like(like))
        backward = staticmethod(lambda ctx, gy: None)

    return lambda x, *_, **__: Empty.apply(x)
