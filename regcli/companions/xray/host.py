"""Arrays in the host's memory: their checks, and the choice of where to compute."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from regcli.backends import device as choice
from regcli.backends import tensors
from regcli.companions.xray import on_cpu, on_device
from regcli.companions.xray.terms import FLAGS, Evaluation, Terms, as_flags, check_shape, explain
from regcli.core.arrays import Array, working_type
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener

LARGE_ROWS = 10_000_000  # NumPy does this many in about the time that CUDA needs to start


def prepared(terms: Terms) -> Terms:
    """Arrays of one length: booleans for the flags, and for the rest float32 if that holds fo and fc, else float64."""
    terms = terms.converted(real)
    dtype = working_type(np.result_type(terms.fo, terms.fc))

    def fit(name: str, array: Array) -> Array:
        check_shape(name, array.shape, terms.fo.shape)
        with np.errstate(over="ignore"):
            array = as_flags(name, array) if name in FLAGS else array.astype(dtype, copy=False)
        return np.broadcast_to(array, terms.fo.shape)

    return terms.converted(fit)


def real(name: str, value: Any) -> Array:
    if "complex" in str(getattr(value, "dtype", "")):
        raise InputError(
            f"{name}: expected real amplitudes, and got complex numbers; take their absolute values"
        )
    array = tensors.to_host(value, name)
    if array.dtype.names:
        raise InputError(f"{name}: expected real numbers, and got records; choose one field")
    return array


def evaluate(
    terms: Terms, gradient: bool, losses: bool, check: bool, device: str | None,
    tell: Listener = lambda _: None, warn: Listener = warnings.warn,
) -> tuple[Evaluation, str]:  # fmt: skip
    """The result, and the name of the device that made it."""
    terms = prepared(terms)

    def job(place: choice.Device) -> tuple[Evaluation, str]:
        if place.gpu:
            return on_device.evaluate(place.gpu, terms, gradient, losses), place.name
        return on_cpu.evaluate(terms, gradient, losses), place.name

    request = choice.Request.parse(Options(device=device).device)
    found, name = choice.run(job, request, len(terms.fo) >= LARGE_ROWS, tell, warn)
    if check and not math.isfinite(found.total):
        raise explain(terms)
    return found, name
