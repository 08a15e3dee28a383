"""A comparison as JSON, and as labelled lines for the terminal and the pictures."""

from __future__ import annotations

from typing import Any

from regcli.jobs.compare.figures import CompareResult, Measured, Statistics
from regcli.report import document, wording


def as_dict(comparison: CompareResult) -> dict[str, Any]:
    """The JSON report. docs/compare.md describes every key."""
    return {
        "schema": document.SCHEMA,
        "accuracy": comparison.accuracy._asdict(),
        "completeness": comparison.completeness._asdict(),
        "chamfer": comparison.chamfer,
        "hausdorff": comparison.hausdorff,
        "thresholds": [score._asdict() for score in comparison.thresholds],
        "spacing": comparison.spacing,
        "cloud": _describe(comparison.cloud),
        "reference": _describe(comparison.reference),
        "transform": comparison.transform.matrix if comparison.transform else None,
        "device": comparison.device,
        "warnings": comparison.warnings,
        "timings": comparison.timings,
    }


def _describe(measured: Measured) -> dict[str, Any]:
    return measured._asdict() | {"crs": document.of_crs(measured.crs)}


def facts(comparison: CompareResult) -> wording.Rows:
    moved = ", moved by the transform" if comparison.transform else ""
    rows = [
        ("cloud", _count(comparison.cloud) + moved),
        ("reference", _count(comparison.reference)),
        ("accuracy", f"{_spread(comparison.accuracy)} (cloud to reference)"),
        ("completeness", f"{_spread(comparison.completeness)} (reference to cloud)"),
        ("Chamfer", f"{comparison.chamfer:.4g}"),
        ("Hausdorff", f"{comparison.hausdorff:.4g}"),
    ]
    for threshold, precision, recall, fscore in comparison.thresholds:
        shares = f"precision {precision:.2%}, recall {recall:.2%}, F-score {fscore:.2%}"
        rows.append((f"within {threshold:g}", shares))
    if comparison.spacing is not None:
        chosen = f"chosen from the point spacing of {comparison.spacing:.3g}; --threshold sets it"
        rows.append(("threshold", chosen))
    return rows


def _count(measured: Measured) -> str:
    count = f"{measured.points:,} points"
    if measured.triangles:
        return f"{measured.triangles:,} triangles, sampled at {count}"
    return count + wording.left_out(measured.dropped)


def _spread(statistics: Statistics) -> str:
    return "mean {:.4g}, median {:.4g}, RMSE {:.4g}, p95 {:.4g}, max {:.4g}".format(*statistics)
