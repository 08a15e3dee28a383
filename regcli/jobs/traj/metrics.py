"""The absolute and relative pose errors (ATE and RPE) of paired poses, as evo defines them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array
from regcli.core.quaternions import degrees_of
from regcli.core.result import Histogram, Residuals
from regcli.core.trajectory import Trajectory

_HISTOGRAM_BINS = 10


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
    return absolute(_motions(estimate, delta), _motions(reference, delta))


def _motions(poses: Trajectory, delta: int) -> Trajectory:
    """Every `delta`-th pose, in the frame of the one before it."""
    positions = poses.positions[::delta]
    rotations = poses.rotations[::delta]
    to_previous = rotations[:-1].swapaxes(1, 2)
    translations = np.einsum("nij,nj->ni", to_previous, np.diff(positions, axis=0))
    return Trajectory(translations, to_previous @ rotations[1:])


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
