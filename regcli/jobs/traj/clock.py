"""Finding the offset between the clocks of two trajectories, in two stages.

`OffsetSearch` tries a grid of offsets, and scores each by how well a similarity then lays one path
on the other. Such a fit of whole paths trades drift for time, so `_refine_on_motions` settles the
offset on the relative motions between poses, which drift hardly affects.

In both stages, the denser trajectory is interpolated at the stamps of the sparser one. An *offset*
is added to the estimate's stamps and a *shift* to the sparser trajectory's: they differ in sign
when the reference is the sparser.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from regcli.core import procrustes
from regcli.core.arrays import Array, lengths
from regcli.core.errors import Refusal
from regcli.jobs.traj.motions import Motions, axes
from regcli.jobs.traj.track import Track

# The search. A misfit is the RMS residual of a trimmed fit, as a share of the path's radius.
_KEPT_SHARE = 0.75  # of the poses count in a fit, so that bad ones do not
_GRID_TRAVEL = 0.1  # of the path's radius is travelled between two offsets of the grid
_MAX_OFFSETS = 20_000
_OFFSETS_PER_BATCH = 256
_HYPOTHESES = 5  # the best minima of the grid, which are refined and compared
_COARSE_POSES = 96
_FINE_POSES = 1000

# The verdict.
_MAX_MISFIT = 0.3
_EXACT_MISFIT = 1e-3  # smaller misfits count as equal
_MIN_LEAD = 1.5  # the runner-up's misfit over the best offset's

# The refinement on motions.
_STRIDES = (1, 3, 9, 27, 81)  # poses to a motion: short ones suit drift, and long ones jitter
_MIN_MOTIONS = 20  # with fewer that do not overlap, the standard error comes out too small
_MAX_MOTIONS = 1000
_BLOCKS = 10  # stretches of the run, whose disagreement gives the standard error
_MAX_NEWTON_STEPS = 40
_STUDENT_DEGREES = 5.0  # the errors are modelled by Student's t with these degrees of freedom
_SPIKE_STEPS = 3.0  # a pose this many long steps from its neighbours' median is an outlier


class Offset(NamedTuple):
    """What a search found. The defaults say that it found nothing."""

    seconds: float = 0.0
    misfit: float = np.inf
    runner_up_seconds: float | None = None
    runner_up_misfit: float = np.inf

    def refusal(self, bounded: bool) -> Refusal | None:
        """Why the offset cannot be trusted. `bounded` says that --max-offset limited the search."""
        if not self.misfit < _MAX_MISFIT:
            advice = "check that both files are of the same run"
            if bounded and self.misfit > 1:
                advice += ", or raise --max-offset"
            return Refusal("no_clock_offset", "no clock offset makes the two paths agree", advice)
        if self.runner_up_misfit < _MIN_LEAD * max(self.misfit, _EXACT_MISFIT):
            return Refusal(
                "ambiguous_clock_offset",
                "the motion does not fix the clock offset: "
                f"{self.seconds:.4g} s and {self.runner_up_seconds:.4g} s fit alike",
                "give --time-offset in seconds, or bound the search with --max-offset",
            )
        return None

    def as_evidence(self) -> dict[str, Any]:
        """Under the report's keys."""
        return {
            "seconds": self.seconds,
            "misfit": self.misfit,
            "rival_seconds": self.runner_up_seconds,
            "rival_misfit": self.runner_up_misfit,
        }


class _Hypothesis(NamedTuple):
    misfit: float  # first, so that the smallest is the best
    seconds: float


class OffsetSearch:
    def __init__(self, estimate: Track, reference: Track) -> None:
        # The sparser track loses its standstills, which would fit at any offset.
        if reference.interval <= estimate.interval:
            self._sign = 1
            self._sparse = estimate.moving()
            self._dense = reference
            estimate_times, reference_times = self._sparse.times, self._dense.times
        else:
            self._sign = -1
            self._sparse = reference.moving()
            self._dense = estimate
            estimate_times, reference_times = self._dense.times, self._sparse.times

        # Between these offsets, half of the shorter trajectory overlaps the other.
        duration = float(min(np.ptp(estimate_times), np.ptp(reference_times)))
        self._lowest = reference_times[0] - estimate_times[-1] + duration / 2
        self._highest = reference_times[-1] - estimate_times[0] - duration / 2
        self._step = float(min(_grid_step(reference), duration / 100))

    def best(self, limit: float | None = None) -> Offset:
        """The best of all offsets with enough overlap, and within `limit` seconds of zero."""
        low, high = self._lowest, self._highest
        if limit is not None:
            low, high = max(low, -limit), min(high, limit)
        if low > high:
            return Offset()
        intervals = int(np.clip((high - low) / self._step, 20, _MAX_OFFSETS))
        grid = np.linspace(low, high, intervals + 1)
        spacing = float(grid[1] - grid[0])
        batches = np.array_split(grid, len(grid) // _OFFSETS_PER_BATCH + 1)
        misfits = np.concatenate([self._misfits(batch, _COARSE_POSES) for batch in batches])

        # Take the best minima in turn, each suppressing its neighbourhood.
        separation = max(self._step / _GRID_TRAVEL, 3 * spacing)
        hypotheses: list[_Hypothesis] = []
        while len(hypotheses) < _HYPOTHESES and np.isfinite(misfits).any():
            start = float(grid[misfits.argmin()])
            hypotheses.append(self._zoom(start, 2 * spacing, 3, 4 * _COARSE_POSES, low, high))
            misfits[np.abs(grid - start) < separation] = np.inf
        if not hypotheses:
            return Offset()

        start = min(hypotheses).seconds
        misfit, seconds = self._zoom(start, 2 * spacing, 7, _FINE_POSES, low, high)
        if limit is not None and limit - abs(seconds) < spacing / 100:
            misfit = np.inf  # it lies on the bound, so the true minimum is beyond it
        shift = _refine_on_motions(self._sparse, self._dense, self._sign * seconds, 2 * self._step)
        refined = float(np.clip(self._sign * shift, low, high))

        others = [each for each in hypotheses if abs(each.seconds - seconds) > separation / 3]
        if not others:
            return Offset(refined, misfit)
        runner_up = min(others)
        return Offset(refined, misfit, runner_up.seconds, runner_up.misfit)

    def best_near(self, offset: float) -> tuple[float, float]:
        """The best offset around this one, and the factor by which it lowers the misfit."""
        poses = 2 * _COARSE_POSES
        best = self._zoom(offset, self._step / _GRID_TRAVEL, 4, poses)
        misfit = float(self._misfits(np.array([offset]), poses)[0])
        if not np.isfinite(misfit):
            return best.seconds, 1.0
        return best.seconds, misfit / max(best.misfit, _EXACT_MISFIT)

    def _zoom(
        self,
        centre: float,
        half_width: float,
        rounds: int,
        poses: int,
        low: float = -np.inf,
        high: float = np.inf,
    ) -> _Hypothesis:
        """Minimise the misfit on small grids, each a third as wide as the one before."""
        for _ in range(rounds):
            grid = np.clip(centre + np.linspace(-half_width, half_width, 9), low, high)
            misfits = self._misfits(grid, poses)
            centre = float(grid[misfits.argmin()])
            half_width /= 3
        return _Hypothesis(float(misfits.min()), centre)

    @np.errstate(all="ignore")
    def _misfits(self, offsets: Array, poses: int) -> Array:
        """The misfit at each offset, on at most `poses` poses spread evenly over the overlap."""
        times = self._sparse.times
        shifts = self._sign * offsets[:, None]
        first = np.searchsorted(times, self._dense.times[0] - shifts)
        stop = np.searchsorted(times, self._dense.times[-1] - shifts)
        fractions = np.linspace(0, 1, min(poses, len(times)))
        rows = first + (fractions * (stop - 1 - first)).round().astype(int)
        rows = np.clip(rows, 0, len(times) - 1)

        target, valid = self._dense.points_at(times[rows] + shifts)
        valid &= stop - first >= min(8, len(times))
        return _trimmed_misfits(self._sparse.points[rows], target, valid)


def _grid_step(reference: Track) -> float:
    """The time in which the sensor, at its upper-quartile speed, travels `_GRID_TRAVEL`."""
    moving = reference.moving()
    sample = moving.rows(slice(None, None, len(moving) // 1000 + 1))
    speeds = np.linalg.norm(np.diff(sample.points, axis=0), axis=1) / np.diff(sample.times)
    speed = np.quantile(speeds, 0.75)
    radius = np.median(np.linalg.norm(sample.points, axis=1))
    return float(_GRID_TRAVEL * radius / speed) if speed * radius > 0 else np.inf


def _trimmed_misfits(source: Array, target: Array, valid: Array) -> Array:
    """Fit a similarity to each set of (sets, n, 3) pairs by least trimmed squares.

    Returns each set's misfit, which is infinite where too few pairs are valid.
    """
    count = (_KEPT_SHARE * valid.sum(axis=1, keepdims=True)).astype(int)

    def keep_smallest(values: Array) -> Array:
        values = np.where(valid, values, np.inf)
        cutoff = np.take_along_axis(np.sort(values), count, axis=1)
        return (valid & (values <= cutoff)).astype(float)

    def relative_distance(points: Array) -> Array:
        distances = np.linalg.norm(points, axis=2)
        return distances / np.median(distances, axis=1, keepdims=True)

    # The first fit leaves out the poses farthest from their path's centre, as gross outliers are.
    kept = keep_smallest(np.maximum(relative_distance(source), relative_distance(target)))
    for _ in range(3):
        fit = procrustes.fit(source, target, kept, procrustes.Model())
        centred = target - fit.target_centre[:, None]
        scaled = fit.scale[:, None, None] * (source - fit.source_centre[:, None])
        squares = np.square(scaled @ fit.rotation.swapaxes(1, 2) - centred).sum(axis=2)
        kept = keep_smallest(squares)
    residual = (kept * squares).sum(axis=1)
    spread = (kept * np.square(centred).sum(axis=2)).sum(axis=1)
    misfits = np.sqrt(residual / spread)
    return np.where(np.isfinite(misfits) & (count[:, 0] >= 4), misfits, np.inf)


class _Shift(NamedTuple):
    standard_error: float  # first, so that the smallest is the best
    seconds: float


@np.errstate(all="ignore")
def _refine_on_motions(sparse: Track, dense: Track, start: float, max_change: float) -> float:
    """The shift with the smallest standard error over all strides, with rotations and without.

    `start` is kept unless that shift lies more than two standard errors from it.
    """
    shifts = []
    for use_rotations in (True, False):
        clean_sparse = _without_spikes(sparse, use_rotations)
        clean_dense = _without_spikes(dense, use_rotations)
        if min(len(clean_sparse), len(clean_dense)) <= _MIN_MOTIONS:
            continue
        for stride in _STRIDES:
            if _MIN_MOTIONS * stride >= len(clean_sparse):
                break
            shift = _fit_shift(clean_sparse, clean_dense, use_rotations, stride, start, max_change)
            if shift is not None:
                shifts.append(shift)
    if not shifts:
        return start
    best = min(shifts)
    return best.seconds if abs(best.seconds - start) > 2 * best.standard_error else start


def _without_spikes(track: Track, use_rotations: bool) -> Track:
    """Drop isolated bad poses, each of which would spoil several motions."""
    padded = np.pad(track.points, ((2, 2), (0, 0)), "reflect")
    smooth = np.median(sliding_window_view(padded, 5, axis=0), axis=2)
    long_step = np.quantile(lengths(np.diff(smooth, axis=0)), 0.9)
    good = lengths(track.points - smooth) <= _SPIKE_STEPS * long_step
    if use_rotations:
        good &= np.isfinite(track.rotations).all(axis=(1, 2))
    return track.rows(good)


def _fit_shift(
    sparse: Track, dense: Track, use_rotations: bool, stride: int, start: float, max_change: float
) -> _Shift | None:
    """Newton's method, for the shift at which the errors do not correlate with their own slope.

    None if it does not converge within `max_change` of `start`.
    """
    # The slope is a central difference over whole intervals of the dense track. Interpolation
    # averages noise away between two samples, so a shorter difference would pull the shift there.
    intervals = round(min(sparse.interval, max_change / 2) / dense.interval / 4)
    half_width = dense.interval * max(intervals, 1)
    # Newton's derivative is a second central difference. So there are six probes: before, at and
    # after the shift less `nudge`, and the same three for the shift plus `nudge`.
    nudge = half_width / 4
    probes = np.add.outer([-nudge, nudge], [-half_width, 0, half_width]).reshape(6, 1, 1)

    first = np.arange(0, len(sparse) - stride, len(sparse) // _MAX_MOTIONS + 1)
    ends = np.array([first, first + stride])
    rotations = sparse.rotations[ends] if use_rotations else None
    source = Motions.between(sparse.points[ends], rotations)

    shift = start
    weights = None
    for _ in range(_MAX_NEWTON_STEPS):
        times = sparse.times[ends] + shift + probes
        target, valid = _motions_at(dense, times, use_rotations)
        if valid.sum() < _MIN_MOTIONS:
            return None
        if weights is None:
            weights = _first_weights(source, target)
        weights = valid * weights
        errors = _motion_errors(source, target, weights)
        if not np.isfinite(errors).all():
            return None
        errors, weights = _whiten(errors, weights, valid)

        before, middle, after = errors[::3], errors[1::3], errors[2::3]
        gradients = weights * (middle * (after - before)).sum(axis=2)
        curvature = (gradients[1] - gradients[0]).sum() / (2 * nudge)
        blocks = np.array_split(gradients.mean(axis=0), _BLOCKS)
        block_steps = np.array([block.sum() for block in blocks]) / curvature
        step = -float(block_steps.sum())
        standard_error = float(block_steps.std(ddof=1) * np.sqrt(_BLOCKS))
        shift += step
        if not (curvature > 0 and abs(shift - start) <= max_change):
            return None
        if abs(step) < max(standard_error / 20, 1e-6 * half_width):
            return _Shift(standard_error, shift)
    return None


def _motions_at(track: Track, times: Array, use_rotations: bool) -> tuple[Motions, Array]:
    """The motions between (probes, 2, n) times, and which of the n are valid at every probe."""
    points, valid = track.points_at(times)
    rotations = track.rotations_at(times) if use_rotations else None
    return Motions.between(points, rotations), np.asarray(valid.all(axis=(0, 1)))


def _first_weights(source: Motions, target: Motions) -> Array:
    """Weights under which a jump counts no more than an upper-quartile step."""
    excesses = []
    for motions in (source, target):
        count = motions.translations.shape[-2]
        longest = lengths(motions.translations).reshape(-1, count).max(axis=0)
        excess = np.nan_to_num(longest / np.quantile(longest, 0.75))
        excesses.append(np.maximum(excess, 1))
    return 1 / np.max(excesses, axis=0) ** 2


def _motion_errors(source: Motions, target: Motions, weights: Array) -> Array:
    """The (probes, n, 3 or 6) errors left by a scale, and a rotation and lever arm between sensors.

    A camera's estimate mistakes part of each rotation for a translation, so that its rotations
    alone and its translations alone put the offset on opposite sides of the truth. Hence both are
    returned together, to be weighed by their full covariance.
    """
    if source.rotations is None or target.rotations is None:
        return _vector_residuals(source.translations, target.translations, weights)
    lever_terms = target.rotations - np.eye(3)
    of_translations = _vector_residuals(
        source.translations, target.translations, weights, lever_terms
    )
    of_rotations = _vector_residuals(axes(source.rotations), axes(target.rotations), weights)
    return np.concatenate([of_translations, of_rotations], axis=2)


def _vector_residuals(
    source: Array, target: Array, weights: Array, lever_terms: Array | None = None
) -> Array:
    """Fit `target = s R source + lever_terms @ arm` for each probe of (probes, n, 3) vectors.

    Returns the residuals, as shares of the target's RMS length.
    """
    probes = len(target)
    source = np.broadcast_to(source, target.shape)
    weights = np.broadcast_to(weights, target.shape[:2])
    # Adding the mirrored vectors makes both means zero, so the fit has no translation.
    sums = procrustes.moments(source, target, weights)
    sums += procrustes.moments(-source, -target, weights)
    source_variance, target_variance = procrustes.variances(sums)
    rotation = procrustes.solve(sums, procrustes.RIGID).rotation

    # With the rotation fixed, the scale and the arm are a weighted linear least-squares problem.
    rotated = (source @ rotation.swapaxes(1, 2))[..., None]
    columns = rotated / np.sqrt(source_variance)[:, None, None, None]
    if lever_terms is not None:
        columns = np.concatenate([columns, lever_terms], axis=3)
    design = np.nan_to_num(columns).reshape(probes, -1, columns.shape[3])
    observed = target.reshape(probes, -1, 1)
    weighted = design.swapaxes(1, 2) * weights.repeat(3, axis=1)[:, None]
    solution = np.linalg.pinv(weighted @ design, hermitian=True) @ (weighted @ observed)
    residuals = observed - design @ solution
    return residuals.reshape(target.shape) / np.sqrt(target_variance.mean())


def _whiten(errors: Array, weights: Array, valid: Array) -> tuple[Array, Array]:
    """The errors in units of their robust covariance, and the motions' next weights."""
    dimensions = errors.shape[2]
    at_shift = errors[1::3].mean(axis=0)
    for _ in range(3):
        covariance = (at_shift.T * weights) @ at_shift / weights.sum()
        variances, directions = np.linalg.eigh(covariance)
        floor = 1e-4 * variances[-1] + 1e-24
        whitening = directions / np.sqrt(np.maximum(variances, floor))
        squared_distances = np.square(at_shift @ whitening).sum(axis=1)
        weights = valid * (_STUDENT_DEGREES + dimensions) / (_STUDENT_DEGREES + squared_distances)
    return errors @ whitening, weights
