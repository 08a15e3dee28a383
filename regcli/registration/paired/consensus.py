"""From the rows to a verdict on a sample of them: search, harder while unsure, then rule out a
mirror image, a second group and a wrong model."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.backends.paired.base import Holes, PairBackend
from regcli.backends.unpaired.base import ScanBackend
from regcli.core import procrustes
from regcli.core.options import Options
from regcli.core.procrustes import Model
from regcli.core.sim3 import Sim3
from regcli.registration.paired import ransac
from regcli.registration.paired import verdict as verdicts
from regcli.registration.paired.inliers import InlierSet, Scorer
from regcli.registration.paired.ransac import EFFORTS, Effort
from regcli.registration.paired.sample import SMALL_SET, Sample, draw, find_holes
from regcli.registration.paired.verdict import Verdict, examine

_SAMPLE_ROWS = 2048
_GRAPH_SAMPLE_ROWS = 8192
# Of the spread. Wrong matches are often roughly right (floor to floor), and without this limit
# they would outweigh the few exact ones.
_WIDEST_GRAPH_GROUP = 0.12
_FEW = 0.1  # of the sample; random triples may have missed a larger group than this


class Consensus(NamedTuple):
    sample: Sample
    holes: Holes
    scorer: Scorer | None  # None if the sample is degenerate
    verdict: Verdict

    @property
    def weak(self) -> bool:
        """Whether a harder search might find more."""
        verdict, rows = self.verdict, len(self.sample)
        if verdict.inliers is None or rows <= SMALL_SET:
            return False
        return verdict.unpaired or verdict.rough_minority or verdict.inliers.count < _FEW * rows


def find_consensus(
    backend: PairBackend, options: Options, start: Sim3 | None, graph: ScanBackend | None = None
) -> Consensus:
    """By random triples; or with `graph`, by compatibility graphs on a larger sample."""
    rng = np.random.default_rng(options.seed)
    holes = find_holes(backend)
    backend.holes = holes
    sample = draw(backend, _GRAPH_SAMPLE_ROWS if graph else _SAMPLE_ROWS, rng)
    refusal = verdicts.degenerate(sample)
    if refusal:
        return Consensus(sample, holes, None, Verdict(refusal=refusal))
    scorer = Scorer(sample, options.transforms, _WIDEST_GRAPH_GROUP if graph else np.inf)
    verdict = _search(scorer, (ransac.graph_effort(graph),) if graph else EFFORTS, rng)
    if start and verdict.has_runner_up:  # the start picks one of the groups
        picked = examine(scorer, scorer.refine(sample.from_world(start)))
        if picked.refusal is None:
            verdict = picked
    return Consensus(sample, holes, scorer, _try_free_model(scorer, verdict, rng))


def search_harder(
    first: Consensus, backend: PairBackend, options: Options, start: Sim3 | None, graph: ScanBackend
) -> Consensus:
    """The graph search's consensus, unless it loses one that `first` had."""
    harder = find_consensus(backend, options, start, graph)
    return first if harder.verdict.unpaired and not first.verdict.unpaired else harder


def _search(scorer: Scorer, efforts: tuple[Effort, ...], rng: np.random.Generator) -> Verdict:
    best: InlierSet | None = None
    for effort in efforts:
        found = ransac.search(scorer, effort, rng)
        if found and (best is None or found.significance > best.significance):
            best = found
        verdict = _try_mirror(scorer, examine(scorer, best), effort, rng)
        if verdict.refusal == verdicts.MIRRORED:
            return verdict
        if best and not verdict.refusal and best.count >= effort.enough_share * len(scorer.sample):
            break
    if best is None or verdict.refusal:
        return verdict
    tighter = ransac.tighter_group(scorer, best, rng)
    if tighter:
        inner = examine(scorer, tighter)
        if inner.refusal is None:
            best, verdict = tighter, inner
    second = _second_group(scorer, best, effort, rng)
    return verdicts.between_groups(scorer, verdict, second) if second else verdict


def _try_mirror(
    scorer: Scorer, verdict: Verdict, effort: Effort, rng: np.random.Generator
) -> Verdict:
    proper, sample = verdict.inliers, scorer.sample
    if proper is None or len(sample) < 4:
        return verdict
    level_axis = ((scorer.model.up or 0) + 1) % 3
    mirrored = scorer.on(sample.mirrored(level_axis))
    if verdict.refusal:
        mirror = ransac.search(mirrored, effort, rng)
    else:
        # A rotation that fits mirrored data fits one plane of it, and so does the reflection.
        weights = sample.weights * proper.mask
        fit = procrustes.fit(mirrored.sample.source, sample.target, weights, scorer.model)
        if not fit.determined:
            return verdict
        if mirrored.inliers(fit.sim3()).significance <= verdicts.MIRROR_TRIED * proper.significance:
            return verdict
        mirror = mirrored.refine(fit.sim3())
    return verdicts.against_mirror(sample, verdict, mirrored, mirror) if mirror else verdict


def _second_group(
    scorer: Scorer, first: InlierSet, effort: Effort, rng: np.random.Generator
) -> InlierSet | None:
    """Another motion among the outliers, as a moving object or a broken track gives."""
    outliers = scorer.sample[scorer.sample.residuals(first.transform) > first.threshold]
    if len(outliers) < max(3, verdicts.RUNNER_UP_WARNED * first.count):
        return None
    among_outliers = scorer.on(outliers)
    second = ransac.search(among_outliers, effort, rng)
    if second is None or examine(among_outliers, second).refusal:
        return None
    predicted = replace(outliers, target=second.transform.apply(outliers.source))
    difference = np.median(predicted.residuals(first.transform)[second.mask])
    same_motion = difference < second.threshold / 2  # only with more noise
    return None if same_motion else second


def _try_free_model(scorer: Scorer, verdict: Verdict, rng: np.random.Generator) -> Verdict:
    free = Model(umeyama=scorer.model.umeyama)
    if scorer.model == free or verdict.refusal == verdicts.MIRRORED:
        return verdict
    free_scorer = Scorer(scorer.sample, free)
    effort = EFFORTS[1] if verdict.refusal == verdicts.NO_CONSENSUS else EFFORTS[0]
    found = ransac.search(free_scorer, effort, rng)
    if found is None or examine(free_scorer, found).refusal:
        return verdict
    return verdicts.against_free_model(verdict, found, scorer.model)
