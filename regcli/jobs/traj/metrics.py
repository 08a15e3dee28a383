"""The absolute and relative pose errors (ATE and RPE) of paired poses, as evo defines them,
and the drift of KITTI's odometry benchmark.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.quaternions import degrees_of
from regcli.core.result import Histogram, Residuals
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj.motions import Motions

_HISTOGRAM_BINS = 10
_DRIFT_LENGTHS = range(100, 801, 100)
_DRIFT_STEP = 10  # poses between the starts of two segments


class PoseErrors(NamedTuple):
    """One distance and one angle for each pair of poses; NaN where a rotation is missing."""

    distances: Array
    degrees: Array

    def summary(self) -> dict[str, Any]:
        """Under the report's keys."""
        return {
            "pairs": int(np.isfinite(self.distances).sum()),
            "translation": _statistics(self.distances),
            "rotation_degrees": _statistics(self.degrees),
        }


def absolute(estimate: Trajectory, reference: Trajectory) -> PoseErrors:
    distances = np.linalg.norm(estimate.positions - reference.positions, axis=1)
    degrees = degrees_of(reference.rotations.swapaxes(1, 2) @ estimate.rotations)
    return PoseErrors(distances, degrees)


def relative(estimate: Trajectory, reference: Trajectory, delta: int) -> PoseErrors:
    """The errors of the motions from pose 0 to pose `delta`, from there to `2 delta`, and so on."""
    rows = np.arange(0, len(estimate), delta)
    return _of_motions(estimate, reference, np.array([rows[:-1], rows[1:]]))


def drift(estimate: Trajectory, reference: Trajectory) -> dict[str, Any] | None:
    """The mean errors of the motions over 100 to 800 m of the reference, for their length.

    Under the report's keys. None if the path is too short.
    """
    steps = np.linalg.norm(np.diff(reference.positions, axis=0), axis=1)
    travelled = np.r_[0, np.cumsum(steps)]
    first = np.arange(0, len(reference), _DRIFT_STEP)
    shares = {}
    for length in _DRIFT_LENGTHS:
        last = np.searchsorted(travelled, travelled[first] + length, "right")
        ends = np.array([first, last])[:, last < len(reference)]
        errors = np.column_stack(_of_motions(estimate, reference, ends))
        errors = errors[np.isfinite(errors).all(axis=1)]
        if len(errors):
            shares[length] = errors / length
    if not shares:
        return None
    lengths = [{"length": length} | _mean_drift(each) for length, each in shares.items()]
    return _mean_drift(np.vstack(list(shares.values()))) | {"lengths": lengths}


def _mean_drift(shares: Array) -> dict[str, Any]:
    translation, rotation = (100 * shares.mean(axis=0)).tolist()
    return {
        "segments": len(shares),
        "translation_percent": translation,
        "rotation_degrees_per_100m": rotation,
    }


def _of_motions(estimate: Trajectory, reference: Trajectory, ends: Array) -> PoseErrors:
    """The errors of the motions between (2, n) rows."""
    both = []
    for poses in (estimate, reference):
        translations, rotations = Motions.between(poses.positions[ends], poses.rotations[ends])
        assert rotations is not None
        both.append(Trajectory(translations, rotations))
    return absolute(*both)


def _statistics(errors: Array) -> dict[str, float] | None:
    errors = errors[np.isfinite(errors)]
    if len(errors) == 0:
        return None
    return {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "mean": float(errors.mean()),
        "median": float(np.median(errors)),
        "std": float(errors.std()),
        "min": float(errors.min()),
        "max": float(errors.max()),
        "sse": float(np.sum(errors**2)),
    }


def residuals(errors: Array, threshold: float) -> Residuals:
    """In float64 throughout, whereas the backends' quantiles are exact to float32 only."""
    inliers = errors[errors <= threshold]
    median, p95 = np.quantile(errors, [0.5, 0.95]).tolist()
    return Residuals(
        rmse=float(np.sqrt(np.mean(errors**2))),
        mean=float(errors.mean()),
        median=median,
        p95=p95,
        max=float(errors.max()),
        threshold=threshold,
        inlier_fraction=len(inliers) / len(errors),
        inlier_rmse=float(np.sqrt(np.sum(inliers**2) / max(len(inliers), 1))),
        histogram=_histogram(errors),
    )


def _histogram(errors: Array) -> Histogram:
    top = max(float(errors.max()), 1e-300) * (1 + 1e-9)
    first_edge = float(np.clip(np.quantile(errors, 0.05), top * 1e-6, top / 2))
    edges = [0.0, *np.geomspace(first_edge, top, _HISTOGRAM_BINS).tolist()]
    counts, _ = np.histogram(errors, edges)
    return Histogram(edges, counts.tolist())
