"""A result's figures as labelled lines, the same on the terminal and in pictures."""

from __future__ import annotations

import math

from regcli.core.result import ControlPoint, Residuals, Result, percent
from regcli.core.sim3 import Sim3

Rows = list[tuple[str, str]]  # a label and a value

_MAX_ALTERNATIVES = 3
_LEAST_CHANCE = 0.001  # of an alternative that is worth a line
_STATUS_WORDS = {"inlier": "", "check": "check point"}

POINT_HEADINGS = ("point", "residual", "dx", "dy", "dz", "")


def of_trust(result: Result, transform: Sim3 | None) -> Rows:
    """How sure the result is, and how its alternatives differ from `transform`, the best pose."""
    rows = []
    if result.code:
        rows.append(("refusal", result.code))
    if result.confidence is not None and transform:
        chance = f"{percent(result.confidence)} that this pose is right"
        bar = result.settings.get("min_confidence")
        if bar is not None and result.confidence < bar:
            chance += f"; {100 * bar:.10g}% is needed"
        rows.append(("confidence", chance))
    for other in result.alternatives[:_MAX_ALTERNATIVES]:
        if transform and other.confidence >= _LEAST_CHANCE:
            difference = _difference(other.transform, transform)
            rows.append(("alternative", f"{percent(other.confidence)} for a pose {difference}"))
    return rows


def _difference(other: Sim3, best: Sim3) -> str:
    relative = other @ best.inverse()
    shift = math.dist(other.translation, best.translation)
    words = f"that differs by {relative.degrees:.1f} degrees, and by {shift:.3g} in translation"
    scale = f"{relative.scale:.3g}"
    return words if scale == "1" else f"{words}, at {scale} times the scale"


def of_transform(transform: Sim3 | None) -> Rows:
    if transform is None:
        return []
    return [
        ("scale", f"{transform.scale:.9g}"),
        ("rotation", f"{transform.degrees:.6g} degrees"),
        ("translation", "  ".join(f"{value:.10g}" for value in transform.translation)),
    ]


def of_fit(result: Result) -> Rows:
    residuals = result.residuals
    if residuals is None:
        return []
    paired = result.pairing == "rows"
    kind_of_pairs = "used" if paired else "nearest neighbours"
    spread = f"median {residuals.median:.3g}, p95 {residuals.p95:.3g}, max {residuals.max:.3g}"
    ending = "converged" if result.converged else "stopped"
    return [
        ("pairs", f"{result.pairs:,} {kind_of_pairs}{left_out(result.dropped)}"),
        ("inliers" if paired else "fitness", inliers(residuals)),
        ("residuals", spread),
        ("refits", f"{result.iterations}, {ending}"),
    ]


def of_systems(result: Result) -> Rows:
    systems = {"source CRS": result.source_crs, "target CRS": result.target_crs}
    return [(label, crs.name) for label, crs in systems.items() if crs and crs.defined]


def point_cells(point: ControlPoint) -> list[str]:
    """A control point's row, under `POINT_HEADINGS`."""
    figures = [""] * 4
    if point.offset:
        figures = [f"{point.residual:.3g}", *(f"{value:+.3g}" for value in point.offset)]
    return [point.name, *figures, _STATUS_WORDS.get(point.status, point.status.replace("_", " "))]


def inliers(residuals: Residuals) -> str:
    return (
        f"{residuals.inlier_fraction:.1%} within {residuals.threshold:.3g}, "
        f"RMSE {residuals.inlier_rmse:.3g}"
    )


def left_out(dropped: dict[str, int]) -> str:
    """A clause such as `, 12 left out (non finite)` for each cause that has a count."""
    return "".join(
        f", {count:,} left out ({cause.replace('_', ' ')})"
        for cause, count in dropped.items()
        if count
    )
