"""One source and one target, from inputs to a result."""

from __future__ import annotations

from typing import Any

from regcli.backends import choice, foreign
from regcli.backends.pairs import Pairs
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.pipelines.inputs import Inputs, is_path, load_points, load_start, load_weights, name_of
from regcli.pipelines.paired import align_rows


def align_pair(inputs: Inputs, options: Options, stages: Stages, per_point: bool = False) -> Result:
    request = foreign.follow_tensors(choice.Request.parse(options.device), inputs.source, inputs.target)
    with stages("read", "reading the clouds"):
        start = load_start(options)
        source, target = load_points(inputs.source, "source", request), load_points(inputs.target, "target", request)
        if len(source) != len(target):
            raise InputError(
                f"{name_of(inputs.source, 'source')} and {name_of(inputs.target, 'target')} have different numbers of "
                f"rows ({len(source):,} and {len(target):,}), so they cannot be paired; filter both with one mask"
            )
        pairs = Pairs(source, target, load_weights(inputs, len(source), request))
    options = options.for_pairing("rows")

    def job(place: choice.Place) -> Result:
        result = align_rows(place.pairs(pairs), options, start, stages, per_point)
        result.device = place.name
        return result

    notes: list[str] = []
    result = choice.run(job, request, len(pairs) >= choice.LARGE_ROWS, stages.tell, notes.append)
    result.warnings[:0] = notes
    result.pairing, result.model, result.timings = options.pairing, str(options.model), stages.seconds
    result.settings = _settings(inputs, options, start) | result.settings
    return result


def _settings(inputs: Inputs, options: Options, start: Sim3 | None) -> dict[str, Any]:
    given = {role: None if value is None else name_of(value, "(in memory)") for role, value in vars(inputs).items()}
    init = start.matrix.tolist() if start and not is_path(options.init) else name_of(options.init, "")
    return given | vars(options) | {"init": init}
