"""Warm-up jobs: small alignments that between them compile every kernel that real ones need."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from regcli.core.errors import MachineError
from regcli.core.options import Options
from regcli.core.sim3 import Sim3, rotation_about
from regcli.core.stages import Stages
from regcli.jobs.compare.run import compare
from regcli.registration.align import align_pair
from regcli.registration.inputs import Inputs

Jobs = dict[str, Callable[[], object]]  # by title

KNOWN_SIM3 = Sim3(1.5, rotation_about([0.3, -0.2, 0.9]), np.array([1.0, 2.0, 3.0]))
_KNOWN_SE3 = Sim3(1.0, KNOWN_SIM3.rotation, KNOWN_SIM3.translation)
_DTYPES = ("float32", "float64")
_FEW_ROWS = 4096
_MANY_ROWS = 300_000  # the GPU has separate kernels for this many
_MANY_POINTS = 150_000  # the distances of this many stay on the GPU, and have kernels of their own


def jobs(device: str) -> Jobs:
    few_pairs = partial(_align_pairs, device, _FEW_ROWS)
    many_pairs = partial(_align_pairs, device, _MANY_ROWS, "float32", "float32")
    by_title: Jobs = {}
    for source, target in itertools.product(_DTYPES, _DTYPES):
        title = f"{source} and {target} pairs"
        by_title[title] = partial(few_pairs, source, target)
        if source != target:
            continue
        for weights in _DTYPES:
            weighted = partial(few_pairs, source, target, weights)
            by_title[f"{title} with {weights} weights"] = weighted
    for dtype in _DTYPES:
        by_title[f"a comparison of {dtype} clouds"] = partial(_compare, device, dtype)
    return by_title | {
        "many pairs": many_pairs,
        "many pairs with weights": partial(many_pairs, "float32"),
        "pairs that are mostly wrong": partial(few_pairs, "float64", "float64", outlier_share=0.95),
        "rigid scans": partial(_align_scans, device, _MANY_POINTS, "float32", "se3"),
        "scans of unknown scale": partial(_align_scans, device, _FEW_ROWS, "float64", "sim3"),
    }


def _compare(device: str, dtype: str) -> None:
    cloud = np.random.default_rng(0).random((_MANY_POINTS, 3)).astype(dtype)
    compare(cloud, cloud[:100], device=device)


def _align_pairs(
    device: str,
    rows: int,
    source_dtype: str,
    target_dtype: str,
    weights_dtype: str | None = None,
    outlier_share: float = 0,
) -> None:
    source, target = np.random.default_rng(0).normal(size=(2, rows, 3))
    outliers = round(outlier_share * rows)
    target[outliers:] = source[outliers:]
    target = KNOWN_SIM3.apply(target)
    weights = np.ones(rows, weights_dtype) if weights_dtype else None
    inputs = Inputs(source.astype(source_dtype), target.astype(target_dtype), weights)
    _align(inputs, Options(pairing="rows", device=device))
    if rows == _FEW_ROWS and not outliers:  # a start by least squares has a kernel of its own
        _align(inputs, Options(pairing="rows", init="lsq", loss="l2", device=device))


def _align_scans(device: str, rows: int, dtype: str, model: str) -> None:
    """Two samplings of one hilly surface, which is a sum of sine waves."""
    rng = np.random.default_rng(0)
    xy = rng.random((2, rows, 2))
    wave_vectors = rng.normal(0, 12, (2, 12))
    phases = rng.uniform(0, 2 * np.pi, 12)
    heights = 0.015 * np.sin(xy @ wave_vectors + phases).sum(axis=2)
    source, target = np.dstack([xy, heights])
    truth = KNOWN_SIM3 if model == "sim3" else _KNOWN_SE3
    inputs = Inputs(source.astype(dtype), truth.apply(target).astype(dtype))
    _align(inputs, Options(pairing="none", model=model, device=device))


def _align(inputs: Inputs, options: Options) -> None:
    result = align_pair(inputs, options, Stages(), per_point=True)
    if result.reason:
        raise MachineError(result.reason)
