"""A re-aligned chunk run as JSON, and as a table of seams. docs/chunks.md describes every key."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from regcli.jobs.chunks.realign import Fit, Loop, Realigned, Seam
from regcli.report.document import SCHEMA

_BAR_WIDTH = 24
_SEAM_HEADING = (
    f"{'seam':>9}{'pairs':>12}{'scale':>10}{'inliers':>9}{'median':>10}{'of radius':>11}"
)


def as_dict(realigned: Realigned) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "status": "failed" if realigned.refusal else "ok",
        "code": realigned.refusal.code if realigned.refusal else None,
        "reason": realigned.reason,
        "warnings": realigned.warnings,
        "layout": realigned.layout,
        "model": realigned.options.model,
        "frames": realigned.frame_count,
        "overlap": realigned.overlap,
        "overlap_from": realigned.overlap_from,
        "chunks": [_chunk(realigned, index) for index in range(len(realigned.spans))],
        "poses": [pose.matrix for pose in realigned.poses] if realigned.poses else None,
        "seams": [_seam(seam) for seam in realigned.seams],
        "loops": [_loop(loop) for loop in realigned.loops],
    }


def _chunk(realigned: Realigned, index: int) -> dict[str, Any]:
    span = realigned.spans[index]
    return {
        "file": realigned.run.chunks[index],
        "frames": [span.start, span.stop],
        "suspect": index in realigned.suspects,
    }


def _fit(fit: Fit) -> dict[str, Any]:
    result = fit.result
    transform = fit.trusted_transform
    return {
        "code": result.code,
        "reason": fit.cause,
        "confidence": result.confidence,
        "matrix": transform.matrix if transform else None,
        "scale": transform.scale if transform else None,
        "pairs": result.pairs,
        "dropped": result.dropped,
        "iterations": result.iterations,
        "converged": result.converged,
        "backend": result.backend,
        "device": result.device,
        "residuals": asdict(result.residuals) if result.residuals else None,
        "radius": fit.radius,
        "relative_residual": fit.relative_residual,
        "warp": fit.warp,
        "camera_gap": fit.camera_gap,
    }


def _seam(seam: Seam) -> dict[str, Any]:
    return {
        "source": seam.source,
        "target": seam.target,
        "status": seam.status,
        **_fit(seam.fit),
        "graph_residual": seam.graph_residual,
    }


def _loop(loop: Loop) -> dict[str, Any]:
    return {
        "file": loop.file.path,
        "source": loop.source,
        "target": loop.target,
        "status": loop.status,
        "reason": loop.reason,
        "weight": loop.weight,
        "graph_residual": loop.graph_residual,
        "matrix": loop.transform.matrix if loop.transform else None,
        "halves": [_fit(fit) for fit in loop.fits],
    }


def print_summary(realigned: Realigned, folder: str, written: list[str]) -> None:
    """The verdict, the run's facts and a line for each seam, on standard error."""
    from rich.text import Text

    from regcli.report import terminal

    loop_counts = Counter(loop.status for loop in realigned.loops)
    loops = ", ".join(f"{count} {status}" for status, count in loop_counts.items())
    chunks = f"{len(realigned.spans)} ({realigned.layout}), {realigned.frame_count:,} frames"
    model = str(realigned.options.model)
    facts = [
        ("chunks", chunks),
        ("overlap", f"{realigned.overlap} frames, from {realigned.overlap_from}"),
        ("model", f"{model}, as in the run's YAML" if realigned.run.models == [model] else model),
        ("loops", loops or "none"),
        ("wrote", f"{', '.join(written)} in {folder}"),
    ]
    console = terminal.console()
    console.print(terminal.verdict(realigned.refusal is None))
    console.print(terminal.facts(facts))
    if not realigned.seams:
        return

    console.print(Text(_SEAM_HEADING, "bold"))
    residuals = [seam.fit.relative_residual for seam in realigned.seams]
    largest = max((residual for residual in residuals if residual > 0), default=1.0)
    for seam in realigned.seams:
        line = _seam_line(seam, largest, terminal.block(console))
        console.print(Text(line) if seam.status == "ok" else Text(f"{line} {seam.status}", "red"))


def _seam_line(seam: Seam, largest: float, block: str) -> str:
    """Ends in a bar of `block` characters, which is full at a relative residual of `largest`."""
    result = seam.fit.result
    relative = seam.fit.relative_residual
    line = f"{seam.name:>9}{result.pairs:>12,}"
    if result.residuals is None or not math.isfinite(relative):
        return line
    bar = block * math.ceil(_BAR_WIDTH * relative / largest)
    return (
        f"{line}{result.scale:>10.5g}{result.residuals.inlier_fraction:>9.1%}"
        f"{result.residuals.median:>10.3g}{relative:>11.2%}  {bar}"
    )
