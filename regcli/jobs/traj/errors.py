"""Pairing two trajectories by time, and their absolute and relative errors, all as evo defines them."""

from __future__ import annotations

import numpy as np

from regcli.core.arrays import Array
from regcli.core.quaternions import degrees_of
from regcli.core.result import Histogram, Residuals
from regcli.core.trajectory import Trajectory

_BARS = 10


def associate(
    estimate: Array, reference: Array, max_diff: float, offset: float = 0.0
) -> tuple[Array, Array]:
    """Rows of each, in order of time. Each stamp of the shorter takes the nearest of the other; ties go earlier."""
    if len(estimate) > len(reference):
        return _nearest(reference, estimate + offset, max_diff)[::-1]
    return _nearest(estimate, reference - offset, max_diff)


def _nearest(short: Array, long: Array, max_diff: float) -> tuple[Array, Array]:
    rows, (times, first) = np.argsort(short, kind="stable"), np.unique(long, return_index=True)
    after = np.minimum(np.searchsorted(times, short[rows]), len(times) - 1)
    before = np.maximum(after - 1, 0)
    nearest = np.where(
        np.abs(times[before] - short[rows]) <= np.abs(times[after] - short[rows]), before, after
    )
    near = np.abs(times[nearest] - short[rows]) <= max_diff
    return rows[near], first[nearest[near]]


def statistics(errors: Array) -> dict[str, float] | None:
    errors = errors[np.isfinite(errors)]
    if len(errors) == 0:
        return None
    found = {
        "rmse": np.sqrt(np.mean(errors**2)),
        "mean": errors.mean(),
        "median": np.median(errors),
    }
    found |= {
        "std": errors.std(),
        "min": errors.min(),
        "max": errors.max(),
        "sse": np.sum(errors**2),
    }
    return {name: float(value) for name, value in found.items()}


def residuals(errors: Array, threshold: float) -> Residuals:
    """In float64 throughout, where the backends' quantiles are exact to float32 only."""
    top, inliers = max(float(errors.max()), 1e-300) * (1 + 1e-9), errors[errors <= threshold]
    low = float(np.clip(np.quantile(errors, 0.05), top * 1e-6, top / 2))
    edges = [0.0, *np.geomspace(low, top, _BARS).tolist()]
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
        histogram=Histogram(edges, np.histogram(errors, edges)[0].tolist()),
    )


def absolute(estimate: Trajectory, reference: Trajectory) -> tuple[Array, Array]:
    """Distances and degrees between paired poses."""
    distances = np.linalg.norm(estimate.positions - reference.positions, axis=1)
    return distances, degrees_of(reference.rotations.swapaxes(1, 2) @ estimate.rotations)


def relative(estimate: Trajectory, reference: Trajectory, delta: int) -> tuple[Array, Array]:
    """The same between the motions from pose 0 to pose `delta`, from there to `2 delta`, and so on."""

    def motions(poses: Trajectory) -> Trajectory:
        positions, rotations = poses.positions[::delta], poses.rotations[::delta]
        back = rotations[:-1].swapaxes(1, 2)
        return Trajectory(
            np.einsum("nij,nj->ni", back, np.diff(positions, axis=0)), back @ rotations[1:]
        )

    return absolute(motions(estimate), motions(reference))
