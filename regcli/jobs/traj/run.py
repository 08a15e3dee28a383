"""The whole `traj` job: read two trajectories, compare them, and write the files asked for."""

from __future__ import annotations

import os
from dataclasses import fields, replace
from typing import Any

from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener, Stages
from regcli.io import trajectories
from regcli.io.files import PathLike
from regcli.io.hints import Hints
from regcli.jobs.traj import inputs, report
from regcli.jobs.traj.comparison import Comparison, compare
from regcli.jobs.traj.options import FrameOptions, TimeOptions
from regcli.report.outputs import Outputs

_DEFAULTS: dict[str, Any] = {"loss": "l2", "scale_rule": "umeyama"}  # as evo, and unlike `align`


def run(
    estimate: PathLike,
    reference: PathLike,
    *,
    estimate_format: str | None = None,
    reference_format: str | None = None,
    decimal: str | None = None,
    force: bool = False,
    progress: Listener | None = None,
    **flags: Any,
) -> Comparison:
    """Align the trajectory in the file `estimate` to that in `reference`; one may be "-".

    The keywords are the flags of `regcli traj`. Raises `InputError` for bad input. A refusal is
    returned, and has a transform only with `force`.
    """
    time_options = TimeOptions(**_take(flags, TimeOptions))
    frames = FrameOptions(**_take(flags, FrameOptions))
    outputs = Outputs(**_take(flags, Outputs))
    options = Options(**(_DEFAULTS | flags))
    decimal = Hints(decimal=decimal).decimal
    if frames.no_align and (options.model or options.yaw_only):
        raise InputError("--no-align fits nothing, so it takes no flag about the model; drop one")

    paths = [os.fspath(estimate), os.fspath(reference)]
    settings = {"source": paths[0], "target": paths[1]} | vars(frames)
    has_extrinsic = frames.extrinsic is not None and not frames.estimates_extrinsic
    if has_extrinsic and isinstance(frames.extrinsic, str | os.PathLike):
        paths.append(os.fspath(frames.extrinsic))
        settings["extrinsic"] = paths[2]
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
            inputs.read(paths[0], estimate_format, decimal, "estimate"),
            inputs.read(paths[1], reference_format, decimal, "reference"),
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
    return {field.name: flags.pop(field.name) for field in fields(kind) if field.name in flags}
