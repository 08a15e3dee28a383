"""Trying each backend on a small job whose answer is known, and compiling ahead of time."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from regcli.backends import machine
from regcli.backends.device import Request
from regcli.core.errors import MachineError, RegcliError
from regcli.core.options import Options
from regcli.core.stages import Listener, Stages
from regcli.jobs import warm_up
from regcli.jobs.warm_up import RESIZED, Jobs
from regcli.registration.align import align_pair
from regcli.registration.inputs import Inputs
from regcli_kernels.runtime import cache, compiling


def check_machine(device: str | None, tell: Listener) -> dict[str, Any]:
    request = Request.parse(Options(device=device).device)
    ordinal, cache_problem = request.ordinal or 0, cache.why_unwritable()
    problems = {name: _try(name, tell) for name in ("numpy", "numba")} | {
        "cuda": _try(f"cuda:{ordinal}", tell)
    }
    details = {
        "numpy": "small jobs",
        "numba": machine.cpu(),
        "cuda": problems["cuda"] or machine.gpu(ordinal),
    }
    checks = {
        name: {"ok": not problems[name], "detail": problems[name] or details[name]}
        for name in problems
    }
    checks["cache"] = {"ok": not cache_problem, "detail": cache_problem or str(cache.folder())}
    return {
        "ok": not problems.get(request.kind, problems["numpy"] or problems["numba"]),
        "auto": "cpu" if problems["cuda"] or cache_problem else "cuda:0",
        "checks": checks,
        "versions": machine.versions(),
    }


def check_and_warm(
    device: str | None, tell: Listener, more_jobs: Callable[[str], Jobs]
) -> dict[str, Any]:
    """`check_machine`, and then every rehearsal on each working device that `device` allows."""
    request, began, compiled = (
        Request.parse(Options(device=device).device),
        time.perf_counter(),
        list[str](),
    )
    with compiling.heard_by(compiled.append):
        found = check_machine(device, tell)
        checks, devices = found["checks"], {}
        if request.kind != "cuda" and checks["numba"]["ok"]:
            devices["cpu"] = "numba"
        if request.kind in ("auto", "cuda") and checks["cuda"]["ok"]:
            devices[f"cuda:{request.ordinal or 0}"] = f"cuda:{request.ordinal or 0}"
        jobs = [
            (f"{name}: {title}", job)
            for name, forced in devices.items()
            for title, job in (warm_up.jobs(forced) | more_jobs(forced)).items()
        ]
        tried = (
            _rehearse(job, f"job {k} of {len(jobs)}, {title}", tell)
            for k, (title, job) in enumerate(jobs, 1)
        )
        problems = (
            [problem for problem in tried if problem] if jobs else ["the device does not work"]
        )
    if compiled and (problem := cache.why_unwritable()):
        problems.append(problem)
    seconds = time.perf_counter() - began
    warm = {
        "devices": [*devices],
        "jobs": len(jobs),
        "compiled": compiled,
        "seconds": seconds,
        "problems": problems,
    }
    return found | {"ok": found["ok"] and not problems, "warm": warm}


def _rehearse(job: Callable[[], object], title: str, tell: Listener) -> str | None:
    """What went wrong, if anything."""
    tell(title)
    try:
        with compiling.heard_by(lambda kernel: tell(f"{title}: compiling {kernel}")):
            job()
    except RegcliError as error:
        return f"{title}: {error}"
    return None


def _try(device: str, tell: Listener) -> str | None:
    """What went wrong, if anything."""
    source = np.random.default_rng(0).normal(size=(4096, 3)).astype(np.float32)
    inputs = Inputs(source, RESIZED.apply(source).astype(np.float32))
    try:
        result = align_pair(
            inputs, Options(pairing="rows", device=device), Stages(lambda t: tell(f"{device}: {t}"))
        )
    except MachineError as error:
        return str(error.__cause__ or error)
    except ImportError as error:
        return f"{error}; install regcli again"
    return (
        None
        if result.ok and np.allclose(result.matrix, RESIZED.matrix, atol=1e-5)
        else "it gave a wrong answer"
    )
