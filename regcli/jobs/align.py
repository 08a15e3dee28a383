"""One alignment as a job: files or arrays in, a result and its files out. This is `regcli.align`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from regcli.core.errors import AlignmentError
from regcli.core.options import READER_FLAGS, Options
from regcli.core.result import Result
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

    Clouds are paths, NumPy arrays, torch tensors (not copied if on the GPU) or Open3D clouds. The keywords are the
    flags of `regcli align`. `residuals=True` fills `Result.point_residuals` and writes no file. `progress` is called
    with a few words as each stage begins.

    Raises `InputError` for bad input, and `AlignmentError` when no transform can be trusted. With `force`, such a
    result is returned instead, with `ok` false and the best transform found.
    """
    hints = Hints(**{name: options.pop(name) for name in READER_FLAGS if name in options})
    settings, stages = Options(**options), Stages(progress)
    inputs = Inputs(source, target, weights, source_conf, target_conf)
    outputs = Outputs(
        output, format, report, None if isinstance(residuals, bool) else residuals, aligned, plot
    )
    read = *vars(inputs).values(), settings.named_start or settings.init, hints.intrinsics
    outputs.check([value for value in read if is_path(value)])
    stages.tracing = outputs.pictures
    wanted = {"source": outputs.need_source, "target": outputs.pictures}
    with stages("read", "reading the clouds"):
        clouds = {
            role: load_cloud(getattr(inputs, role), role, hints=hints)
            for role in wanted
            if wanted[role]
        }
    files = {
        role: cloud for role, cloud in clouds.items() if is_path(getattr(inputs, role))
    }  # a pipe is read once
    result = align_pair(
        replace(inputs, **files), settings, stages, bool(residuals) or outputs.pictures, hints
    )
    result.settings |= {role: str(getattr(inputs, role)) for role in files}
    result.settings |= {name: getattr(hints, name) for name in READER_FLAGS}
    if is_path(hints.intrinsics):
        result.settings["intrinsics"] = str(hints.intrinsics)
    attempt = result.transform
    if not (result.ok or force):
        result.transform = None
    outputs.write(
        result, clouds.get("source"), stages, target=clouds.get("target"), attempt=attempt
    )
    if not result.ok and not force:
        raise AlignmentError(result)
    return result
