"""The JSON report. docs/report.md describes every key."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np

from regcli.core.crs import Crs
from regcli.core.result import Result
from regcli.io import transforms
from regcli.io.files import PathLike, writing

SCHEMA = 1


def as_dict(result: Result) -> dict[str, Any]:
    """The report of an alignment."""
    report = {
        "schema": SCHEMA,
        "status": result.status,
        "code": result.code,
        "reason": result.reason,
        "warnings": result.warnings,
        **transforms.as_dict(result.transform),
        "confidence": result.confidence,
        "alternatives": [
            {"matrix": other.matrix, "confidence": other.confidence}
            for other in result.alternatives
        ],
        "pairing": result.pairing,
        "model": result.model,
        "backend": result.backend,
        "device": result.device,
        "iterations": result.iterations,
        "converged": result.converged,
        "pairs": result.pairs,
        "dropped": result.dropped,
        "residuals": asdict(result.residuals) if result.residuals else None,
    }
    if result.pairing == "none":
        report["fitness"] = result.fitness
        report["information"] = result.information
    if result.control_points:
        report["control_points"] = [asdict(point) for point in result.control_points]
    if result.source_crs or result.target_crs:
        report["source_crs"] = of_crs(result.source_crs)
        report["target_crs"] = of_crs(result.target_crs)
    report["evidence"] = result.evidence
    report["settings"] = result.settings
    report["timings"] = result.timings
    return report


def of_crs(crs: Crs | None) -> dict[str, Any] | None:
    if crs is None:
        return None
    units = {"unit": crs.unit, "height_unit": crs.height_unit}
    described = {key: unit._asdict() if unit else None for key, unit in units.items()}
    return {"name": crs.name, **described, "wkt": crs.wkt or None}


def encode(document: Any) -> bytes:
    """Strict JSON on one line. NaN and Inf, which JSON lacks, become null."""
    return (json.dumps(_jsonable(document), allow_nan=False) + "\n").encode()


def write(path: PathLike, document: Any) -> None:
    with writing(path) as file:
        file.write(encode(document))


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
