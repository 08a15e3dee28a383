"""The whole `traj` job: read two trajectories, compare them, and write the files asked for."""

from __future__ import annotations

from dataclasses import replace

from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener, Stages
from regcli.io import trajectories
from regcli.io.hints import Hints
from regcli.jobs.traj import report
from regcli.jobs.traj.comparison import Comparison, TimeOptions, compare
from regcli.report.outputs import Outputs


def run(
    estimate: str,
    reference: str,
    options: Options,
    time_options: TimeOptions,
    outputs: Outputs,
    *,
    estimate_format: str | None = None,
    reference_format: str | None = None,
    decimal: str | None = None,
    force: bool = False,
    progress: Listener | None = None,
) -> Comparison:
    """Align the trajectory in the file `estimate` to that in `reference`; one may be "-".

    Raises `InputError` for bad input. A refusal is returned, and has a transform only with `force`.
    """
    hints = Hints(decimal=decimal)
    if estimate == reference == "-":
        raise InputError("only one input can be '-', standard input; save the other to a file")
    outputs.check([estimate, reference], of_cloud=False)

    stages = Stages(progress)
    with stages("read", "reading the trajectories"):
        source = trajectories.read_trajectory(estimate, estimate_format, hints.decimal)
        target = trajectories.read_trajectory(reference, reference_format, hints.decimal)
    if outputs.aligned:
        trajectories.output_format(outputs.aligned, source)  # raises now, and not after the fit

    comparison = compare(source, target, options, time_options, stages)
    attempt = comparison.result.transform
    result = replace(
        comparison.result,
        transform=attempt if comparison.result.ok or force else None,
        settings=comparison.result.settings | {"source": estimate, "target": reference},
    )
    comparison = replace(comparison, result=result)
    report.write(comparison, outputs, stages, attempt)
    return comparison
