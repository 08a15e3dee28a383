"""One source and one target, from inputs to a result."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from regcli.backends import tensors
from regcli.backends.device import Request
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.io.hints import Hints
from regcli.registration.inputs import (
    Inputs,
    is_path,
    load_geometry,
    load_start,
    load_weights,
    name_of,
)
from regcli.registration.levelling import align_levelled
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
        source, source_faces = load_geometry(inputs.source, "source", request, hints, notes.append)
        target, target_faces = load_geometry(inputs.target, "target", request, hints, notes.append)
        options = replace(options, pairing=_pairing(inputs, options, len(source), len(target)))
        weights = load_weights(inputs, len(source), request)
    job = Job(source, target, weights, options, start, request, stages, per_point, notes)
    faces = {"source": source_faces, "target": target_faces}
    result = _run(job, {role: rows for role, rows in faces.items() if rows is not None})
    return replace(
        result,
        warnings=[*dict.fromkeys(notes), *result.warnings],
        timings=stages.seconds,
        settings=_settings(inputs, job.resolved(result.pairing, start), start) | result.settings,
    )


def _run(job: Job, faces: dict[str, Array]) -> Result:
    """Paired rows are used as they are. A shape may first need another form."""
    if job.options.pairing == "rows":
        return job.run()
    if job.options.pairing == "none":
        return _on_surfaces(job, faces) or align_levelled(job) or job.run()

    as_given = job.run()
    paired = as_given.pairing == "rows"
    # The rows of two sweeps can pass for pairs, so levelled outlines get their say even then.
    reshaped = None if paired and as_given.ok else _on_surfaces(job, faces)
    reshaped = reshaped or align_levelled(job)
    if reshaped is None or reshaped.pairing == "rows":
        return as_given
    return as_given if paired and not (as_given.ok or reshaped.ok) else reshaped


def _on_surfaces(job: Job, faces: dict[str, Array]) -> Result | None:
    """The result with each coarse mesh replaced by a sample of its surface; None if none is."""
    if not faces:
        return None
    from regcli.registration import meshes

    with job.stages("load", "sampling the mesh"):
        samples = meshes.surface_samples(job, faces)
    if not samples:
        return None
    source, target = samples.get("source", job.source), samples.get("target", job.target)
    by_shape = replace(job.options, pairing="none")
    sampled = replace(job, source=source, target=target, options=by_shape)
    result = sampled.run()
    if job.stages.tracing:
        result = replace(result, mesh_samples=samples, sample_residuals=result.point_residuals)
    if "source" in samples:
        result = meshes.for_vertices(result, np.asarray(job.source), sampled)
    counts = {role: len(points) for role, points in samples.items()}
    return replace(result, evidence=result.evidence | {"mesh_samples": counts})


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
