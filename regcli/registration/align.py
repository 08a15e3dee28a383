"""One source and one target, from inputs to a result."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from regcli.backends import tensors
from regcli.backends.device import Request
from regcli.backends.paired.base import Data
from regcli.core.arrays import Array
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.result import Result
from regcli.core.selection import Selection
from regcli.core.sim3 import Sim3
from regcli.core.stages import Listener, Stages
from regcli.io.files import about
from regcli.io.hints import Hints
from regcli.io.subsets import selected_rows
from regcli.registration.coordinate_systems import Declared, against_units, compare, implied_scale
from regcli.registration.inputs import (
    Geometry,
    Inputs,
    is_path,
    load_geometry,
    load_start,
    load_weights,
    name_of,
)
from regcli.registration.levelling import align_levelled
from regcli.registration.paired.verdict import NO_CONSENSUS
from regcli.registration.pairing import Job
from regcli.registration.prepared import PreparedCloud
from regcli.registration.regions import Region

if TYPE_CHECKING:
    from regcli.registration.control_points import Names


class _Mesh(NamedTuple):
    """All of it, as a face counts for the part that lies within the selection."""

    vertices: Data
    faces: Array
    selection: Selection | None

    def within(self, sample: Array) -> Array:
        return sample[selected_rows(sample, self.selection)] if self.selection else sample


def align_pair(
    inputs: Inputs,
    options: Options,
    stages: Stages,
    per_point: bool = False,
    hints: Hints | None = None,
    paths: dict[str, str] | None = None,
    selection: Selection | None = None,
) -> Result:
    """`paths` are the files, by role, of the clouds that have been read already.

    `selection` says which points take part. The result is still for all of the source's rows.
    """
    paths = paths or {}
    request = tensors.follow_tensors(Request.parse(options.device), inputs.source, inputs.target)
    host = Request.parse("cpu")  # where names and selections pick rows
    notes: list[str] = []
    with stages("read", "reading the clouds"):
        start = load_start(options)
        held_on = host if selection else request
        source, target = (
            load_geometry(value, role, held_on, hints, notes.append, paths.get(role))
            for role, value in (("source", inputs.source), ("target", inputs.target))
        )
        notes += compare([Declared(source.name, source.crs)], Declared(target.name, target.crs))
        names = _names(inputs, options, source, target, notes.append)
        rows = len(source.points), len(target.points)
        pairable = (len(names.source_rows), len(names.target_rows)) if names else rows
        options = replace(options, pairing=_pairing(inputs, options, *pairable))
        weights = load_weights(inputs, rows[0], host if names else held_on)
    job = Job(
        source.points, target.points, weights, options, start, request, stages, per_point, notes
    )
    job.prepared = [one.cloud for one in (source, target) if isinstance(one.cloud, PreparedCloud)]
    geometries = {"source": source, "target": target}
    faces = {
        role: _Mesh(points, cloud.faces, selection)
        for role, (_, points, cloud, _) in geometries.items()
        if cloud and cloud.faces is not None
    }
    region = Region.of(job, selection, geometries, faces, bool(names)) if selection else None
    job = region.job if region else job
    result = _by_names(job, names) if names else _run(job, faces)
    scale = implied_scale(source.crs, target.crs)
    if scale and result.pairing == "none" and options.model is None and start is None:
        job, result = _at_scale(job, faces, scale, rigid=result)
    if region:
        result = region.for_all_rows(result)
    if job.measures_start and result.transform:
        result = replace(result, transform=start)  # without the rounding of a change of frames
    return replace(
        result,
        warnings=[*dict.fromkeys(notes), *result.warnings, *against_units(result, scale)],
        timings=stages.seconds,
        settings=_settings(inputs, job.resolved(result.pairing, start), start) | result.settings,
        source_crs=source.crs,
        target_crs=target.crs,
    )


def _names(
    inputs: Inputs, options: Options, source: Geometry, target: Geometry, warn: Listener
) -> Names | None:
    """How the clouds pair, if they are tables of control points."""
    if options.pairing == "none" or not (source.cloud and target.cloud):
        return None
    if not (source.cloud.fields and target.cloud.fields):
        return None
    from regcli.registration.control_points import match_names

    by_order = options.pairing == "rows" or inputs.source_conf is not None
    return match_names(source.cloud, target.cloud, (source.name, target.name), by_order, warn)


def _by_names(job: Job, names: Names) -> Result:
    """Names may be unrelated numberings. So if their pairs disagree, the clouds get their turn."""
    named = _run(names.paired(job), {})
    if named.pairing == "rows":
        named = names.annotated(named, job)
    if names.in_order or (named.pairing == "rows" and named.code != NO_CONSENSUS.code):
        return named
    # Where every name has a partner, the names are meant, and an order that fits is a symmetry.
    if len(job.source) == len(job.target) > len(names.source_rows):
        unnamed = _run(job, {})
    elif named.pairing == "none":
        unnamed = _run(replace(job, options=replace(job.options, pairing="none")), {})
    else:
        return named
    if named.pairing == "rows" and not unnamed.ok:
        return named
    warning = "the points of equal names agree on no transform, so the names were ignored"
    return replace(unnamed, warnings=[warning, *unnamed.warnings])


def _at_scale(job: Job, faces: dict[str, _Mesh], scale: float, rigid: Result) -> tuple[Job, Result]:
    """Shapes are rigid by default, which different units rule out unless a header is wrong."""
    held = replace(job, options=replace(job.options, pairing="none", scale=scale))
    result = _run(held, faces)
    return (job, rigid) if rigid.ok and not result.ok else (held, result)


def _run(job: Job, faces: dict[str, _Mesh]) -> Result:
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


def _on_surfaces(job: Job, faces: dict[str, _Mesh]) -> Result | None:
    """The result with each coarse mesh replaced by a sample of its surface; None if none is."""
    if not faces:
        return None
    from regcli.registration import meshes

    with job.stages("load", "sampling the mesh"):
        vertices: dict[str, Any] = {role: mesh.vertices for role, mesh in faces.items()}
        triangles = {role: mesh.faces for role, mesh in faces.items()}
        samples = meshes.surface_samples(replace(job, **vertices), triangles)
        for role, sample in samples.items():
            with about(f"the {role}"):
                samples[role] = faces[role].within(sample)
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
