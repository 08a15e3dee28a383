"""Comparing an estimate with its reference: set the clock, associate the poses, fit, measure."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from regcli.backends import device
from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError, Refusal
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.stages import Stages
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj import metrics
from regcli.jobs.traj.clock import OffsetSearch
from regcli.jobs.traj.fit import PathFit
from regcli.jobs.traj.track import Track

Association = Literal["time", "name", "row"]  # what tells which poses correspond

_MIN_CLOCK_GAIN = 2.0  # warn if another clock offset would lower the error by more than this factor


@dataclass(frozen=True)
class TimeOptions:
    """The flags of `regcli traj` about time. The fields' names are keys of the report."""

    time_offset: float | str = 0.0  # seconds added to the estimate's stamps, or "auto"
    max_offset: float | None = None
    max_time_diff: float = 0.01
    rpe_delta: int = 1

    def __post_init__(self) -> None:
        searching = self.time_offset == "auto"
        if not searching:
            object.__setattr__(self, "time_offset", _parse_offset(self.time_offset))
        if self.max_offset is not None and not (searching and 0 < self.max_offset < math.inf):
            raise InputError(
                "--max-offset bounds --time-offset auto; "
                "give both, with a positive number of seconds"
            )
        if not 0 <= self.max_time_diff < math.inf:
            raise InputError(
                f"--max-time-diff must be seconds, 0 or more, and not {self.max_time_diff}"
            )
        if self.rpe_delta < 1:
            raise InputError(f"--rpe-delta must be 1 or more, and not {self.rpe_delta}")


def _parse_offset(given: float | str) -> float:
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise InputError(f"--time-offset must be seconds or 'auto', and not {given!r}")
    return seconds


class Correspondences(NamedTuple):
    """Row `estimate[i]` of the estimate goes with row `reference[i]` of the reference."""

    estimate: Array
    reference: Array


@dataclass(frozen=True, eq=False)
class Comparison:
    result: Result
    estimate: Trajectory  # on the reference's clock, and not yet moved
    reference: Trajectory
    association: Association
    time_offset: float
    rows: Correspondences = field(default=Correspondences(np.zeros(0, int), np.zeros(0, int)))
    ate: dict[str, Any] | None = None  # as `PoseErrors.summary` gives them; None without a fit
    rpe: dict[str, Any] | None = None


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
) -> Comparison:
    """A refused result still holds the best transform found, if there is one."""
    options = options.for_pairing("rows")
    request = device.Request.parse(options.device)
    association = _choose_association(estimate, reference, time_options)
    warnings = [*estimate.notes, *reference.notes]

    with stages("clock", "comparing the clocks"):
        clock = _set_clock(estimate, reference, association, time_options)
    if clock.warning:
        warnings.append(clock.warning)
    result = Result(model=str(options.model), refusal=clock.refusal)
    synchronised = estimate.delayed(clock.offset)
    comparison = Comparison(result, synchronised, reference, association, clock.offset)

    if result.ok:
        with stages("associate", "pairing the poses"):
            rows = _associate(estimate, reference, association, time_options, clock.offset)
            rows, dropped = _keep_finite(estimate, reference, rows)
        comparison = replace(comparison, rows=rows, result=replace(result, dropped=dropped))
        comparison = _fit(comparison, options, time_options, request, stages)
        with stages("errors", "measuring the errors"):
            comparison = _measure(comparison, time_options.rpe_delta)

    result = comparison.result
    clock_evidence = {"clock": clock.evidence} if clock.evidence else {}
    result = replace(
        result,
        warnings=warnings + result.warnings,
        evidence=result.evidence | clock_evidence,
        settings=vars(options) | vars(time_options) | result.settings,
        timings=stages.seconds,
    )
    return replace(comparison, result=result)


def _choose_association(
    estimate: Trajectory, reference: Trajectory, time_options: TimeOptions
) -> Association:
    timed = estimate.stamps is not None and reference.stamps is not None
    has_offset = time_options.time_offset != 0
    if has_offset and not timed:
        raise InputError(
            "--time-offset needs times in both trajectories, and one has none; drop it"
        )
    if estimate.images and reference.images and not has_offset:
        return "name"
    if timed:
        return "time"
    if len(estimate) != len(reference):
        raise InputError(
            f"the estimate has {len(estimate):,} poses and the reference {len(reference):,}, "
            "and without times they pair by row; give both the same frames, or save both as TUM"
        )
    return "row"


def _set_clock(
    estimate: Trajectory, reference: Trajectory, association: Association, options: TimeOptions
) -> _Clock:
    """Search for the offset if asked to. Otherwise check whether a nearby one fits much better."""
    search = _offset_search(estimate, reference) if association == "time" else None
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


def _associate(
    estimate: Trajectory,
    reference: Trajectory,
    association: Association,
    options: TimeOptions,
    offset: float,
) -> Correspondences:
    if association == "time":
        assert estimate.stamps is not None and reference.stamps is not None
        return associate_by_time(estimate.stamps, reference.stamps, options.max_time_diff, offset)
    if association == "row":
        return Correspondences(np.arange(len(estimate)), np.arange(len(reference)))
    reference_rows = {image.name: row for row, image in enumerate(reference.images)}
    pairs = [
        (row, reference_rows[image.name])
        for row, image in enumerate(estimate.images)
        if image.name in reference_rows
    ]
    rows = np.array(pairs, int).reshape(-1, 2)
    return Correspondences(rows[:, 0], rows[:, 1])


def associate_by_time(
    estimate: Array, reference: Array, max_diff: float, offset: float = 0.0
) -> Correspondences:
    """As evo does: each stamp of the shorter list takes the nearest of the other, in time order."""
    if len(estimate) > len(reference):
        reference_rows, estimate_rows = _nearest(reference, estimate + offset, max_diff)
    else:
        estimate_rows, reference_rows = _nearest(estimate, reference - offset, max_diff)
    return Correspondences(estimate_rows, reference_rows)


def _nearest(queries: Array, stamps: Array, max_diff: float) -> tuple[Array, Array]:
    """The rows of the queries that have a stamp within `max_diff`, and the rows of those stamps.

    Of two stamps that are equally near, the earlier wins.
    """
    order = np.argsort(queries, kind="stable")
    queries = queries[order]
    times, first_rows = np.unique(stamps, return_index=True)
    after = np.minimum(np.searchsorted(times, queries), len(times) - 1)
    before = np.maximum(after - 1, 0)
    earlier_wins = np.abs(times[before] - queries) <= np.abs(times[after] - queries)
    nearest = np.where(earlier_wins, before, after)
    close = np.abs(times[nearest] - queries) <= max_diff
    return order[close], first_rows[nearest[close]]


def _keep_finite(
    estimate: Trajectory, reference: Trajectory, rows: Correspondences
) -> tuple[Correspondences, dict[str, int]]:
    """The pairs that have both positions, and the report's counts of what was left out."""
    finite = finite_rows(estimate.positions[rows.estimate])
    finite &= finite_rows(reference.positions[rows.reference])
    dropped = {
        "non_finite": int((~finite).sum()),
        "unmatched": len(estimate) - len(np.unique(rows.estimate)),
    }
    return Correspondences(rows.estimate[finite], rows.reference[finite]), dropped


def _fit(
    comparison: Comparison,
    options: Options,
    time_options: TimeOptions,
    request: device.Request,
    stages: Stages,
) -> Comparison:
    """`comparison` with the result of fitting its paired positions."""
    source = comparison.estimate.positions[comparison.rows.estimate]
    target = comparison.reference.positions[comparison.rows.reference]
    if len(source) < 3:
        refused = comparison.result.refused(_too_few_pairs(comparison, time_options))
        return replace(comparison, result=replace(refused, pairs=len(source)))

    def fit_on(chosen: device.Device) -> Result:
        return replace(PathFit(source, target, options, chosen).result(), device=chosen.name)

    warnings: list[str] = []
    with stages("fit", "fitting"):
        result = device.run(fit_on, request, False, stages.tell, warnings.append)
    possible = min(len(comparison.estimate), len(comparison.reference))
    if 2 * len(source) < possible:
        warning = f"only {len(source):,} of {possible:,} poses have a partner"
        if comparison.association == "time":
            warning += "; raise --max-time-diff if the rates differ"
        warnings.append(warning)
    result = replace(result, warnings=warnings + result.warnings, dropped=comparison.result.dropped)
    return replace(comparison, result=result)


def _too_few_pairs(comparison: Comparison, options: TimeOptions) -> Refusal:
    count = len(comparison.rows.estimate)
    cause = f"only {count} usable poses pair by {comparison.association}, and a transform needs 3"
    advice = "check that both files are of the same run"
    if comparison.association == "time":
        cause += (
            f": the estimate runs {_time_range(comparison.estimate)} "
            f"and the reference {_time_range(comparison.reference)}"
        )
        advice = (
            f"try --time-offset auto, or raise --max-time-diff from {options.max_time_diff:g} s"
        )
    return Refusal("too_few_pairs", cause, advice)


def _time_range(trajectory: Trajectory) -> str:
    assert trajectory.stamps is not None
    return f"from {trajectory.stamps.min():.3f} to {trajectory.stamps.max():.3f} s"


def _measure(comparison: Comparison, rpe_delta: int) -> Comparison:
    """`comparison` with its ATE and RPE, if there is a transform."""
    result = comparison.result
    if result.transform is None:
        return comparison
    moved = comparison.estimate.rows(comparison.rows.estimate).moved(result.transform)
    reference = comparison.reference.rows(comparison.rows.reference)
    ate = metrics.absolute(moved, reference)
    rpe = metrics.relative(moved, reference, rpe_delta)

    warnings = list(result.warnings)
    if rpe_delta >= len(moved):
        warnings.append(
            f"there is no RPE: --rpe-delta {rpe_delta} needs more than the "
            f"{len(moved):,} paired poses"
        )
    pose_residuals = np.full(len(comparison.estimate), np.nan)
    pose_residuals[comparison.rows.estimate] = ate.distances
    result = replace(result, warnings=warnings, point_residuals=pose_residuals)
    return replace(comparison, result=result, ate=ate.summary(), rpe=rpe.summary())
