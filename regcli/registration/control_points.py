"""Control points: two tables whose rows pair by name, and each point's residual."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from regcli.core.arrays import Array, finite_rows, lengths
from regcli.core.cloud import Cloud
from regcli.core.errors import InputError, Refusal
from regcli.core.result import ControlPoint, Result
from regcli.core.stages import Listener
from regcli.io.table import is_name
from regcli.registration.blunders import suspects
from regcli.registration.paired.verdict import NO_CONSENSUS
from regcli.registration.pairing import Job

_MOST_ROWS = 10_000  # a larger table is a scan, whose other columns are not even read
_FEW_ROWS = 100  # more could be a scan with numbered points, so faults in the names are no error
_MOST_LISTED = 6  # names in one message
# Other formats skip their fields unless an output needs them, which must not change the result.
_TABLES = ("csv", "txt", "xyz", "pts", "text", "array")
_FIRST_COLUMN = "column_0"  # of a table with no header, if it is not a coordinate
_BY_ORDER = "--pairing rows pairs the rows in their order"
_SWAP_AXES = (
    "if one table gives northing before easting, title its columns name, northing, easting, height"
)
_CLEARLY_WORSE = 9  # the ratio of two fits' squared residuals
_DISAGREE = Refusal(
    NO_CONSENSUS.code,
    "too few of the control points agree on any transform",
    "check their names and coordinates, or add points",
)


class _Column(NamedTuple):
    title: str
    names: list[str]  # "" where a row has none
    numbers: Array | None  # if the names are all whole numbers

    @property
    def counts_rows(self) -> bool:
        return self.numbers is not None and bool((self.numbers[1:] > self.numbers[:-1]).all())


@dataclass(frozen=True, eq=False)
class Names:
    """The names of both tables' rows, and the rows that pair."""

    source: list[str]
    target: list[str]
    source_rows: Array
    target_rows: Array

    @property
    def in_order(self) -> bool:
        """Whether row i pairs with row i, as it would without names."""
        rows = np.arange(max(len(self.source), len(self.target)))
        return np.array_equal(self.source_rows, rows) and np.array_equal(self.target_rows, rows)

    def paired(self, job: Job) -> Job:
        """The job on the pairs alone. Weights belong to the source's rows."""
        if self.in_order:
            return job
        return replace(
            job,
            source=np.asarray(job.source)[self.source_rows],
            target=np.asarray(job.target)[self.target_rows],
            weights=None if job.weights is None else np.asarray(job.weights)[self.source_rows],
        )

    def annotated(self, result: Result, job: Job) -> Result:
        """From the result of `paired(job)`, that of `job`, with its points by name."""
        pairs = self.paired(job)
        points = self._measured(result, pairs)
        warnings = _warn_of_outliers(points)
        if result.ok:
            points, doubts = _with_suspects(points, pairs)
            warnings += doubts + _warn_if_turned_over(points, pairs, result)
        elif result.code == NO_CONSENSUS.code:
            result = result.refused(_DISAGREE)
        elif result.refusal and result.code == "mirrored":
            result = result.refused(result.refusal._replace(advice=_SWAP_AXES))
        per_row = None
        if result.point_residuals is not None:
            per_row = np.full(len(self.source), np.nan, result.point_residuals.dtype)
            per_row[self.source_rows] = result.point_residuals
        unpaired = len(self.source) - len(self.source_rows)
        return replace(
            result,
            control_points=[*points, *self._without_partner()],
            point_residuals=per_row,
            dropped=result.dropped | ({"no_partner": unpaired} if unpaired else {}),
            warnings=[*result.warnings, *warnings],
        )

    def _measured(self, result: Result, pairs: Job) -> list[ControlPoint]:
        names = [self.source[row] or f"row {row + 1}" for row in self.source_rows]
        if result.transform is None or result.residuals is None:
            return [ControlPoint(name, "unused") for name in names]
        offsets = result.transform.apply(np.asarray(pairs.source)) - np.asarray(pairs.target)
        distances = lengths(offsets)
        within = distances <= result.residuals.threshold
        # Least squares sets no point aside, and a blunder then pulls good ones past the threshold.
        statuses = np.where(within | (pairs.options.loss == "l2"), "inlier", "outlier")
        if pairs.weights is not None:
            statuses[np.asarray(pairs.weights) == 0] = "check"
        return [
            ControlPoint(name, str(status), float(distance), tuple(offset.tolist()))
            if finite
            else ControlPoint(name, "unused")
            for name, status, distance, offset, finite in zip(
                names, statuses, distances, offsets, finite_rows(offsets), strict=True
            )
        ]

    def _without_partner(self) -> list[ControlPoint]:
        sides = {
            "source_only": (self.source, self.source_rows),
            "target_only": (self.target, self.target_rows),
        }
        return [
            ControlPoint(names[row] or f"row {row + 1}", status)
            for status, (names, rows) in sides.items()
            for row in np.setdiff1d(np.arange(len(names)), rows)
        ]


def match_names(
    source: Cloud, target: Cloud, labels: tuple[str, str], by_order: bool, warn: Listener
) -> Names | None:
    """None if names do not pair these clouds. `labels` are what messages call them.

    With `by_order`, names count only if they pair the rows as their order does.
    """
    candidates = list(product(_name_columns(source), _name_columns(target)))
    if not candidates:
        return None
    ours, theirs = max(candidates, key=_promise)
    few = min(len(source), len(target)) <= _FEW_ROWS
    if not few and ours.counts_rows and theirs.counts_rows:
        return None
    source_keys, target_keys = _keys(ours.names, theirs.names)
    if source_keys == target_keys:
        rows = np.arange(len(source))
        return Names(ours.names, theirs.names, rows, rows)

    row_of = {key: row for row, key in enumerate(target_keys) if key}
    pairs = [(row, row_of[key]) for row, key in enumerate(source_keys) if key in row_of]
    same_count = len(source) == len(target)
    if by_order:
        if same_count and any(row != partner for row, partner in pairs):
            warn(f"the points' names are in different orders, but {_BY_ORDER}")
        return None
    fault = _repeats(ours, labels[0]) or _repeats(theirs, labels[1])
    if fault is None and len(pairs) >= 3:
        source_rows, target_rows = np.array(pairs).T
        return Names(ours.names, theirs.names, source_rows, target_rows)

    fault = fault or (
        f"{labels[0]} and {labels[1]} share {len(pairs)} of their points' names, and a transform "
        f"needs 3: one has {_listed(ours.names)}, and the other {_listed(theirs.names)}"
    )
    titled = _FIRST_COLUMN not in (ours.title, theirs.title)
    if few and titled and (pairs or not same_count):
        otherwise = _BY_ORDER if same_count else "--pairing none ignores them"
        raise InputError(f"{fault}; correct the names ({otherwise})")
    warn(f"{fault}; so the names were ignored")
    return None


def _name_columns(cloud: Cloud) -> list[_Column]:
    if cloud.format not in _TABLES or len(cloud) > _MOST_ROWS:
        return []
    columns = []
    for title, values in cloud.fields.items():
        is_plain = values.ndim == 1 and values.dtype.kind in "Uiu"
        if is_plain and (is_name(title) or title == _FIRST_COLUMN):
            names = [str(value).strip() for value in values.tolist()]
            given = list(filter(None, names))
            if 2 * len(set(given)) > len(given):  # otherwise they are classes, such as "wall"
                columns.append(_Column(title, names, None if values.dtype.kind == "U" else values))
    return columns


def _promise(columns: tuple[_Column, _Column]) -> tuple[bool, int]:
    """Names come before the row numbers that a table may have beside them."""
    ours, theirs = columns
    source_keys, target_keys = _keys(ours.names, theirs.names)
    shared = len(set(source_keys) & set(target_keys) - {""})
    return shared > 0 and not (ours.counts_rows and theirs.counts_rows), shared


def _keys(source: list[str], target: list[str]) -> tuple[list[str], list[str]]:
    """Case is ignored, unless it tells two points of one table apart."""
    ours, theirs = ([name.casefold() for name in names] for names in (source, target))
    if len(set(ours)) == len(set(source)) and len(set(theirs)) == len(set(target)):
        return ours, theirs
    return source, target


def _repeats(column: _Column, label: str) -> str | None:
    repeated = [name for name, count in Counter(column.names).items() if name and count > 1]
    return f"{label}: more than one point is named {_listed(repeated)}" if repeated else None


def _warn_of_outliers(points: list[ControlPoint]) -> list[str]:
    residuals = {
        status: [(point.residual or 0.0, point.name) for point in points if point.status == status]
        for status in ("inlier", "outlier")
    }
    if not all(residuals.values()):
        return []
    worst_first = sorted(residuals["outlier"], reverse=True)
    outliers = _listed([f"{name} by {residual:.3g}" for residual, name in worst_first])
    within, _ = max(residuals["inlier"])
    return [
        f"the fit misses {outliers}, where the other control points lie within {within:.3g}; "
        "check for a mistyped name or coordinate"
    ]


def _warn_if_turned_over(points: list[ControlPoint], pairs: Job, result: Result) -> list[str]:
    """Points in one plane, as any three are, fit their mirror image by turning over."""
    rows = [row for row, point in enumerate(points) if point.status in ("inlier", "suspect")]
    if result.transform is None or result.transform.rotation[2, 2] >= 0 or not rows:
        return []
    moved = result.transform.apply(np.asarray(pairs.source)[rows])
    target = np.asarray(pairs.target, np.float64)[rows]
    covariance = (moved - moved.mean(axis=0)).T @ (target - target.mean(axis=0))
    sizes = np.linalg.svd(covariance, compute_uv=False)
    squares = np.sum((moved - target) ** 2)
    # Umeyama (1991): the best reflection and the best rotation differ by the last singular value.
    reflected = squares + 4 * sizes[2] * np.sign(np.linalg.det(covariance))
    if reflected > _CLEARLY_WORSE * squares + 1e-12 * sizes[0]:
        return []
    return [
        "the fit turns the source upside down, and the control points are too flat to tell that "
        f"from a mirror image; {_SWAP_AXES}"
    ]


def _with_suspects(points: list[ControlPoint], pairs: Job) -> tuple[list[ControlPoint], list[str]]:
    """The points with any blunder among the inliers marked, and a warning of it."""
    rows = [row for row, point in enumerate(points) if point.status == "inlier"]
    source, target = (np.asarray(side, np.float64)[rows] for side in (pairs.source, pairs.target))
    weights = np.ones(len(rows))
    if pairs.weights is not None:
        weights = np.asarray(pairs.weights, np.float64)[rows]
    found = suspects(source, target, weights, pairs.options.for_pairing("rows").transforms)
    if not found:
        return points, []
    marked = list(points)
    for suspect in found:
        marked[rows[suspect.row]] = replace(points[rows[suspect.row]], status="suspect")
    first, *others = (points[rows[suspect.row]].name for suspect in found)
    warning = (
        f"the control point {first} pulls the fit: the others agree to {found[0].others:.3g} "
        f"without it, and then miss it by {found[0].miss:.3g}; check its coordinates"
    )
    return marked, [f"{warning}, unless the fault is in {_listed(others)}" if others else warning]


def _listed(names: list[str]) -> str:
    shown = ", ".join(name[:60] for name in names[:_MOST_LISTED])
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED} more"
