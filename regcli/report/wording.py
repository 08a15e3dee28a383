"""A result's figures as labelled lines, the same on the terminal and in pictures."""

from __future__ import annotations

from regcli.core.result import Residuals, Result
from regcli.core.sim3 import Sim3

Rows = list[tuple[str, str]]


def of_transform(transform: Sim3 | None) -> Rows:
    if transform is None:
        return []
    return [
        ("scale", f"{transform.scale:.9g}"),
        ("rotation", f"{transform.degrees:.6g} degrees"),
        ("translation", "  ".join(f"{value:.10g}" for value in transform.translation)),
    ]


def of_fit(result: Result) -> Rows:
    if (left := result.residuals) is None:
        return []
    paired = result.pairing == "rows"
    return [
        (
            "pairs",
            f"{result.pairs:,} {'used' if paired else 'nearest neighbours'}{left_out(result.dropped)}",
        ),
        ("inliers" if paired else "fitness", inliers(left)),
        ("residuals", f"median {left.median:.3g}, p95 {left.p95:.3g}, max {left.max:.3g}"),
        ("refits", f"{result.iterations}, {'converged' if result.converged else 'stopped'}"),
    ]


def inliers(residuals: Residuals) -> str:
    return f"{residuals.inlier_fraction:.1%} within {residuals.threshold:.3g}, RMSE {residuals.inlier_rmse:.3g}"


def left_out(dropped: dict[str, int]) -> str:
    return "".join(
        f", {count:,} left out ({cause.replace('_', ' ')})"
        for cause, count in dropped.items()
        if count
    )
