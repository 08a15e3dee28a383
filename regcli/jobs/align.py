"""`regcli.align`: files or arrays in, a result and its files out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from regcli.core.errors import AlignmentError
from regcli.core.options import READER_FLAGS, Options
from regcli.core.result import Result
from regcli.core.selection import Selection
from regcli.core.stages import Listener, Stages
from regcli.io.files import PathLike
from regcli.io.hints import Hints
from regcli.registration.align import align_pair
from regcli.registration.inputs import Inputs, is_path, load_cloud
from regcli.report.outputs import Outputs


def align(
    source: Any,
    target: Any,
    *,
    weights: Any = None,
    source_conf: Any = None,
    target_conf: Any = None,
    output: PathLike | None = None,
    format: str | None = None,
    report: PathLike | None = None,
    residuals: PathLike | bool | None = None,
    aligned: PathLike | None = None,
    plot: PathLike | None = None,
    force: bool = False,
    progress: Listener | None = None,
    **options: Any,
) -> Result:
    """Find the transform with `target = s R source + t`.

    Clouds are paths, NumPy arrays, torch tensors (not copied if on the GPU) or Open3D clouds. The
    keywords are the flags of `regcli align`. `residuals=True` fills `Result.point_residuals` and
    writes no file. `progress` is called with a few words as each stage begins.

    Raises `InputError` for bad input, and `AlignmentError` when no transform can be trusted. With
    `force`, such a result is returned instead, with `ok` false and the best transform found.
    """
    hints = Hints(**{name: options.pop(name) for name in READER_FLAGS if name in options})
    # Rows must keep their partners and their residuals, so the readers drop none.
    region = Selection.of(options.pop("crop", None), options.pop("range", None))
    settings = Options(**options)
    inputs = Inputs(source, target, weights, source_conf, target_conf)
    residuals_file = None if isinstance(residuals, bool) else residuals
    outputs = Outputs(output, format, report, residuals_file, aligned, plot)
    read = *vars(inputs).values(), settings.named_start or settings.init, hints.intrinsics
    outputs.check([value for value in read if is_path(value)])
    stages = Stages(progress)
    stages.tracing = outputs.pictures

    # The outputs need these clouds with all their fields. A pipe can be read only once, so the
    # alignment gets the same copy.
    needed = {"source": outputs.need_source, "target": outputs.pictures}
    given = {role: getattr(inputs, role) for role in needed if needed[role]}
    with stages("read", "reading the clouds"):
        clouds = {role: load_cloud(value, role, hints=hints) for role, value in given.items()}
    paths = {role: str(value) for role, value in given.items() if is_path(value)}
    inputs = replace(inputs, **{role: clouds[role] for role in paths})

    per_point = bool(residuals) or outputs.pictures
    found = align_pair(inputs, settings, stages, per_point, hints, paths, region)
    reading = {name: getattr(hints, name) for name in READER_FLAGS}
    reading |= {"crop": region.crop, "range": region.range}
    if is_path(hints.intrinsics):
        reading["intrinsics"] = str(hints.intrinsics)
    answered = found.ok or force
    result = replace(
        found,
        transform=found.transform if answered else None,
        settings=found.settings | paths | reading,
    )
    outputs.write(
        result, clouds.get("source"), stages, target=clouds.get("target"), attempt=found.transform
    )
    if not answered:
        raise AlignmentError(result)
    return result
