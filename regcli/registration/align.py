"""One source and one target, from inputs to a result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from regcli.backends import device as choice
from regcli.backends import tensors
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.hints import Hints
from regcli.registration.inputs import (
    Inputs,
    is_path,
    load_points,
    load_start,
    load_weights,
    name_of,
)
from regcli.registration.pairing import Job


def align_pair(
    inputs: Inputs,
    options: Options,
    stages: Stages,
    per_point: bool = False,
    hints: Hints | None = None,
) -> Result:
    notes: list[str] = []
    request = tensors.follow_tensors(
        choice.Request.parse(options.device), inputs.source, inputs.target
    )
    with stages("read", "reading the clouds"):
        start = load_start(options)
        source, target = (
            load_points(getattr(inputs, role), role, request, hints, notes.append)
            for role in ("source", "target")
        )
        options = replace(options, pairing=_pairing(inputs, options, len(source), len(target)))
        weights = load_weights(inputs, len(source), request)
    job = Job(source, target, weights, options, start, request, stages, per_point, notes)
    ways: dict[str, Callable[[], Result]] = {
        "rows": job.by_rows,
        "none": job.by_shape,
        "auto": job.by_either,
    }
    result = ways[options.pairing]()
    result.warnings[:0] = dict.fromkeys(job.notes)
    result.timings = stages.seconds
    result.settings = _settings(inputs, job.resolved(result.pairing), start) | result.settings
    return result


def _pairing(inputs: Inputs, options: Options, source_rows: int, target_rows: int) -> str:
    """The pairing, as far as the flags and the counts settle it."""
    needs_rows = {
        "--pairing rows": options.pairing == "rows",
        "--weights": inputs.weights is not None,
        "--source-conf": inputs.source_conf is not None,
        "--init lsq": options.named_start == "lsq",
    }
    flag = next((flag for flag, given in needs_rows.items() if given), None)
    if flag and options.pairing == "none":
        raise InputError(
            f"{flag} is for paired rows, and --pairing none says that there are none; drop one of them"
        )
    if flag and source_rows != target_rows:
        raise InputError(
            f"{name_of(inputs.source, 'source')} and {name_of(inputs.target, 'target')} have different numbers of "
            f"rows ({source_rows:,} and {target_rows:,}), so they cannot be paired; filter both with one mask, "
            f"or drop {flag}"
        )
    return "rows" if flag else "none" if source_rows != target_rows else options.pairing


def _settings(inputs: Inputs, options: Options, start: Sim3 | None) -> dict[str, Any]:
    given = {
        role: None if value is None else name_of(value, "(in memory)")
        for role, value in vars(inputs).items()
    }
    init = (
        start.matrix.tolist() if start and not is_path(options.init) else name_of(options.init, "")
    )
    return given | vars(options) | {"init": init}
