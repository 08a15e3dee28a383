"""Small alignments that between them use every compiled form that ordinary ones need."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np

from regcli.core.errors import MachineError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Stages
from regcli.registration.align import align_pair
from regcli.registration.inputs import Inputs
from regcli_kernels.runtime import staging

Jobs = dict[str, Callable[[], object]]  # by title

RESIZED = Sim3(1.5, rotation_about([0.3, -0.2, 0.9]), np.array([1.0, 2.0, 3.0]))
_RIGID = Sim3(1.0, RESIZED.rotation, RESIZED.translation)
_TYPES = ("float32", "float64")
_FEW, _MANY = 4096, 300_000  # rows; the GPU has kernels of its own for many


def jobs(device: str) -> Jobs:
    found: Jobs = {}
    for source, target, weights in itertools.product(_TYPES, _TYPES, (None, *_TYPES)):
        if source == target or not weights:
            title = f"{source} and {target} pairs" + (f" with {weights} weights" if weights else "")
            found[title] = functools.partial(_pairs, device, _FEW, source, target, weights)
    for weights in (None, "float32"):
        title = "many pairs" + (" with weights" if weights else "")
        found[title] = functools.partial(_pairs, device, _MANY, "float32", "float32", weights)
    if device.startswith("cuda"):
        found["large uploads"] = staging.has_compiled_lane
    return found | {
        "pairs that are mostly wrong": functools.partial(
            _pairs, device, _FEW, "float64", "float64", None, 0.95
        ),
        "rigid scans": functools.partial(_scans, device, _MANY // 3, "float32", "se3"),
        "scans of unknown scale": functools.partial(_scans, device, _FEW, "float64", "sim3"),
    }


def _pairs(
    device: str,
    rows: int,
    source_type: str,
    target_type: str,
    weights: str | None,
    wrong: float = 0,
) -> None:
    source, target = np.random.default_rng(0).normal(size=(2, rows, 3))
    target[round(wrong * rows) :] = source[round(wrong * rows) :]
    clouds = source.astype(source_type), RESIZED.apply(target).astype(target_type)
    inputs = Inputs(*clouds, weights and np.ones(rows, weights))
    _align(inputs, Options(pairing="rows", device=device))
    if rows == _FEW and not wrong:  # a start by least squares has a kernel of its own
        _align(inputs, Options(pairing="rows", init="lsq", loss="l2", device=device))


def _scans(device: str, rows: int, dtype: str, model: str) -> None:
    """Two samplings of one hilly surface."""
    rng = np.random.default_rng(0)
    places, waves, phases = (
        rng.random((2, rows, 2)),
        rng.normal(0, 12, (2, 12)),
        rng.uniform(0, 2 * np.pi, 12),
    )
    source, target = np.dstack([places, 0.015 * np.sin(places @ waves + phases).sum(axis=2)])
    target = (RESIZED if model == "sim3" else _RIGID).apply(target)
    _align(
        Inputs(source.astype(dtype), target.astype(dtype)),
        Options(pairing="none", model=model, device=device),
    )


def _align(inputs: Inputs, options: Options) -> None:
    if reason := align_pair(inputs, options, Stages(), per_point=True).reason:
        raise MachineError(reason)
