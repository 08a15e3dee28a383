"""The JSON report. docs/report.md describes every key."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np

from regcli.core.result import Result
from regcli.io import transforms
from regcli.io.files import PathLike, writing

SCHEMA = 1


def as_dict(result: Result) -> dict[str, Any]:
    plain = ("pairing", "model", "backend", "device", "iterations", "converged", "pairs", "dropped")
    return {
        "schema": SCHEMA,
        "status": result.status,
        "reason": result.reason,
        "warnings": result.warnings,
        **transforms.as_dict(result.transform),
        **{key: getattr(result, key) for key in plain},
        "residuals": result.residuals and asdict(result.residuals),
        **(
            {"fitness": result.fitness, "information": result.information}
            if result.pairing == "none"
            else {}
        ),
        "evidence": result.evidence,
        "settings": result.settings,
        "timings": result.timings,
    }


def encode(document: Any) -> bytes:
    """Strict JSON on one line. What JSON cannot say (NaN, Inf) becomes null."""
    return (json.dumps(_strict(document), allow_nan=False) + "\n").encode()


def write(path: PathLike, document: Any) -> None:
    with writing(path) as file:
        file.write(encode(document))


def _strict(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
