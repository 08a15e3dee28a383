"""The whole `traj` job: read two trajectories, compare them, and write the files asked for."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, fields, replace
from typing import Any

from regcli.core.checks import check_keywords
from regcli.core.errors import AlignmentError, InputError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener, Stages
from regcli.io import trajectories
from regcli.io.hints import Hints
from regcli.jobs.traj import inputs, report
from regcli.jobs.traj.comparison import Comparison, compare
from regcli.jobs.traj.options import FrameOptions, TimeOptions
from regcli.registration.inputs import is_path, name_of
from regcli.report.outputs import Outputs

_DEFAULTS: dict[str, Any] = {"loss": "l2", "scale_rule": "umeyama"}  # as evo, and unlike `align`
_FLAGS = {
    *(each.name for kind in (TimeOptions, FrameOptions, Outputs) for each in fields(kind)),
    *("model", "scale", "scale_range", "scale_rule", "yaw_only", "up"),
    *("loss", "delta", "max_iters", "tol", "seed", "device"),
    *("estimate_format", "reference_format", "decimal"),
}


@dataclass(eq=False)
class TrajResult(Result):
    """`Result`, with the further keys of `traj`'s report."""

    ate: dict[str, Any] | None = None
    rpe: dict[str, Any] | None = None
    drift: dict[str, Any] | None = None
    time_offset: float = 0.0
    extrinsic: Sim3 | None = None  # from the estimate's sensor to the reference's
    report: dict[str, Any] = field(default_factory=dict, repr=False)  # the whole of it
    comparison: Comparison | None = field(default=None, repr=False)


def traj(
    estimate: Any,
    reference: Any,
    *,
    force: bool = False,
    progress: Listener | None = None,
    **flags: Any,
) -> TrajResult:
    """Align a trajectory to its reference, and measure ATE and RPE.

    Each is a path or an array: (N, 4, 4) or (N, 3, 4) poses, rows as in a text file (such as TUM's
    eight columns), or positions as (N, 3) or `time x y z`. The keywords are the flags of
    `regcli traj`; `extrinsic` also takes a matrix or a `Sim3`.

    Raises `InputError` for bad input, and `AlignmentError` when no transform can be trusted. With
    `force`, such a result is returned instead, with `ok` false and the best transform found.
    """
    check_keywords("traj", flags, _FLAGS)
    if isinstance(flags.get("residuals"), bool):  # the result has them in any case
        del flags["residuals"]
    comparison = run(estimate, reference, force=force, progress=progress, **flags)
    result = TrajResult(
        **vars(comparison.result),
        ate=comparison.ate,
        rpe=comparison.rpe,
        drift=comparison.drift,
        time_offset=comparison.time_offset,
        extrinsic=comparison.extrinsic.transform if comparison.extrinsic else None,
        report=report.as_dict(comparison),
        comparison=comparison,
    )
    if not (result.ok or force):
        raise AlignmentError(result)
    return result


def run(
    estimate: Any,
    reference: Any,
    *,
    estimate_format: str | None = None,
    reference_format: str | None = None,
    decimal: str | None = None,
    force: bool = False,
    progress: Listener | None = None,
    **flags: Any,
) -> Comparison:
    """As `traj`, but a refusal is returned. It has a transform only with `force`."""
    time_options = TimeOptions(**_take(flags, TimeOptions))
    frames = FrameOptions(**_take(flags, FrameOptions))
    outputs = Outputs(**_take(flags, Outputs))
    options = Options(**(_DEFAULTS | flags))
    decimal = Hints(decimal=decimal).decimal
    if frames.no_align and (options.model or options.yaw_only):
        raise InputError("--no-align fits nothing, so it takes no flag about the model; drop one")

    paths = [os.fspath(given) for given in (estimate, reference) if is_path(given)]
    settings = {
        "source": name_of(estimate, "(in memory)"),
        "target": name_of(reference, "(in memory)"),
    }
    settings |= vars(frames)
    has_extrinsic = frames.extrinsic is not None and not frames.estimates_extrinsic
    if has_extrinsic and isinstance(frames.extrinsic, str | os.PathLike):
        paths.append(os.fspath(frames.extrinsic))
        settings["extrinsic"] = paths[-1]
    elif has_extrinsic:
        settings["extrinsic"] = "matrix"
    if paths.count("-") > 1:
        raise InputError("only one input can be '-', standard input; save the other to a file")
    outputs.check(paths, of_cloud=False)

    stages = Stages(progress)
    with stages("read", "reading the trajectories"):
        if has_extrinsic:
            frames = replace(frames, extrinsic=inputs.read_extrinsic(frames.extrinsic))
        source, target, projection = inputs.project(
            inputs.load(estimate, estimate_format, decimal, "estimate"),
            inputs.load(reference, reference_format, decimal, "reference"),
            frames.crs,
        )
    if outputs.aligned:
        trajectories.output_format(outputs.aligned, source)  # raises now, and not after the fit

    comparison = compare(source, target, options, time_options, stages, frames)
    result = replace(
        comparison.result,
        transform=comparison.fit if comparison.result.ok or force else None,
        settings=comparison.result.settings | settings,
    )
    comparison = replace(comparison, result=result, projection=projection)
    report.write(comparison, outputs, stages)
    return comparison


def _take(flags: dict[str, Any], kind: type) -> dict[str, Any]:
    """Remove from `flags` those that are fields of this dataclass, and return them."""
    return {each.name: flags.pop(each.name) for each in fields(kind) if each.name in flags}
