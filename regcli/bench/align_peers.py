"""What paired alignment is measured against. Each returns a 4x4 matrix."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from regcli.core.arrays import Array
from regcli.core.sim3 import Sim3

ENTRY_POINT = "robust_weighted_estimate_sim3_triton"
DELTA = 0.1  # the width of Huber's loss
REFITS = 5

# The outside implementation as a program of its own, importing nothing of ours.
PROGRAM = f"""
import importlib.util, sys
import numpy as np
spec = importlib.util.spec_from_file_location("outside", sys.argv[1])
module = importlib.util.module_from_spec(spec)
sys.modules["outside"] = module
spec.loader.exec_module(module)
arrays = map(np.load, sys.argv[2:])
s, R, t = module.{ENTRY_POINT}(*arrays, delta={DELTA}, max_iters={REFITS}, tol=0.0)
print(*np.r_[np.c_[s * R, t].ravel(), 0, 0, 0, 1])
"""


def eager(xp: Any, source: Any, target: Any, weights: Any) -> Array:
    """Huber IRLS as one would first write it, on whole arrays; `xp` is numpy or torch."""
    robust = weights
    for _ in range(1 + REFITS):
        w = (robust / robust.sum())[:, None]
        source_mean = (w * source).sum(0)
        target_mean = (w * target).sum(0)
        s, t = source - source_mean, target - target_mean
        u, _, vt = xp.linalg.svd((w * t).T @ s)
        u[:, 2] *= xp.sign(xp.linalg.det(u @ vt))
        linear = xp.sqrt((w * t * t).sum() / (w * s * s).sum()) * (u @ vt)
        robust = weights * DELTA / xp.sqrt(((t - s @ linear.T) ** 2).sum(1)).clip(min=DELTA)
    matrix = np.eye(4)
    matrix[:3, :3] = linear.tolist()
    matrix[:3, 3] = (target_mean - linear @ source_mean).tolist()
    return matrix


def with_da3_signature(function: Callable[..., Any], *arrays: Any) -> Array:
    """With no tolerance, so that every implementation does all of its refits."""
    with contextlib.redirect_stdout(io.StringIO()):
        scale, rotation, translation = function(*arrays, delta=DELTA, max_iters=REFITS, tol=0.0)
    return Sim3(float(scale), np.asarray(rotation, float), np.asarray(translation, float)).matrix


def load_outside(path: str, function: str = ENTRY_POINT) -> Callable[..., Any]:
    """A function of the Python file that `--against` names."""
    spec = importlib.util.spec_from_file_location(f"outside_{function}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    with contextlib.redirect_stdout(io.StringIO()):
        spec.loader.exec_module(module)
    return getattr(module, function)


def open3d_fit(source: Array, target: Array) -> Callable[[], Array]:
    """Prepares one plain least-squares fit: Open3D has no robust or weighted fit of pairs."""
    import open3d as o3d

    clouds = [
        o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points.astype(float)))
        for points in (source, target)
    ]
    rows = np.repeat(np.arange(len(source), dtype=np.int32), 2).reshape(-1, 2)
    correspondences = o3d.utility.Vector2iVector(rows)
    estimator = o3d.pipelines.registration.TransformationEstimationPointToPoint(with_scaling=True)
    return lambda: estimator.compute_transformation(*clouds, correspondences)
