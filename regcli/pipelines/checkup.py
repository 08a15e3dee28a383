"""Trying each backend on a small job whose answer is known."""

from __future__ import annotations

from typing import Any

import numpy as np

from regcli.backends import machine
from regcli.backends.choice import Request
from regcli.core.errors import MachineError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Listener, Stages
from regcli.pipelines.inputs import Inputs
from regcli.pipelines.pair import align_pair
from regcli_kernels import cache


def check_machine(device: str | None, tell: Listener) -> dict[str, Any]:
    request = Request.parse(Options(device=device).device)
    ordinal, cache_problem = request.ordinal or 0, cache.why_unwritable()
    problems = {name: _try(name, tell) for name in ("numpy", "numba")} | {"cuda": _try(f"cuda:{ordinal}", tell)}
    details = {"numpy": "small jobs", "numba": machine.cpu(), "cuda": problems["cuda"] or machine.gpu(ordinal)}
    checks = {name: {"ok": not problems[name], "detail": problems[name] or details[name]} for name in problems}
    checks["cache"] = {"ok": not cache_problem, "detail": cache_problem or str(cache.folder())}
    return {
        "ok": not problems.get(request.kind, problems["numpy"] or problems["numba"]),
        "auto": "cpu" if problems["cuda"] or cache_problem else "cuda:0",
        "checks": checks,
        "versions": machine.versions(),
    }


def _try(device: str, tell: Listener) -> str | None:
    """What went wrong, if anything."""
    truth = Sim3(1.5, rotation_about([0.3, -0.2, 0.9]), np.array([1.0, 2.0, 3.0]))
    source = np.random.default_rng(0).normal(size=(4096, 3)).astype(np.float32)
    inputs = Inputs(source, truth.apply(source).astype(np.float32))
    try:
        result = align_pair(inputs, Options(pairing="rows", device=device), Stages(lambda t: tell(f"{device}: {t}")))
    except MachineError as error:
        return str(error.__cause__ or error)
    except ImportError as error:
        return f"{error}; install regcli again"
    return None if result.ok and np.allclose(result.matrix, truth.matrix, atol=1e-5) else "it gave a wrong answer"
