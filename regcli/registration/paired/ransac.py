"""The seeded search for the transform that the most pairs agree on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from regcli.backends.unpaired.base import ScanBackend
from regcli.core import procrustes
from regcli.core.arrays import Array, blocks
from regcli.core.procrustes import Fits, Model
from regcli.registration.paired.inliers import InlierSet, Scorer
from regcli.registration.paired.proposals import compatible_groups, similar_triangles
from regcli.registration.paired.sample import Sample


class Effort(NamedTuple):
    triples: int  # drawn
    fitted: int  # the most similar of those
    scored_rows: int
    refined: int
    enough_share: float  # with this share of inliers, a better group would hardly have been missed
    graph: ScanBackend | None = None  # grows compatible groups, in place of drawing triples


EFFORTS = (
    Effort(256, 32, 256, 1, 0.4),
    Effort(16_000, 128, 1024, 3, 0.12),
    Effort(300_000, 512, 8192, 6, 0.0),
)


def utmost(backend: ScanBackend) -> Effort:
    """Finds one right pair in a hundred, where a right triple is one in a million."""
    return Effort(0, 64, 8192, 4, 0.0, backend)


def search(judge: Scorer, effort: Effort, rng: np.random.Generator) -> InlierSet | None:
    """The best-supported transform that `effort` finds; None if no group of pairs determines one."""
    found = [judge.refine(fits.sim3(index)) for fits, index in _promising(judge, effort, rng)]
    return max(found, key=lambda support: support.surprise, default=None)


def _promising(
    judge: Scorer, effort: Effort, rng: np.random.Generator
) -> Iterator[tuple[Fits, int]]:
    sample, model = judge.sample, judge.model
    scored = sample[: effort.scored_rows]
    if effort.graph:
        fits = compatible_groups(sample, model, effort.graph, effort.fitted, rng)
    else:
        triples = similar_triangles(sample, model, effort.triples, effort.fitted, rng)
        fits = _fit_groups(sample.source[triples], sample.target[triples], model)
    whole = _fit_groups(
        scored.source[None], scored.target[None], model
    )  # drift has no small group that fits it well
    fits = _joined(fits, whole)
    surprises = np.full(len(fits.scale), -np.inf)
    usable = np.flatnonzero(fits.determined)
    for some in blocks(len(usable), 64):
        chosen = Fits(*(part[usable[some]] for part in fits))
        surprises[usable[some]] = judge.best_cut(_residuals(scored, chosen), chosen.scale)[1]
    best = np.argsort(-surprises, kind="stable")[: effort.refined if len(sample) > 64 else 8]
    return ((fits, int(index)) for index in best if fits.determined[index])


def tighter_group(judge: Scorer, loose: InlierSet, rng: np.random.Generator) -> InlierSet | None:
    """A large part of `loose`'s inliers that fits far better alone, with a gap between its residuals and the rest's.

    Where part of a scene has moved only a little, a compromise beats chance by more than the right fit does. Drift
    also has parts that fit better alone, but its residuals grow without a gap.
    """
    inside = judge.sample[loose.inliers][:256]
    core = int(0.4 * len(inside))
    if core < 12 or loose.median < 4 * inside.rounding(loose.transform.scale):
        return None
    triples = similar_triangles(inside, judge.model, 256, 24, rng)
    fits = _fit_groups(inside.source[triples], inside.target[triples], judge.model)
    for kept in (3, 2, 1, 1):  # least trimmed squares
        errors = _residuals(inside, fits)
        reach = np.where(fits.determined, np.partition(errors, core, axis=1)[:, core], np.inf)
        best = np.argsort(reach)[:kept]
        if kept < 3 and not reach[best[0]] < 0.6 * loose.median:
            return None
        fits = procrustes.fit(
            inside.source, inside.target, (errors[best] <= reach[best, None]) * 1.0, judge.model
        )
    errors, median = (
        judge.sample.residuals(fits.sim3(0)),
        max(reach[best[0]], inside.rounding(fits.scale[0])),
    )
    for _ in range(2):
        inliers = errors <= 3 * median
        if inliers.sum() < core:
            return None
        median = max(np.sort(errors[inliers])[inliers.sum() // 2], inside.rounding(fits.scale[0]))
    radius, count = float(3 * median), int(np.count_nonzero(errors <= 3 * median))
    if median > 0.5 * loose.median or np.count_nonzero(errors <= 5 * median) > 1.03 * count:
        return None
    surprise = judge.surprise(count, len(errors), judge.log_chance(radius))
    return InlierSet(fits.sim3(0), errors <= radius, radius, float(median), float(surprise))


def _fit_groups(source: Array, target: Array, model: Model) -> Fits:
    return procrustes.fit(source, target, np.ones(source.shape[:2]), model)


def _joined(*batches: Fits) -> Fits:
    return Fits(*(np.concatenate(parts) for parts in zip(*batches, strict=True)))


def _residuals(sample: Sample, fits: Fits) -> Array:
    """(fits, rows), by one matrix product."""
    linear = fits.scale[:, None, None] * fits.rotation
    shift = fits.target_centre[:, :, None] - linear @ fits.source_centre[:, :, None]
    moved = np.concatenate([linear, shift], axis=2).reshape(-1, 4) @ np.vstack(
        [sample.source.T, np.ones(len(sample))]
    )
    error = moved.reshape(-1, 3, len(sample)) - sample.target.T
    return np.sqrt(np.einsum("hin,hin->hn", error, error))
