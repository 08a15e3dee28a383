"""Splines: many cubics on knots of several spacings, a small linear job, and many queries each.

On a GPU every row is the whole Python call on data that is already there: the host's clock runs
over a burst of calls and the wait for the last. Each call of a burst has other queries, so it finds
little of its data in the cache.
"""

from __future__ import annotations

import functools
import itertools
import runpy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from regcli.bench.measure import Bench, Row
from regcli.bench.timing import wall_clock
from regcli.companions.spline import Splines, evaluate

ORIGINAL = "polynomial_spline_eval_custom_cuda_kernel"  # the function of the CuPy gist
KNOTS = 300
SMALL = 75_750  # splines in the linear job
QUERY_SETS = 8
BURST = 48  # calls between two waits
_SECTOR = 32  # the least that a GPU reads from memory, in bytes
_CHECKED = 2000  # splines whose results are compared with float64


class Case(NamedTuple):
    spacing: str
    splines: int
    terms: int = 4
    queries: int = 1

    def __str__(self) -> str:
        kind = "cubic" if self.terms == 4 else "linear"
        each = f", {self.queries:,} queries each" if self.queries > 1 else ""
        return f"{self.splines:,} {kind}, {self.spacing}{each}"

    @property
    def least_bytes(self) -> int:
        """x and y, and per query a sector of each table, up to the whole tables."""
        sectors = 2 * _SECTOR * self.queries
        tables = 4 * KNOTS * (1 + self.terms)
        return self.splines * (8 * self.queries + min(sectors, tables))


def run(bench: Bench) -> tuple[int, list[Row]]:
    size = bench.points or (1_000_000 if bench.gpu else 20_000)
    spacings = ["near-even"]
    if bench.gpu:
        spacings += ["near-even, own ranges", "random", "geometric", "clustered"]
    cases = [Case(spacing, size) for spacing in spacings]
    cases.append(Case("even", min(SMALL, size), terms=2))
    cases.append(Case("random", max(size // 100, 1), queries=1000))
    measure = _on_gpu if bench.gpu else _on_cpu
    rows = [row for case in cases for row in measure(bench, case)]
    if bench.gpu:
        torch.cuda.empty_cache()
    return size, rows


def make(case: Case, device: str) -> tuple[Any, Any, list[Any]]:
    """Knots, coefficients and sets of queries, in float32. Every segment is equally likely."""
    generator = torch.Generator(device).manual_seed(0)

    def uniform(*shape: int) -> Any:
        return torch.rand(shape, generator=generator, device=device)

    steps = torch.arange(KNOTS, device=device)
    noise = uniform(case.splines, KNOTS)
    if case.spacing == "geometric":
        knots = 1.05 ** (steps + 0.5 * noise)
    elif case.spacing in ("random", "clustered"):
        gaps = 0.01 - torch.log1p(-noise) if case.spacing == "random" else 1 + 3000 * (noise < 0.02)
        knots = gaps.cumsum(1).float() / 15
    else:
        jitter = 0 if case.spacing == "even" else 0.5
        knots = (steps + jitter * noise) / 15 - 10
        if case.spacing.endswith("own ranges"):
            knots = knots * (0.5 + uniform(case.splines, 1)) + 20 * uniform(case.splines, 1)
    query_sets = []
    for _ in range(QUERY_SETS):
        segment = (uniform(case.splines, case.queries) * (KNOTS - 1)).long().clamp(max=KNOTS - 2)
        left = knots.gather(1, segment)
        right = knots.gather(1, segment + 1)
        query_sets.append(torch.lerp(left, right, 0.9 * uniform(*segment.shape)).squeeze(1))
    return knots, uniform(case.splines, KNOTS - 1, case.terms), query_sets


def _error_of(knots: Any, coeffs: Any, x: Any) -> Callable[[Any], float]:
    """The worst relative error in the last splines."""
    doubles = [tensor[-_CHECKED:].double().cpu().numpy() for tensor in (knots, coeffs, x)]
    expected = evaluate(*doubles, device="numpy")
    return lambda y: float(np.abs(np.array(y[-_CHECKED:].tolist()) / expected - 1).max())


def _on_gpu(bench: Bench, case: Case) -> list[Row]:
    job = str(case)
    try:
        knots, coeffs, query_sets = make(case, bench.device)
    except (RuntimeError, AssertionError) as problem:  # too little memory, or a torch without CUDA
        return [Row.not_run(job, "regcli", problem)]
    splines = Splines(knots, coeffs)
    error = _error_of(knots, coeffs, query_sets[0])

    def timed(name: str, call: Callable[[Any], Any], queries: list[Any]) -> Row:
        def burst() -> None:
            for x in itertools.islice(itertools.cycle(queries), BURST):
                call(x)
            torch.cuda.synchronize(bench.device)

        row = bench.time(
            job, name, lambda: call(queries[0]), error, lambda _: wall_clock(burst) / BURST
        )
        row.bytes_moved = case.least_bytes
        return row

    def time_original(name: str) -> Row:
        path = bench.outside(ORIGINAL)
        if path is None:
            raise FileNotFoundError("name its folder with --against")
        if coeffs.numel() >= 1 << 31:
            raise OverflowError("its 32-bit offsets cannot reach this many splines")
        import cupy

        with cupy.cuda.Device(knots.device.index):
            original = runpy.run_path(path)[ORIGINAL]
            cupy_knots, cupy_coeffs, *cupy_sets = map(cupy.asarray, (knots, coeffs, *query_sets))
            return timed(name, lambda x: original(x, cupy_knots, cupy_coeffs), cupy_sets)

    rows = [
        timed("regcli, Splines", splines, query_sets),
        timed("regcli, bare arrays", lambda x: evaluate(knots, coeffs, x, check=False), query_sets),
    ]
    if case.queries == 1:
        peer = "original (CuPy)"
        try:
            rows.append(time_original(peer))
        except Exception as problem:
            rows.append(Row.not_run(job, peer, problem))
    if case.spacing == "near-even":
        row = bench.time(f"{job}: making Splines, once", "regcli", lambda: Splines(knots, coeffs))
        rows.append(row.within(bench.limits.memory(knots.nbytes + coeffs.nbytes)))
    return rows


def _on_cpu(bench: Bench, case: Case) -> list[Row]:
    job = str(case)
    knots, coeffs, query_sets = make(case, "cpu")
    x = query_sets[0]
    error = _error_of(knots, coeffs, x)
    tables = (knots.numpy(), coeffs.numpy())
    queries = x.numpy()
    calls = {
        "regcli, Numba": functools.partial(Splines(*tables, device="numba"), queries),
        "regcli, NumPy": functools.partial(Splines(*tables, device="numpy"), queries),
        "regcli, torch": functools.partial(Splines(knots, coeffs), x),
    }
    rows = [bench.time(job, name, call, error) for name, call in calls.items()]
    for row in rows:
        row.bytes_moved = case.least_bytes

    def prepare_scipy() -> Callable[[], Any]:
        from scipy.interpolate import PPoly

        polynomials = [PPoly(c.T, breakpoints) for breakpoints, c in zip(*tables, strict=True)]
        return lambda: np.array([p(own) for p, own in zip(polynomials, queries, strict=True)])

    return [*rows, bench.peer(job, "SciPy, a PPoly each", prepare_scipy, error)]
