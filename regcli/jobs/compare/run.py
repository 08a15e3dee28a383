"""`regcli.compare`: files or arrays in, the figures and their files out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from regcli.backends.device import Device, Request, run
from regcli.backends.distances import Distances
from regcli.core.checks import positive
from regcli.core.errors import InputError
from regcli.core.options import Options
from regcli.core.stages import Listener, Stages
from regcli.io.files import PathLike
from regcli.io.hints import Hints
from regcli.jobs.compare.figures import CompareResult, Measured, Score, Statistics
from regcli.jobs.compare.files import Files
from regcli.jobs.compare.inputs import Input, check_systems, load_transform
from regcli.jobs.compare.surfaces import Surface
from regcli.registration.inputs import is_path

LARGE_POINTS = 2_000_000  # in both clouds together; two cores need a second, and CUDA starts sooner
# The default threshold, in point spacings. Of random points on a surface, 99.8% have a neighbour
# this near, so two scans of one surface score nearly 1.
_SPACINGS = 3
_LEAST_OVERLAP = 0.1  # under this share both ways, the clouds are probably not aligned


def compare(
    cloud: Any,
    reference: Any,
    *,
    transform: Any = None,
    threshold: float | Sequence[float] | None = None,
    distances: PathLike | bool | None = None,
    format: str | None = None,
    report: PathLike | None = None,
    plot: PathLike | None = None,
    crop: Sequence[float] | None = None,
    range: Sequence[float] | None = None,
    columns: str | None = None,
    decimal: str | None = None,
    bin_columns: int | None = None,
    intrinsics: Any = None,
    depth_scale: float | None = None,
    device: str | None = None,
    progress: Listener | None = None,
) -> CompareResult:
    """Measure the nearest distances from `cloud` to `reference`, and back.

    Each is what `regcli.align` takes, and the keywords are the flags of `regcli compare`.
    `transform` moves the cloud first: a path, a matrix, a `Sim3` or the result of `align`.
    `distances=True` fills `point_distances` and `signed_distances`, and writes no file.

    Raises `InputError` for bad input.
    """
    hints = Hints(columns, decimal, bin_columns, intrinsics, depth_scale, crop=crop, range=range)
    given = np.ravel(np.array([] if threshold is None else threshold, object))
    thresholds = [positive("threshold", value) for value in given]
    request = Request.parse(Options(device=device).device)
    files = Files(None if isinstance(distances, bool) else distances, format, report, plot)
    paths = [value for value in (cloud, reference, transform, intrinsics) if is_path(value)]
    if paths.count("-") > 1:
        raise InputError("only one input can be '-', standard input; save the others to files")
    files.check(paths)

    stages = Stages(progress)
    warnings: list[str] = []
    with stages("read", "reading the clouds"):
        motion = load_transform(transform)
        ours = Input.read(cloud, "cloud", bool(distances), hints, warnings.append)
        theirs = Input.read(reference, "reference", bool(distances), hints, warnings.append)
        warnings += check_systems(ours, theirs, motion)
        if motion:
            ours = ours.moved(motion, theirs.crs)

    def job(chosen: Device) -> CompareResult:
        with stages("index", "sorting the points"):
            samples = max(len(ours.cloud), len(theirs.cloud))
            surfaces = Surface.of(ours, samples, chosen), Surface.of(theirs, samples, chosen)
        with stages("measure", "measuring the distances"):
            found = surfaces[1].nearest(surfaces[0].tree)
            both_ways = found.distances, surfaces[0].nearest(surfaces[1].tree).distances
            spacing = _spacing(surfaces)
            scores = [Score.at(each, *both_ways) for each in thresholds or [_default(spacing)]]
            comparison = CompareResult(
                accuracy=Statistics.of(both_ways[0]),
                completeness=Statistics.of(both_ways[1]),
                thresholds=scores,
                spacing=None if thresholds else spacing,
                cloud=_measured(ours, surfaces[0]),
                reference=_measured(theirs, surfaces[1]),
                transform=motion,
                device=chosen.name,
                warnings=[*dict.fromkeys(warnings), *_apart(both_ways, spacing, thresholds)],
                timings=stages.seconds,
            )
            if distances:
                by_row, signed = surfaces[0].by_row(surfaces[1], found)
                comparison = replace(comparison, point_distances=by_row, signed_distances=signed)
        files.write(comparison, surfaces, both_ways, stages)
        return comparison

    large = len(ours.cloud) + len(theirs.cloud) >= LARGE_POINTS
    return run(job, request, large, stages.tell, warnings.append)


def _measured(given: Input, surface: Surface) -> Measured:
    triangles = len(surface.triangles.mesh.faces) if surface.triangles else 0
    return Measured(given.name, len(surface.tree), triangles, given.dropped, given.crs)


def _spacing(surfaces: Sequence[Surface]) -> float | None:
    """That of the sparser cloud. A mesh has no gaps, so its sample counts only beside another."""
    clouds = [surface for surface in surfaces if not surface.triangles] or surfaces
    spacings = [surface.tree.spacing() for surface in clouds]
    return max(filter(math.isfinite, spacings), default=None)


def _default(spacing: float | None) -> float:
    if spacing is None:
        raise InputError("a single point has no spacing to choose a threshold by; give --threshold")
    return float(f"{_SPACINGS * spacing:.2g}")


def _apart(
    both_ways: tuple[Distances, Distances], spacing: float | None, given: list[float]
) -> list[str]:
    """A warning if hardly any point is near the other cloud."""
    score = Score.at(max([*given, _default(spacing) if spacing else 0]), *both_ways)
    if max(score.precision, score.recall) >= _LEAST_OVERLAP:
        return []
    return [
        f"under {_LEAST_OVERLAP:.0%} of either cloud lies within {score.threshold:g} of the other; "
        "if they are not in one frame, run `regcli align` and give its result as --transform"
    ]
