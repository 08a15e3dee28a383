"""`regcli doctor`: try each backend on a small job with a known answer, and compile in advance."""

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
from regcli.jobs.warm_up import KNOWN_SIM3, Jobs
from regcli.registration.align import align_pair
from regcli.registration.inputs import Inputs
from regcli_kernels.runtime import cache, compiling

Report = dict[str, Any]  # docs/install.md lists its keys


def check_machine(device: str | None, progress: Listener) -> Report:
    request = _parse_device(device)
    ordinal = request.ordinal or 0
    cache_problem = cache.why_unwritable()
    numpy_problem = _try_backend("numpy", progress)
    numba_problem = _try_backend("numba", progress)
    cuda_problem = _try_backend(f"cuda:{ordinal}", progress)
    checks = {
        "numpy": {"ok": not numpy_problem, "detail": numpy_problem or "small jobs"},
        "numba": {"ok": not numba_problem, "detail": numba_problem or machine.cpu()},
        "cuda": {"ok": not cuda_problem, "detail": cuda_problem or machine.gpu(ordinal)},
        "cache": {"ok": not cache_problem, "detail": cache_problem or str(cache.folder())},
    }
    needed = ["numpy", "numba"] if request.kind in ("auto", "cpu") else [request.kind]
    return {
        "ok": all(checks[backend]["ok"] for backend in needed),
        "auto": "cpu" if cuda_problem or cache_problem else "cuda:0",
        "checks": checks,
        "versions": machine.versions(),
    }


def check_and_warm(
    device: str | None, progress: Listener, more_jobs: Callable[[str], Jobs]
) -> Report:
    """`check_machine`, and then every warm-up job on each working device that `device` allows."""
    request = _parse_device(device)
    began = time.perf_counter()
    compiled: list[str] = []
    with compiling.on_compile(compiled.append):
        report = check_machine(device, progress)
        devices = _devices_to_warm(request, report["checks"])
        jobs: Jobs = {}
        for name, device_option in devices.items():
            for title, job in (warm_up.jobs(device_option) | more_jobs(device_option)).items():
                jobs[f"{name}: {title}"] = job
        problems = _run_jobs(jobs, progress) if jobs else ["the device does not work"]
    cache_problem = cache.why_unwritable() if compiled else None
    if cache_problem:
        problems.append(cache_problem)
    report["ok"] = report["ok"] and not problems
    report["warm"] = {
        "devices": list(devices),
        "jobs": len(jobs),
        "compiled": compiled,
        "seconds": time.perf_counter() - began,
        "problems": problems,
    }
    return report


def _parse_device(device: str | None) -> Request:
    return Request.parse(Options(device=device).device)  # `Options` applies REGCLI_DEVICE


def _devices_to_warm(request: Request, checks: dict[str, Any]) -> dict[str, str]:
    """Each device's name, with the `--device` that makes even a small job use its kernels."""
    devices = {}
    if request.kind != "cuda" and checks["numba"]["ok"]:
        devices["cpu"] = "numba"
    if request.kind in ("auto", "cuda") and checks["cuda"]["ok"]:
        gpu = f"cuda:{request.ordinal or 0}"
        devices[gpu] = gpu
    return devices


def _run_jobs(jobs: Jobs, progress: Listener) -> list[str]:
    """Returns what went wrong."""
    problems = []
    step = ""
    with compiling.on_compile(lambda kernel: progress(f"{step}: compiling {kernel}")):
        for number, (title, job) in enumerate(jobs.items(), 1):
            step = f"job {number} of {len(jobs)}, {title}"
            progress(step)
            try:
                job()
            except RegcliError as error:
                problems.append(f"{step}: {error}")
    return problems


def _try_backend(device: str, progress: Listener) -> str | None:
    """Returns what went wrong, if anything."""
    source = np.random.default_rng(0).normal(size=(4096, 3)).astype(np.float32)
    inputs = Inputs(source, KNOWN_SIM3.apply(source).astype(np.float32))
    stages = Stages(lambda stage: progress(f"{device}: {stage}"))
    try:
        result = align_pair(inputs, Options(pairing="rows", device=device), stages)
    except MachineError as error:
        return str(error.__cause__ or error)
    except ImportError as error:
        return f"{error}; install regcli again"
    if result.ok and np.allclose(result.matrix, KNOWN_SIM3.matrix, atol=1e-5):
        return None
    return "it gave a wrong answer"
