"""A result's figures as labelled lines, the same on the terminal and in pictures."""

from __future__ import annotations

from regcli.core.result import Residuals, Result
from regcli.core.sim3 import Sim3

Rows = list[tuple[str, str]]  # a label and a value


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
