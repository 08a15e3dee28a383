"""An estimated trajectory and its reference, from poses to a result."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from regcli.backends import device as choice
from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.stages import Stages
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj import errors as pose_errors
from regcli.jobs.traj.clock import Clocks
from regcli.jobs.traj.fit import PathFit
from regcli.jobs.traj.track import Track

_WORTH_TELLING = 2.0  # the factor by which another clock offset would lower the error


@dataclass(frozen=True)
class Timing:
    time_offset: float | str = 0.0  # added to the estimate's stamps, or "auto"
    max_offset: float | None = None
    max_time_diff: float = 0.01
    rpe_delta: int = 1

    def __post_init__(self) -> None:
        if self.time_offset != "auto":
            try:
                seconds = float(self.time_offset)
            except ValueError:
                seconds = math.nan
            if not math.isfinite(seconds):
                raise InputError(
                    f"--time-offset must be seconds or 'auto', and not {self.time_offset!r}"
                )
            object.__setattr__(self, "time_offset", seconds)
        if self.max_offset is not None and not (
            self.time_offset == "auto" and 0 < self.max_offset < math.inf
        ):
            raise InputError(
                "--max-offset bounds --time-offset auto; give both, with a positive number of seconds"
            )
        if not 0 <= self.max_time_diff < math.inf:
            raise InputError(
                f"--max-time-diff must be seconds, 0 or more, and not {self.max_time_diff}"
            )
        if self.rpe_delta < 1:
            raise InputError(f"--rpe-delta must be 1 or more, and not {self.rpe_delta}")


@dataclass(eq=False)
class Comparison:
    result: Result
    estimate: Trajectory  # on the reference's clock, and not yet moved
    reference: Trajectory
    association: str
    time_offset: float = 0.0
    rows: tuple[Array, Array] = (
        np.zeros(0, int),
        np.zeros(0, int),
    )  # the pairs, in the estimate and the reference
    errors: dict[str, Any] = field(default_factory=lambda: {"ate": None, "rpe": None})


def compare(
    estimate: Trajectory, reference: Trajectory, options: Options, timing: Timing, stages: Stages
) -> Comparison:
    options, request = options.for_pairing("rows"), choice.Request.parse(options.device)
    notes, by = [*estimate.notes, *reference.notes], _association(estimate, reference, timing)
    result = Result(model=str(options.model))
    with stages("clock", "comparing the clocks"):
        offset, evidence = _offset(
            _clocks(estimate, reference) if by == "time" else None, timing, result, notes
        )
    found = Comparison(result, estimate.delayed(offset), reference, by, offset)
    if result.ok:
        with stages("associate", "pairing the poses"):
            dropped = _associate(
                found, _pairs(estimate, reference, by, timing.max_time_diff, offset)
            )
        paired, truth = estimate.rows(found.rows[0]), reference.rows(found.rows[1])
        if len(paired) < 3:
            result.pairs, result.reason = len(paired), _too_few(found, timing)
        else:
            with stages("fit", "fitting"):
                fit = partial(_fit, paired, truth, options)
                result = found.result = choice.run(fit, request, False, stages.tell, notes.append)
            if 2 * len(paired) < (most := min(len(estimate), len(reference))):
                hint = "; raise --max-time-diff if the rates differ" * (by == "time")
                notes.append(f"only {len(paired):,} of {most:,} poses have a partner{hint}")
        result.dropped = dropped
        with stages("errors", "measuring the errors"):
            _measure(found, paired, truth, timing.rpe_delta)
    result.warnings[:0] = notes
    result.evidence |= evidence
    result.settings = vars(options) | vars(timing) | result.settings
    result.timings = stages.seconds
    return found


def _clocks(estimate: Trajectory, reference: Trajectory) -> Clocks | None:
    own, other = Track.of(estimate), Track.of(reference)
    return Clocks(own, other) if own and other else None


def _association(estimate: Trajectory, reference: Trajectory, timing: Timing) -> str:
    timed = estimate.stamps is not None and reference.stamps is not None
    if timing.time_offset != 0 and not timed:
        raise InputError(
            "--time-offset needs times in both trajectories, and one has none; drop it"
        )
    if estimate.images and reference.images and timing.time_offset == 0:
        return "name"
    if not timed and len(estimate) != len(reference):
        raise InputError(
            f"the estimate has {len(estimate):,} poses and the reference {len(reference):,}, and without times they "
            "pair by row; give both the same frames, or save both as TUM"
        )
    return "time" if timed else "row"


def _offset(
    clocks: Clocks | None, timing: Timing, result: Result, notes: list[str]
) -> tuple[float, dict[str, Any]]:
    if isinstance(timing.time_offset, str):
        if clocks is None:
            result.reason = (
                "fewer than 3 poses have distinct times, so no clock offset can be found"
            )
            return 0.0, {}
        offset = clocks.search(timing.max_offset)
        if offset.reason:
            result.reason = offset.reason + ", or raise --max-offset" * bool(
                timing.max_offset and offset.misfit > 1
            )
        return offset.seconds, {"clock": offset._asdict()}
    if clocks:
        better, gain = clocks.near(timing.time_offset)
        if gain > _WORTH_TELLING and abs(better - timing.time_offset) > timing.max_time_diff:
            notes.append(
                f"the clocks seem to differ: an offset near {better:.3f} s fits {gain:.1f} times better; "
                "use --time-offset auto"
            )
    return timing.time_offset, {}


def _pairs(
    estimate: Trajectory, reference: Trajectory, by: str, max_diff: float, offset: float
) -> tuple[Array, Array]:
    if by == "time":
        assert estimate.stamps is not None and reference.stamps is not None
        return pose_errors.associate(estimate.stamps, reference.stamps, max_diff, offset)
    if by == "row":
        return np.arange(len(estimate)), np.arange(len(reference))
    known = {image.name: row for row, image in enumerate(reference.images)}
    shared = [
        (row, known[image.name]) for row, image in enumerate(estimate.images) if image.name in known
    ]
    rows = np.array(shared, int).reshape(-1, 2)
    return rows[:, 0], rows[:, 1]


def _associate(found: Comparison, rows: tuple[Array, Array]) -> dict[str, int]:
    """Keeps the pairs that have both positions, and counts what is left out."""
    finite = finite_rows(found.estimate.positions[rows[0]]) & finite_rows(
        found.reference.positions[rows[1]]
    )
    found.rows = rows[0][finite], rows[1][finite]
    return {
        "non_finite": int((~finite).sum()),
        "unmatched": len(found.estimate) - len(np.unique(rows[0])),
    }


def _fit(paired: Trajectory, truth: Trajectory, options: Options, place: choice.Device) -> Result:
    result = PathFit(paired.positions, truth.positions, options, place).result()
    result.device = place.name
    return result


def _too_few(found: Comparison, timing: Timing) -> str:
    problem = f"only {len(found.rows[0])} usable poses pair by {found.association}, and a transform needs 3"
    first, second = found.estimate.stamps, found.reference.stamps
    if found.association != "time" or first is None or second is None:
        return f"{problem}; check that both files are of the same run"
    return (
        f"{problem}: the estimate runs from {first.min():.3f} to {first.max():.3f} s and the reference from "
        f"{second.min():.3f} to {second.max():.3f} s; try --time-offset auto, or raise --max-time-diff from "
        f"{timing.max_time_diff:g} s"
    )


def _measure(found: Comparison, paired: Trajectory, truth: Trajectory, delta: int) -> None:
    result = found.result
    if result.transform is None:
        return
    moved = paired.moved(result.transform)
    absolute, relative = (
        pose_errors.absolute(moved, truth),
        pose_errors.relative(moved, truth, delta),
    )
    for name, (distances, degrees) in (("ate", absolute), ("rpe", relative)):
        found.errors[name] = {
            "pairs": int(np.isfinite(distances).sum()),
            "translation": pose_errors.statistics(distances),
            "rotation_degrees": pose_errors.statistics(degrees),
        }
    if delta >= len(paired):
        result.warnings.append(
            f"there is no RPE: --rpe-delta {delta} needs more than the {len(paired):,} paired poses"
        )
    result.point_residuals = np.full(len(found.estimate), np.nan)
    result.point_residuals[found.rows[0]] = absolute[0]
