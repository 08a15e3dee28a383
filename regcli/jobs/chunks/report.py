"""A re-aligned chunk run as JSON, and as a table of seams. docs/chunks.md describes every key."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from regcli.core.sim3 import Sim3
from regcli.jobs.chunks.fits import Fit
from regcli.jobs.chunks.run import Loop, Realigned, Seam
from regcli.report.document import SCHEMA

_BAR_WIDTH = 24


def as_dict(found: Realigned) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "status": "failed" if found.reason else "ok",
        "reason": found.reason,
        "warnings": found.warnings,
        "layout": found.layout,
        "model": found.options.model,
        "frames": found.spans[-1].stop,
        "overlap": found.overlap,
        "overlap_from": found.overlap_from,
        "chunks": [
            {"file": path, "frames": [span.start, span.stop], "suspect": k in found.suspects}
            for k, (path, span) in enumerate(zip(found.run.chunks, found.spans, strict=True))
        ],
        "poses": found.poses and [pose.matrix for pose in found.poses],
        "seams": [_seam(seam) for seam in found.seams],
        "loops": [_loop(loop) for loop in found.loops],
    }


def _matrix(transform: Sim3 | None) -> Any:
    return transform and transform.matrix


def _fit(fit: Fit) -> dict[str, Any]:
    result = fit.result
    return {
        "reason": result.reason,
        "matrix": _matrix(result.transform if result.ok else None),
        "scale": result.scale if result.ok else None,
        **{
            key: getattr(result, key)
            for key in ("pairs", "dropped", "iterations", "converged", "backend", "device")
        },
        "residuals": result.residuals and asdict(result.residuals),
        "radius": fit.radius,
        "relative_residual": fit.relative,
        "camera_gap": fit.camera_gap,
    }


def _seam(seam: Seam) -> dict[str, Any]:
    ends = {"source": seam.target + 1, "target": seam.target}
    return {**ends, "status": seam.status, **_fit(seam.fit), "graph_residual": seam.graph_residual}


def _loop(loop: Loop) -> dict[str, Any]:
    return {
        "file": loop.file.path,
        "source": loop.chunks[0],
        "target": loop.chunks[1],
        **{key: getattr(loop, key) for key in ("status", "reason", "weight", "graph_residual")},
        "matrix": _matrix(loop.transform),
        "halves": [_fit(fit) for fit in loop.fits],
    }


def print_summary(found: Realigned, folder: str, written: list[str]) -> None:
    from rich.text import Text

    from regcli.report import terminal

    console = terminal.console()
    loops = ", ".join(
        f"{n} {status}" for status, n in Counter(loop.status for loop in found.loops).items()
    )
    rows = [
        ("chunks", f"{len(found.spans)} ({found.layout}), {found.spans[-1].stop:,} frames"),
        ("overlap", f"{found.overlap} frames, from {found.overlap_from}"),
        ("loops", loops or "none"),
        ("wrote", f"{', '.join(written)} in {folder}"),
    ]
    console.print(terminal.verdict(not found.reason))
    console.print(terminal.facts(rows))
    if not found.seams:
        return
    console.print(
        Text(
            f"{'seam':>9}{'pairs':>12}{'scale':>10}{'inliers':>9}{'median':>10}{'of radius':>11}",
            "bold",
        )
    )
    block = terminal.block(console)
    longest = max((seam.fit.relative for seam in found.seams if seam.fit.relative > 0), default=1.0)
    for seam in found.seams:
        fit, line = seam.fit, f"{f'{seam.target}-{seam.target + 1}':>9}{seam.fit.result.pairs:>12,}"
        if (residuals := fit.result.residuals) and math.isfinite(fit.relative):
            line += f"{fit.result.scale:>10.5g}{residuals.inlier_fraction:>9.1%}{residuals.median:>10.3g}"
            line += (
                f"{fit.relative:>11.2%}  {block * math.ceil(_BAR_WIDTH * fit.relative / longest)}"
            )
        console.print(Text(line) if seam.status == "ok" else Text(f"{line} {seam.status}", "red"))
