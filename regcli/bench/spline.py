"""Splines: many cubics on knots of several spacings, a small linear job, and many queries per spline.

On a GPU every row is the whole Python call on data that is already there: the host's clock runs over a burst of calls
and the wait for the last. Each call of a burst has other queries, so it finds little of its data in the cache.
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

ORIGINAL = "polynomial_spline_eval_custom_cuda_kernel"
KNOTS, SMALL, QUERY_SETS, BURST = 300, 75_750, 8, 48
_SECTOR = 32  # the least that a GPU reads from memory, in bytes
_CHECKED = 2000  # splines whose results are compared with float64


class Case(NamedTuple):
    spacing: str
    splines: int
    terms: int = 4
    queries: int = 1

    def __str__(self) -> str:
        each = f", {self.queries:,} queries each" if self.queries > 1 else ""
        return f"{self.splines:,} {'cubic' if self.terms == 4 else 'linear'}, {self.spacing}{each}"

    @property
    def least_bytes(self) -> int:
        """x and y, and per query a sector of knots and one of coefficients, or else the whole tables."""
        return self.splines * (
            8 * self.queries + min(2 * _SECTOR * self.queries, 4 * KNOTS * (1 + self.terms))
        )


def run(bench: Bench) -> tuple[int, list[Row]]:
    size = bench.points or (1_000_000 if bench.gpu else 20_000)
    spacings = ("near-even", "near-even, own ranges", "random", "geometric", "clustered")
    cases = [Case(spacing, size) for spacing in (spacings if bench.gpu else spacings[:1])]
    cases += [
        Case("even", min(SMALL, size), terms=2),
        Case("random", max(size // 100, 1), queries=1000),
    ]
    rows = [row for case in cases for row in (_on_gpu if bench.gpu else _on_cpu)(bench, case)]
    if bench.gpu:
        torch.cuda.empty_cache()
    return size, rows


def make(case: Case, device: str) -> tuple[Any, Any, list[Any]]:
    """Knots, coefficients and sets of queries, in float32. Every piece is as likely to be asked as any other."""
    generator = torch.Generator(device).manual_seed(0)

    def uniform(*shape: int) -> Any:
        return torch.rand(shape, generator=generator, device=device)

    steps, noise = torch.arange(KNOTS, device=device), uniform(case.splines, KNOTS)
    if case.spacing == "geometric":
        knots = 1.05 ** (steps + 0.5 * noise)
    elif case.spacing in ("random", "clustered"):
        gaps = 0.01 - torch.log1p(-noise) if case.spacing == "random" else 1 + 3000 * (noise < 0.02)
        knots = gaps.cumsum(1).float() / 15
    else:
        knots = (steps + (0 if case.spacing == "even" else 0.5) * noise) / 15 - 10
        if case.spacing.endswith("own ranges"):
            knots = knots * (0.5 + uniform(case.splines, 1)) + 20 * uniform(case.splines, 1)
    sets = []
    for _ in range(QUERY_SETS):
        piece = (uniform(case.splines, case.queries) * (KNOTS - 1)).long().clamp(max=KNOTS - 2)
        x = torch.lerp(
            knots.gather(1, piece), knots.gather(1, piece + 1), 0.9 * uniform(*piece.shape)
        )
        sets.append(x.squeeze(1))
    return knots, uniform(case.splines, KNOTS - 1, case.terms), sets


def _checker(knots: Any, coeffs: Any, x: Any) -> Callable[[Any], float]:
    """The worst relative error in the last splines."""
    t, c, some = (array[-_CHECKED:].double().cpu().numpy() for array in (knots, coeffs, x))
    due = evaluate(t, c, some, device="numpy")
    return lambda y: float(np.abs(np.array(y[-_CHECKED:].tolist()) / due - 1).max())


def _on_gpu(bench: Bench, case: Case) -> list[Row]:
    job = str(case)
    try:
        knots, coeffs, sets = make(case, bench.device)
    except (RuntimeError, AssertionError) as problem:  # too little memory, or a torch without CUDA
        return [Row.not_run(job, "regcli", problem)]
    splines, error = Splines(knots, coeffs), _checker(knots, coeffs, sets[0])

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

    rows = [
        timed("regcli, Splines", splines, sets),
        timed("regcli, bare arrays", lambda x: evaluate(knots, coeffs, x, check=False), sets),
    ]
    if case.queries == 1:
        try:
            if (path := bench.outside(ORIGINAL)) is None:
                raise FileNotFoundError("name its folder with --against")
            if coeffs.numel() >= 1 << 31:
                raise OverflowError("its 32-bit offsets cannot reach this many splines")
            import cupy

            with cupy.cuda.KernelDevice(knots.device.index):
                original, (t, c, *theirs) = (
                    runpy.run_path(path)[ORIGINAL],
                    map(cupy.asarray, (knots, coeffs, *sets)),
                )
                rows.append(timed("original (CuPy)", lambda x: original(x, t, c), theirs))
        except Exception as problem:
            rows.append(Row.not_run(job, "original (CuPy)", problem))
    if case.spacing == "near-even":
        making = bench.time(
            f"{job}: making Splines, once", "regcli", lambda: Splines(knots, coeffs)
        )
        rows.append(making.within(bench.limits.memory(knots.nbytes + coeffs.nbytes)))
    return rows


def _on_cpu(bench: Bench, case: Case) -> list[Row]:
    job, (knots, coeffs, (x, *_)) = str(case), make(case, "cpu")
    error, (t, c, queries) = (
        _checker(knots, coeffs, x),
        (array.numpy() for array in (knots, coeffs, x)),
    )
    calls = {
        "regcli, Numba": functools.partial(Splines(t, c, device="numba"), queries),
        "regcli, NumPy": functools.partial(Splines(t, c, device="numpy"), queries),
        "regcli, torch": functools.partial(Splines(knots, coeffs), x),
    }
    rows = [bench.time(job, name, call, error) for name, call in calls.items()]
    for row in rows:
        row.bytes_moved = case.least_bytes

    def with_scipy() -> Callable[[], Any]:
        from scipy.interpolate import PPoly

        each = [PPoly(own.T, breaks) for breaks, own in zip(t, c, strict=True)]
        return lambda: np.array(
            [polynomial(some) for polynomial, some in zip(each, queries, strict=True)]
        )

    return [*rows, bench.peer(job, "SciPy, a PPoly each", with_scipy, error)]
