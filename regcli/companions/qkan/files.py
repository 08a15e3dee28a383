"""The job of `regcli qkan`: an NPZ in; y, the gradients and a report out."""

from __future__ import annotations

import time
from contextlib import ExitStack
from typing import Any

from regcli.backends.device import Device
from regcli.companions import dispatch
from regcli.companions.qkan import backward_on, forward_on, is_large, sum_edges
from regcli.companions.qkan.inputs import LAYER_DEFAULTS, Job
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io import files, npy, npz


def run(
    source: str,
    *,
    out: str | None = None,
    grad: str | None = None,
    ansatz: str = "pz",
    fast_measure: bool = True,
    outputs: int | None = None,
    dtype: str | None = None,
    layer: bool = False,
    device: str | None = None,
    tell: Listener = dispatch.silent,
) -> dict[str, Any]:
    """The report. The keywords are the command's flags."""
    if layer and grad:
        raise InputError(
            "--grad is for the edges' activations; leave out --layer, "
            "or use qkan.layer on torch tensors"
        )
    if out is not None and files.suffix(out) == ".npz":
        raise InputError(f"-o: {out}: an NPY file is written here; end its name in .npy")
    if grad is not None and files.suffix(grad) == ".npy":
        raise InputError(f"--grad: {grad}: an NPZ file is written here; end its name in .npz")
    files.check_outputs([path for path in (out, grad) if path is not None], [source])

    with files.about(source):
        arrays, unused = _read(source, layer)
        if outputs is None and "gy" in arrays and arrays["gy"].ndim == 3:
            outputs = arrays["gy"].shape[1]
        x, theta, w, b = (arrays.get(role) for role in ("x", "theta", "w", "b"))
        job = Job.of(x, theta, w, b, ansatz, fast_measure, outputs, dtype)
        gy = None if grad is None else job.upstream(arrays.get("gy"))
    warnings = [f"these arrays were not used: {', '.join(unused[:12])}"] if unused else []

    def compute(device: Device) -> tuple[Array, dict[str, Array], str]:
        tell("running the circuits")
        y = forward_on(device, job)
        by_role = {} if gy is None else backward_on(device, job, gy)._asdict()
        gradients = {f"g{role}": array for role, array in by_role.items() if array is not None}
        return y, gradients, device.name

    began = time.perf_counter()
    request = dispatch.request(device)
    y, gradients, device_name = dispatch.run(compute, request, is_large(job), tell, warnings.append)
    if layer:
        weights = {role: arrays[role] for role in LAYER_DEFAULTS if role in arrays}
        with files.about(source):
            y = sum_edges(job.arrays[0], y, weights)
    seconds = time.perf_counter() - began

    _write(out, y, grad, gradients)
    return {
        "ansatz": job.circuit.ansatz.name,
        "rounds": job.circuit.rounds,
        "fast_measure": fast_measure,
        "preactivations": job.circuit.w_group is not None,
        "dtype": job.precision,
        "shape": list(y.shape),
        "min": float(y.min()) if y.size else None,
        "mean": float(y.mean(dtype=float)) if y.size else None,
        "max": float(y.max()) if y.size else None,
        "gradients": list(gradients),
        "device": device_name,
        "seconds": seconds,
        "warnings": warnings,
    }


def _read(path: str, layer: bool) -> tuple[dict[str, Array], list[str]]:
    """The file's arrays that the job uses, and the names of the others."""
    data = files.read_bytes(path)
    if data[:2] != b"PK":
        raise InputError(
            "expected an NPZ archive; write it with numpy.savez(FILE, x=x, theta=theta)"
        )
    archive = npz.Archive(data)
    for key in ("x", "theta"):
        if key not in archive.keys:
            present = ", ".join(archive.keys[:12]) or "none"
            raise InputError(
                f"expected an array {key!r}, and found {present}; "
                "save x, theta and optionally w and b"
            )
    wanted = ["x", "theta", "w", "b", "gy"]
    if layer:
        wanted += LAYER_DEFAULTS
    arrays = {}
    for key in wanted:
        if key in archive.keys:
            with files.about(key):
                arrays[key] = archive.load(key)
    return arrays, [key for key in archive.keys if key not in arrays]


def _write(out: str | None, y: Array, grad: str | None, gradients: dict[str, Array]) -> None:
    """Neither file replaces an older one until both are written."""
    with ExitStack() as stack:
        if out is not None:
            npy.write_array(stack.enter_context(files.writing(out)), y)
        if grad is not None:
            npz.write_arrays(stack.enter_context(files.writing(grad)), gradients)
