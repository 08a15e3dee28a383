"""`regcli.align`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from regcli.core.errors import AlignmentError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.stages import Listener, Stages
from regcli.io.files import PathLike
from regcli.pipelines.inputs import Inputs, is_path, load_cloud
from regcli.pipelines.pair import align_pair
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
    settings, stages = Options(**options), Stages(progress)
    inputs = Inputs(source, target, weights, source_conf, target_conf)
    outputs = Outputs(output, format, report, None if isinstance(residuals, bool) else residuals, aligned)
    outputs.check(
        [value for value in (*vars(inputs).values(), settings.named_start or settings.init) if is_path(value)]
    )
    cloud = None
    if outputs.need_source:
        with stages("read", "reading the source"):
            cloud = load_cloud(source, "source")
    result = align_pair(
        replace(inputs, source=cloud) if cloud and is_path(source) else inputs, settings, stages, bool(residuals)
    )
    if is_path(source):
        result.settings["source"] = str(source)
    if not (result.ok or force):
        result.transform = None
    outputs.write(result, cloud, stages)
    if not result.ok and not force:
        raise AlignmentError(result)
    return result
