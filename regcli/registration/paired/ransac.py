"""The seeded search for the transform that the most pairs agree on."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.backends.unpaired import poses as pose_rows
from regcli.backends.unpaired.base import Compatibility, ScanBackend
from regcli.core import procrustes
from regcli.core.arrays import Array, blocks, lengths
from regcli.core.procrustes import Fits, Model
from regcli.core.sim3 import Sim3
from regcli.registration.paired.inliers import InlierSet, Scorer
from regcli.registration.paired.sample import Sample

_GRAPH_TOLERANCES = 0.012, 0.04  # of the target's spread
_GRAPH_SEEDS = 1536


class Effort(NamedTuple):
    triples: int  # drawn at random
    fitted: int  # the most similar of those
    scored_rows: int
    refined: int
    enough_share: float  # with this share of inliers, a better group would hardly have been missed
    graph: ScanBackend | None = None  # grows compatible groups, in place of drawing triples


EFFORTS = (
    Effort(triples=256, fitted=32, scored_rows=256, refined=1, enough_share=0.4),
    Effort(triples=16_000, fitted=128, scored_rows=1024, refined=3, enough_share=0.12),
    Effort(triples=300_000, fitted=512, scored_rows=8192, refined=6, enough_share=0.0),
)


def graph_effort(backend: ScanBackend) -> Effort:
    """Finds one right pair in a hundred, where a right triple is one in a million."""
    return Effort(0, fitted=64, scored_rows=8192, refined=4, enough_share=0.0, graph=backend)


def search(scorer: Scorer, effort: Effort, rng: np.random.Generator) -> InlierSet | None:
    """The most significant transform found; None if no group of pairs determines one."""
    found = [scorer.refine(hypothesis) for hypothesis in _hypotheses(scorer, effort, rng)]
    return max(found, key=lambda inliers: inliers.significance, default=None)


def _hypotheses(scorer: Scorer, effort: Effort, rng: np.random.Generator) -> list[Sim3]:
    """The transforms that are worth refining."""
    sample, model = scorer.sample, scorer.model
    scored = sample[: effort.scored_rows]
    if effort.graph:
        groups = _compatible_groups(sample, model, effort.graph, effort.fitted, rng)
    else:
        triples = _similar_triangles(sample, model, effort.triples, effort.fitted, rng)
        groups = _fit_groups(sample.source[triples], sample.target[triples], model)
    # No small group fits drifting data well, so the whole sample is a hypothesis too.
    whole = _fit_groups(scored.source[None], scored.target[None], model)
    fits = Fits(*(np.concatenate(parts) for parts in zip(groups, whole, strict=True)))

    significance = np.full(len(fits.scale), -np.inf)
    determined = np.flatnonzero(fits.determined)
    for block in blocks(len(determined), 64):
        rows = determined[block]
        some = Fits(*(part[rows] for part in fits))
        _, significance[rows] = scorer.best_cut(_residuals(scored, some), some.scale)
    kept = effort.refined if len(sample) > 64 else 8
    best = np.argsort(-significance, kind="stable")[:kept]
    return [fits.sim3(int(index)) for index in best if fits.determined[index]]


def tighter_group(scorer: Scorer, loose: InlierSet, rng: np.random.Generator) -> InlierSet | None:
    """A large part of `loose` that fits far better alone, with a gap before the other residuals.

    Where part of a scene has moved only a little, a compromise beats chance by more than the right
    fit does. Drift also has parts that fit better alone, but its residuals grow without a gap.
    """
    inside = scorer.sample[loose.mask][:256]
    core = int(0.4 * len(inside))
    if core < 12 or loose.median < 4 * inside.rounding(loose.transform.scale):
        return None
    triples = _similar_triangles(inside, scorer.model, 256, 24, rng)
    fits = _fit_groups(inside.source[triples], inside.target[triples], scorer.model)
    for kept in (3, 2, 1, 1):  # least trimmed squares, on ever fewer hypotheses
        errors = _residuals(inside, fits)
        cuts = np.where(fits.determined, np.partition(errors, core, axis=1)[:, core], np.inf)
        best = np.argsort(cuts)[:kept]
        if kept < 3 and not cuts[best[0]] < 0.6 * loose.median:
            return None
        weights = (errors[best] <= cuts[best, None]).astype(float)
        fits = procrustes.fit(inside.source, inside.target, weights, scorer.model)

    transform = fits.sim3(0)
    errors = scorer.sample.residuals(transform)
    rounding = inside.rounding(transform.scale)
    median = max(cuts[best[0]], rounding)
    for _ in range(2):
        near = np.sort(errors[errors <= 3 * median])
        if len(near) < core:
            return None
        median = max(near[len(near) // 2], rounding)
    radius = float(3 * median)
    count = int(np.count_nonzero(errors <= radius))
    has_gap = np.count_nonzero(errors <= 5 * median) <= 1.03 * count
    if median > 0.5 * loose.median or not has_gap:
        return None
    significance = scorer.significance(count, len(errors), scorer.log_chance(radius))
    return InlierSet(transform, errors <= radius, radius, float(median), float(significance))


def _similar_triangles(
    sample: Sample, model: Model, tried: int, kept: int, rng: np.random.Generator
) -> Array:
    """(kept, 3) rows: of `tried` random triples, those whose two triangles are most alike."""
    count = len(sample)
    if count**3 <= 6 * tried and count <= 40:
        triples = np.array(list(itertools.combinations(range(count), 3)))
    else:
        triples = rng.integers(count, size=(tried, 3))
    if len(triples) <= kept:
        return triples
    source = _side_lengths(sample.source, triples)
    target = _side_lengths(sample.target, triples)
    with np.errstate(all="ignore"):
        scale = np.clip(target.sum(axis=0) / source.sum(axis=0), model.scale_low, model.scale_high)
        mismatch = np.abs(target - scale * source).max(axis=0) / target.min(axis=0)
    return triples[np.argpartition(mismatch, kept)[:kept]]  # NaN, from a repeated row, sorts last


def _side_lengths(points: Array, triples: Array) -> Array:
    a, b, c = (points.take(corner, axis=0) for corner in triples.T)
    return np.array([lengths(a - b), lengths(b - c), lengths(c - a)])


def _compatible_groups(
    sample: Sample, model: Model, backend: ScanBackend, kept: int, rng: np.random.Generator
) -> Fits:
    """Fits to groups of pairs that keep their mutual distances, grown as in the search by shape.

    The noise is unknown, so a few tolerances are tried. If the scale is too, each seed tries one.
    """
    source_unit = float(np.median(lengths(sample.source))) or 1.0
    no_normals = np.zeros_like(sample.source)
    columns = sample.source / source_unit, no_normals, sample.target / sample.spread, no_normals
    table = backend.put(np.hstack(columns).T)
    units = source_unit / sample.spread
    local = replace(model, scale_low=model.scale_low * units, scale_high=model.scale_high * units)
    seeds = min(len(sample), _GRAPH_SEEDS) if model.holds_scale else 3 * _GRAPH_SEEDS
    best = []
    for tolerance in _GRAPH_TOLERANCES:
        # Most seeds try about equal sizes. A third try equal units, where that is plausible.
        scales = np.exp(rng.normal(0, 0.15, seeds))
        scales[: seeds // 3] = units if 0.2 < units < 5 else 1.0
        scales = scales.clip(local.scale_low, local.scale_high)
        rule = Compatibility(tolerance, 0.0 if model.holds_scale else 0.01, 256)
        poses, votes = backend.propose(table, scales, rule, local)
        top = np.argsort(-votes, kind="stable")[: kept // len(_GRAPH_TOLERANCES)]
        best.append(poses[top[votes[top] >= 3]])
    scale, rotation, shift = pose_rows.unpack(np.concatenate(best))
    return Fits(scale / units, rotation, np.zeros_like(shift), shift * sample.spread, scale > 0)


def _fit_groups(source: Array, target: Array, model: Model) -> Fits:
    return procrustes.fit(source, target, np.ones(source.shape[:2]), model)


def _residuals(sample: Sample, fits: Fits) -> Array:
    """(fits, rows), by one matrix product."""
    linear = fits.scale[:, None, None] * fits.rotation
    shift = fits.target_centre[:, :, None] - linear @ fits.source_centre[:, :, None]
    homogeneous = np.vstack([sample.source.T, np.ones(len(sample))])
    moved = np.concatenate([linear, shift], axis=2).reshape(-1, 4) @ homogeneous
    error = moved.reshape(-1, 3, len(sample)) - sample.target.T
    return np.sqrt(np.einsum("hin,hin->hn", error, error))
