"""Pairing the poses of an estimate with those of its reference: by name, by time or by row."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError, Refusal
from regcli.core.trajectory import Trajectory
from regcli.jobs.traj.options import POSITION_FORMATS, TimeOptions

Association = Literal["time", "name", "row"]  # what tells which poses correspond

MIN_PAIRS = 3  # for a transform


class Correspondences(NamedTuple):
    """Row `estimate[i]` of the estimate goes with row `reference[i]` of the reference."""

    estimate: Array
    reference: Array


@dataclass(frozen=True, eq=False)
class PosePairs:
    """Pose i of `estimate` goes with pose i of `reference`, and both have a position."""

    estimate: Trajectory
    reference: Trajectory
    rows: Array  # of the whole estimate; the nearest in time, where that is interpolated
    dropped: dict[str, int] = field(default_factory=dict)  # the report's counts
    interpolated: str | None = None  # "estimate" or "reference"
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)


def choose(estimate: Trajectory, reference: Trajectory, options: TimeOptions) -> Association:
    timed = estimate.stamps is not None and reference.stamps is not None
    flags = {"--time-offset": options.time_offset != 0, "--interpolate": options.interpolate}
    asked = [flag for flag, given in flags.items() if given]
    if asked and not timed:
        raise InputError(f"{asked[0]} needs times in both trajectories, and one has none; drop it")
    if estimate.pose_names and reference.pose_names and not asked:
        shared = associate_by_name(estimate.pose_names, reference.pose_names).estimate
        if len(shared) >= MIN_PAIRS or not timed:
            return "name"
    if timed:
        return "time"
    if len(estimate) != len(reference):
        raise InputError(
            f"the estimate has {len(estimate):,} poses and the reference {len(reference):,}, "
            "and without times or names in both they pair by row; "
            "give both the same frames, or save both as TUM"
        )
    return "row"


def pair(
    estimate: Trajectory,
    reference: Trajectory,
    association: Association,
    options: TimeOptions,
    offset: float,
) -> PosePairs:
    """`offset` is added to the estimate's stamps."""
    if association == "time":
        return _pair_by_time(estimate, reference, options, offset)
    if association == "name":
        rows = associate_by_name(estimate.pose_names, reference.pose_names)
    else:
        rows = Correspondences(np.arange(len(estimate)), np.arange(len(reference)))
    return _at_rows(estimate, reference, rows)


def too_few(
    estimate: Trajectory,
    reference: Trajectory,
    association: Association,
    options: TimeOptions,
    count: int,
) -> Refusal:
    cause = f"only {count} usable poses pair by {association}"
    if count:
        cause += f", and a transform needs {MIN_PAIRS}"
    advice = "check that both files are of the same run"
    if association == "time":
        cause += (
            f": the estimate runs {_time_range(estimate)} "
            f"and the reference {_time_range(reference)}"
        )
        advice = (
            f"try --time-offset auto, or raise --max-time-diff from {options.max_time_diff:g} s"
        )
    elif association == "name":
        cause += (
            f": the estimate has names such as {estimate.pose_names[0][:60]!r}, "
            f"and the reference such as {reference.pose_names[0][:60]!r}"
        )
    return Refusal("too_few_pairs", cause, advice)


def _time_range(trajectory: Trajectory) -> str:
    assert trajectory.stamps is not None
    return f"from {trajectory.stamps.min():.3f} to {trajectory.stamps.max():.3f} s"


def _at_rows(estimate: Trajectory, reference: Trajectory, rows: Correspondences) -> PosePairs:
    finite = finite_rows(estimate.positions[rows.estimate])
    finite &= finite_rows(reference.positions[rows.reference])
    dropped = {
        "non_finite": int((~finite).sum()),
        "unmatched": len(estimate) - len(np.unique(rows.estimate)),
    }
    kept = rows.estimate[finite]
    return PosePairs(estimate.rows(kept), reference.rows(rows.reference[finite]), kept, dropped)


# By name


def associate_by_name(estimate: Sequence[str], reference: Sequence[str]) -> Correspondences:
    """By whole names or, if that pairs more, without their folders, or their extensions too.

    A name that is not unique in its file pairs with nothing.
    """
    best: list[tuple[int, int]] = []
    for simplified in (str, _file_name, _stem):
        estimate_rows = _unique_rows([simplified(name) for name in estimate])
        reference_rows = _unique_rows([simplified(name) for name in reference])
        shared = [name for name in estimate_rows if name in reference_rows]
        if len(shared) > len(best):
            best = [(estimate_rows[name], reference_rows[name]) for name in shared]
    rows = np.array(best, int).reshape(-1, 2)
    return Correspondences(rows[:, 0], rows[:, 1])


def _unique_rows(names: list[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: row for row, name in enumerate(names) if name and counts[name] == 1}


def _file_name(name: str) -> str:
    return re.split(r"[/\\]", name)[-1].casefold()


def _stem(name: str) -> str:
    """Also without leading zeros, which a spreadsheet drops."""
    return re.sub(r"^0+(?=\d)|\.[a-z]\w{1,3}$", "", _file_name(name))


# By time


def _pair_by_time(
    estimate: Trajectory, reference: Trajectory, options: TimeOptions, offset: float
) -> PosePairs:
    assert estimate.stamps is not None and reference.stamps is not None
    rows = associate_by_time(estimate.stamps, reference.stamps, options.max_time_diff, offset)
    estimate = estimate.delayed(offset)
    nearest = _at_rows(estimate, reference, rows)
    if options.interpolate is False:
        return nearest
    between = _interpolated(estimate, reference)
    if options.interpolate:
        return between
    if 2 * len(nearest) < len(between) or len(nearest) < MIN_PAIRS <= len(between):
        note = (
            f"times within {options.max_time_diff:g} s give {len(nearest):,} pairs, so the "
            f"{between.interpolated} is interpolated at the other's times, which gives "
            f"{len(between):,}; --interpolate asks for that, and --no-interpolate forbids it"
        )
        return replace(between, notes=(note,))
    # Nearest times give evo's figures, which a table of positions has none of.
    is_table = estimate.format in POSITION_FORMATS or reference.format in POSITION_FORMATS
    enough = len(between) >= max(len(nearest) / 2, MIN_PAIRS)
    return between if is_table and enough else nearest


def _interpolated(estimate: Trajectory, reference: Trajectory) -> PosePairs:
    """The denser trajectory is interpolated at the times of the sparser."""
    assert estimate.stamps is not None and reference.stamps is not None
    if _interval(reference) <= _interval(estimate):
        side = "reference"
        rows = np.argsort(estimate.stamps, kind="stable")
        first, second = estimate.rows(rows), reference.at(estimate.stamps[rows])
        covered = finite_rows(second.positions)
    else:
        side = "estimate"
        order = np.argsort(reference.stamps, kind="stable")
        times = reference.stamps[order]
        rows = _nearest(times, estimate.stamps, np.inf)[1]
        first, second = estimate.at(times), reference.rows(order)
        covered = finite_rows(first.positions)
    kept = finite_rows(first.positions) & finite_rows(second.positions)
    dropped = {
        "non_finite": int((covered & ~kept).sum()),
        "unmatched": len(estimate) - len(np.unique(rows[covered])),
    }
    return PosePairs(first.rows(kept), second.rows(kept), rows[kept], dropped, side)


def _interval(trajectory: Trajectory) -> float:
    assert trajectory.stamps is not None
    intervals = np.diff(trajectory.stamps[trajectory.distinct()])
    return float(np.median(intervals)) if len(intervals) else np.inf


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
