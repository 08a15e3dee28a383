"""One source and one target, from inputs to a result."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from regcli.backends import tensors
from regcli.backends.device import Request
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
    request = tensors.follow_tensors(Request.parse(options.device), inputs.source, inputs.target)
    notes: list[str] = []
    with stages("read", "reading the clouds"):
        start = load_start(options)
        source = load_points(inputs.source, "source", request, hints, notes.append)
        target = load_points(inputs.target, "target", request, hints, notes.append)
        options = replace(options, pairing=_pairing(inputs, options, len(source), len(target)))
        weights = load_weights(inputs, len(source), request)
    job = Job(source, target, weights, options, start, request, stages, per_point, notes)
    result = job.run()
    return replace(
        result,
        warnings=[*dict.fromkeys(notes), *result.warnings],
        timings=stages.seconds,
        settings=_settings(inputs, job.resolved(result.pairing, start), start) | result.settings,
    )


def _pairing(inputs: Inputs, options: Options, source_rows: int, target_rows: int) -> str:
    """The pairing, as far as the flags and the counts settle it."""
    needs_rows = {
        "--pairing rows": options.pairing == "rows",
        "--weights": inputs.weights is not None,
        "--source-conf": inputs.source_conf is not None,
        "--init lsq": options.named_start == "lsq",
    }
    flag = next((flag for flag, given in needs_rows.items() if given), None)
    if flag is None:
        return options.pairing if source_rows == target_rows else "none"
    if options.pairing == "none":
        raise InputError(
            f"{flag} is for paired rows, and --pairing none says that there are none; "
            "drop one of them"
        )
    if source_rows != target_rows:
        raise InputError(
            f"{name_of(inputs.source, 'source')} and {name_of(inputs.target, 'target')} have "
            f"different numbers of rows ({source_rows:,} and {target_rows:,}), so they cannot be "
            f"paired; filter both with one mask, or drop {flag}"
        )
    return "rows"


def _settings(inputs: Inputs, options: Options, start: Sim3 | None) -> dict[str, Any]:
    """What was asked for, as the report gives it."""
    names = {
        role: None if value is None else name_of(value, "(in memory)")
        for role, value in vars(inputs).items()
    }
    init = (
        name_of(options.init, "") if is_path(options.init) or not start else start.matrix.tolist()
    )
    return names | vars(options) | {"init": init}
