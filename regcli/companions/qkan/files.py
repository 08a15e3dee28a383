"""The job of `regcli qkan`: an NPZ in; y and the gradients out."""

from __future__ import annotations

import time
import zipfile
from contextlib import ExitStack
from typing import Any

from regcli.companions.qkan.arrays import Job
from regcli.companions.qkan.circuit import Gradients, ansatz_named, precision
from regcli.companions.qkan.summing import DEFAULTS, summed
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.stages import Listener
from regcli.io import npy, npz
from regcli.io.files import about, check_outputs, read_bytes, suffix, writing
from regcli_kernels.runtime.device import KernelDevice


def _read(path: str, wanted: list[str]) -> tuple[dict[str, Array], list[str]]:
    """The wanted arrays that the file has, and the names of its others."""
    data = read_bytes(path)
    if data[:2] != b"PK":
        raise InputError(
            "expected an NPZ archive; write it with numpy.savez(FILE, x=x, theta=theta)"
        )
    archive = npz.Archive(data)
    for key in ("x", "theta"):
        if key not in archive.keys:
            held = ", ".join(archive.keys[:12]) or "none"
            raise InputError(
                f"expected an array {key!r}, and found {held}; save x, theta and optionally w and b"
            )
    arrays = {}
    for key in wanted:
        if key in archive.keys:
            with about(key):
                arrays[key] = archive.load(key)
    return arrays, [key for key in archive.keys if key not in arrays]


def evaluate(
    path: str, out: str | None, grad: str | None, ansatz: str, fast: bool, outputs: int | None, dtype: str | None,
    layer: bool, device: str | None, tell: Listener,
) -> dict[str, Any]:  # fmt: skip
    """Returns the summary."""
    ansatz_named(ansatz), precision(dtype, None)  # so that a bad flag is not blamed on the file
    if layer and grad:
        raise InputError(
            "--grad is for the edges' activations; leave out --layer, or use qkan.layer on torch tensors"
        )
    for flag, name, due, other in (("-o", out, "NPY", ".npz"), ("--grad", grad, "NPZ", ".npy")):
        if name is not None and suffix(name) == other:
            raise InputError(
                f"{flag}: {name}: an {due} file is written here; end its name in .{due.lower()}"
            )
    check_outputs([name for name in (out, grad) if name is not None], [path])
    with about(path):
        arrays, others = _read(path, ["x", "theta", "w", "b", "gy", *(DEFAULTS if layer else ())])
        if outputs is None and "gy" in arrays and arrays["gy"].ndim == 3:
            outputs = arrays["gy"].shape[1]
        job = Job.of(
            arrays["x"],
            arrays["theta"],
            arrays.get("w"),
            arrays.get("b"),
            ansatz,
            fast,
            outputs,
            dtype,
        )
        gy = None if grad is None else job.upstream(arrays.get("gy"))
    warnings = [f"these arrays were not used: {', '.join(others[:12])}"] if others else []

    def work(place: KernelDevice | None) -> tuple[str, Array, Gradients | None]:
        tell("running the circuits")
        return (
            place.name if place else "cpu",
            job.forward(place),
            None if gy is None else job.backward(place, gy),
        )

    began = time.perf_counter()
    where, y, gradients = job.run(work, device, tell, warnings.append)
    if layer:
        with about(path):
            y = summed(
                job.arrays[0], y, {role: arrays[role] for role in DEFAULTS if role in arrays}
            )
    seconds = time.perf_counter() - began
    written = _write(out, y, grad, gradients)
    circuit = job.circuit
    return {
        "ansatz": circuit.ansatz.name, "rounds": circuit.rounds, "fast_measure": fast,
        "preactivations": circuit.w_group is not None, "dtype": job.kind, "shape": list(y.shape),
        "min": float(y.min()) if y.size else None, "mean": float(y.mean(dtype=float)) if y.size else None,
        "max": float(y.max()) if y.size else None, "gradients": written, "device": where, "seconds": seconds,
        "warnings": warnings,
    }  # fmt: skip


def _write(out: str | None, y: Array, grad: str | None, gradients: Gradients | None) -> list[str]:
    """Neither file takes its place until both are written. Returns the gradients' names."""
    named = (
        {f"g{role}": each for role, each in gradients._asdict().items() if each is not None}
        if gradients
        else {}
    )
    with ExitStack() as stack:
        if out is not None:
            npy.write_array(stack.enter_context(writing(out)), y)
        if grad is not None:
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(writing(grad)), "w"))
            for name, array in named.items():
                with archive.open(name + ".npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array)
    return list(named)
