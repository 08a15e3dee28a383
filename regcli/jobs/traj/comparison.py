"""Comparing an estimate with its reference: set the clock, associate the poses, fit, measure."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regcli.backends import device
from regcli.core import procrustes
from regcli.core.arrays import Array
from regcli.core.errors import InputError, Refusal
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj import association, extrinsic, lever_check, metrics, rotations
from regcli.jobs.traj.association import Association, PosePairs
from regcli.jobs.traj.clock import OffsetSearch
from regcli.jobs.traj.extrinsic import Extrinsic
from regcli.jobs.traj.fit import PathFit, unaligned
from regcli.jobs.traj.geodesy import Projection
from regcli.jobs.traj.metrics import PoseErrors
from regcli.jobs.traj.options import FrameOptions, TimeOptions
from regcli.jobs.traj.track import Track

_MIN_CLOCK_GAIN = 2.0  # warn if another clock offset would lower the error by more than this factor
_ROUNDS = 4  # between a lever arm and the scale or the clock offset, which depend on each other
_SAME_OFFSET = 1e-4  # seconds


@dataclass(frozen=True, eq=False)
class Comparison:
    result: Result
    estimate: Trajectory  # on the reference's clock, and not yet moved
    reference: Trajectory
    association: Association
    time_offset: float
    pairs: PosePairs | None = None
    extrinsic: Extrinsic | None = None
    projection: Projection | None = None  # of positions that were read in degrees
    # The rest is there once there is a fit, even a refused one.
    fit: Sim3 | None = None
    finding: rotations.Finding | None = None
    absolute: PoseErrors | None = None
    relative: PoseErrors | None = None
    drift: dict[str, Any] | None = None

    @property
    def ate(self) -> dict[str, Any] | None:
        return self.absolute.summary() if self.absolute else None

    @property
    def rpe(self) -> dict[str, Any] | None:
        return self.relative.summary() if self.relative else None

    def placed(self, poses: Trajectory) -> Trajectory:
        """Poses of the estimate, in the reference's world and for the reference's sensor."""
        moved = poses.moved(self.fit or Sim3())
        return moved.mounted(self.extrinsic.transform.inverse()) if self.extrinsic else moved


class _Clock(NamedTuple):
    """The offset to use, and what there is to say about it."""

    offset: float
    refusal: Refusal | None = None
    warning: str | None = None
    evidence: dict[str, Any] | None = None


def compare(
    estimate: Trajectory,
    reference: Trajectory,
    options: Options,
    time_options: TimeOptions,
    stages: Stages,
    frames: FrameOptions | None = None,
) -> Comparison:
    """A refused result still holds the best transform found, if there is one.

    `frames.extrinsic` is "auto", a `Sim3` or None.
    """
    frames = frames or FrameOptions()
    options = options.for_pairing("rows")
    request = device.Request.parse(options.device)
    _check_extrinsic(estimate, frames)
    kind = association.choose(estimate, reference, time_options)

    def set_clock(poses: Trajectory) -> _Clock:
        with stages("clock", "comparing the clocks"):
            return _set_clock(poses, reference, kind, time_options)

    def compare_at(clock: _Clock) -> Comparison:
        model = "none" if frames.no_align else str(options.model)
        result = Result(model=model, refusal=clock.refusal)
        blank = Comparison(result, estimate.delayed(clock.offset), reference, kind, clock.offset)
        if not result.ok:
            return blank
        with stages("associate", "pairing the poses"):
            pairs = association.pair(estimate, reference, kind, time_options, clock.offset)
        result = replace(result, pairs=len(pairs), dropped=pairs.dropped)
        if len(pairs) < (1 if frames.no_align else association.MIN_PAIRS):
            refusal = association.too_few(blank.estimate, reference, kind, time_options, len(pairs))
            return replace(blank, result=result.refused(refusal))
        with stages("fit", "fitting"):
            result, mount = _fit(pairs, options, frames, request, stages)
        fitted = replace(blank, result=result, pairs=pairs, extrinsic=mount, fit=result.transform)
        with stages("errors", "measuring the errors"):
            return _measure(fitted, time_options.rpe_delta)

    clock = set_clock(estimate)
    comparison = compare_at(clock)
    # A lever arm can pass for a delay, so the clocks are compared again without it.
    for _ in range(_ROUNDS):
        if not (comparison.extrinsic and comparison.fit):
            break
        clock = set_clock(estimate.mounted(comparison.extrinsic.to_sensor(comparison.fit.scale)))
        if not clock.refusal and abs(clock.offset - comparison.time_offset) < _SAME_OFFSET:
            break
        comparison = compare_at(clock)

    result = comparison.result
    warnings = [*estimate.notes, *reference.notes, *filter(None, [clock.warning])]
    if _confounded(comparison, time_options):
        warnings.append(
            "without the reference's rotations, a vehicle's lever arm along its way passes for a "
            "delay, so neither may be right; give --time-offset in seconds, or --extrinsic T"
        )
    clock_evidence = {"clock": clock.evidence} if clock.evidence else {}
    result = replace(
        result,
        warnings=warnings + _pairing_warnings(comparison) + result.warnings,
        evidence=result.evidence | clock_evidence,
        settings=vars(options) | vars(time_options) | result.settings,
        timings=stages.seconds,
    )
    return replace(comparison, result=result)


def _confounded(comparison: Comparison, options: TimeOptions) -> bool:
    """Whether both the clock offset and the lever arm came from positions, with few turns."""
    mount = comparison.extrinsic
    partly_open = mount is not None and len(mount.undetermined) > 0
    return (
        options.time_offset == "auto" and partly_open and not rotations.turns(comparison.reference)
    )


def _check_extrinsic(estimate: Trajectory, frames: FrameOptions) -> None:
    if frames.extrinsic is not None and not rotations.turns(estimate):
        raise InputError(
            "--extrinsic needs the estimate's rotations, and it has none that change; "
            "give the file with rotations first"
        )


def _set_clock(
    estimate: Trajectory, reference: Trajectory, kind: Association, options: TimeOptions
) -> _Clock:
    """Search for the offset if asked to. Otherwise check whether a nearby one fits much better."""
    search = _offset_search(estimate, reference) if kind == "time" else None
    if isinstance(options.time_offset, str):
        if search is None:
            cause = "fewer than 3 poses have distinct times, so no clock offset can be found"
            return _Clock(0.0, Refusal("too_few_times", cause))
        offset = search.best(options.max_offset)
        refusal = offset.refusal(bounded=options.max_offset is not None)
        return _Clock(offset.seconds, refusal, evidence=offset.as_evidence())

    given = options.time_offset
    if search is not None:
        better, gain = search.best_near(given)
        if gain > _MIN_CLOCK_GAIN and abs(better - given) > options.max_time_diff:
            warning = (
                f"the clocks seem to differ: an offset near {better:.3f} s fits {gain:.1f} times "
                "better; use --time-offset auto"
            )
            return _Clock(given, warning=warning)
    return _Clock(given)


def _offset_search(estimate: Trajectory, reference: Trajectory) -> OffsetSearch | None:
    estimate_track = Track.of(estimate)
    reference_track = Track.of(reference)
    if estimate_track is None or reference_track is None:
        return None
    return OffsetSearch(estimate_track, reference_track)


def _pairing_warnings(comparison: Comparison) -> list[str]:
    pairs = comparison.pairs
    if pairs is None:
        return []
    warnings = list(pairs.notes)
    possible = min(len(comparison.estimate), len(comparison.reference))
    if 2 * len(pairs) < possible:
        warning = f"only {len(pairs):,} of {possible:,} poses have a partner"
        if comparison.association == "time" and not pairs.interpolated:
            warning += "; use --interpolate, or raise --max-time-diff, if the rates differ"
        warnings.append(warning)
    return warnings


def _fit(
    pairs: PosePairs,
    options: Options,
    frames: FrameOptions,
    request: device.Request,
    stages: Stages,
) -> tuple[Result, Extrinsic | None]:
    """The fit of the paired positions, with the estimate's taken to the reference's sensor."""
    target = pairs.reference.positions

    def fit(source: Array) -> Result:
        usable = np.isfinite(source).all(axis=1)  # a lever arm needs a rotation
        dropped = pairs.dropped | {"non_finite": pairs.dropped["non_finite"] + int((~usable).sum())}
        if usable.sum() < (1 if frames.no_align else association.MIN_PAIRS):
            cause = f"only {usable.sum()} paired poses have the rotation that --extrinsic needs"
            return Result(refusal=Refusal("too_few_pairs", cause), dropped=dropped)
        if frames.no_align:
            return replace(unaligned(source[usable], target[usable]), dropped=dropped)

        def fit_on(chosen: device.Device) -> Result:
            found = PathFit(source[usable], target[usable], options, chosen).result()
            return replace(found, device=chosen.name)

        warnings: list[str] = []
        result = device.run(fit_on, request, False, stages.tell, warnings.append)
        return replace(result, warnings=warnings + result.warnings, dropped=dropped)

    if frames.extrinsic is None:
        return fit(pairs.estimate.positions), None

    model = procrustes.RIGID if frames.no_align else options.transforms
    held_scale = model.scale_low if model.holds_scale else None
    if frames.estimates_extrinsic:
        mount = extrinsic.estimate(pairs, held_scale)
    else:
        mount = extrinsic.given(pairs, frames.extrinsic)
    scale = held_scale or mount.scale
    for _ in range(_ROUNDS):
        result = fit(pairs.estimate.mounted(mount.to_sensor(scale)).positions)
        if result.transform is None or abs(result.scale / scale - 1) < 1e-6:
            break
        scale = result.scale
    return replace(result, warnings=mount.warnings(pairs) + result.warnings), mount


def _measure(comparison: Comparison, rpe_delta: int) -> Comparison:
    """`comparison` with its errors, if there is a fit."""
    result, pairs, mount = comparison.result, comparison.pairs, comparison.extrinsic
    if comparison.fit is None or pairs is None:
        return comparison
    finding = rotations.check(pairs, comparison.fit, mount.transform if mount else None)
    moved = comparison.placed(pairs.estimate)
    if not finding.comparable:
        moved = replace(moved, rotations=np.full_like(moved.rotations, np.nan))
    absolute = metrics.absolute(moved, pairs.reference)

    warnings = list(result.warnings)
    if result.ok and mount and finding.code == "convention":  # the lever arm turns with them
        result = result.refused(Refusal("settings", f"--extrinsic cannot be used: {finding.cause}"))
    if finding.warning and (comparison.result.ok or not finding.comparable):
        warnings.append(finding.warning)
    if finding.comparable and rpe_delta >= len(moved):
        warnings.append(
            f"there is no RPE: --rpe-delta {rpe_delta} needs more than the "
            f"{len(moved):,} paired poses"
        )
    if result.ok and finding.code in ("compared", "missing", "constant"):
        warnings += lever_check.warnings(pairs, mount, absolute.distances)

    pose_residuals = np.full(len(comparison.estimate), np.nan)
    pose_residuals[pairs.rows] = absolute.distances
    return replace(
        comparison,
        result=replace(result, warnings=warnings, point_residuals=pose_residuals),
        finding=finding,
        absolute=absolute,
        relative=metrics.relative(moved, pairs.reference, rpe_delta),
        drift=metrics.drift(moved, pairs.reference),
    )
