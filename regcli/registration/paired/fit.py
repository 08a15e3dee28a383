"""From a consensus on a sample to a result on all the rows: IRLS, residuals and a last check."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.backends.paired.base import PairBackend, State
from regcli.core import procrustes
from regcli.core.arrays import Array
from regcli.core.errors import Caveat, InputError
from regcli.core.losses import LOSSES
from regcli.core.options import TOLERANCES, Options
from regcli.core.result import Descended, Residuals, Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.registration.paired import trust, warp
from regcli.registration.paired import verdict as verdicts
from regcli.registration.paired.consensus import Consensus
from regcli.registration.paired.irls import irls
from regcli.registration.residuals import summarise
from regcli_kernels import layout

_DROPPED = {
    "non_finite": layout.NON_FINITE,
    "no_return": layout.NO_RETURN,
    "zero_weight": layout.ZERO_WEIGHT,
}


class _Measured(NamedTuple):
    residuals: Residuals | None
    usable: int
    dropped: dict[str, int]


def fit_rows(
    backend: PairBackend,
    consensus: Consensus,
    options: Options,
    start: Sim3 | None,
    stages: Stages,
    per_point: bool,
) -> Result:
    """A refusal is a result too, and keeps whatever transform was found."""
    sample, holes, scorer, verdict = consensus
    backend.holes = holes
    inliers = verdict.inliers
    loss = LOSSES[options.loss]
    if isinstance(options.delta, str):
        threshold = inliers.threshold if inliers else max(sample.spread, 1e-30)
        delta = loss.delta_share * threshold
    else:
        threshold = delta = options.delta
    model = options.transforms
    if inliers and options.model == "scale+se3":
        model = replace(
            model, scale_low=inliers.transform.scale, scale_high=inliers.transform.scale
        )

    path: list[Sim3] | None = [] if stages.tracing else None
    with stages("irls", "refining the fit"):
        first = _first_state(consensus, options, start)
        state = irls(backend, first, loss, delta, model, options.max_iters, options.tolerance, path)
    transform = state.transform
    converged = state.status == layout.CONVERGED
    with stages("residuals", "measuring the residuals"):
        measured = _measure(backend, threshold)
        point_residuals = _point_residuals(backend) if per_point and transform else None

    confidence = trust.confidence(verdict)
    verdict = trust.under_low_bar(verdict, confidence, options.min_confidence)
    evidence = verdict.evidence.as_dict() if verdict.evidence else {}
    if scorer and inliers and not verdict.refusal:
        stalled = state.status == layout.STALLED
        fitted = sample.from_world(transform) if transform and not stalled else None
        verdict = verdicts.after_irls(scorer, verdict, fitted)
        cut_short = options.max_iters < Options.max_iters or options.tolerance < TOLERANCES["rows"]
        if fitted and not (converged or cut_short):
            cause = f"the fit was still moving after {options.max_iters} refits"
            verdict = verdict.warned(Caveat(cause, "raise --max-iters"))
        if warp_size := warp.measure(sample, inliers, scorer.model):
            evidence["warp"] = warp_size
            verdict = verdict.warned(warp.caveat(warp_size))
    if measured.usable < 3:
        verdict = verdict.refused(verdicts.too_few_usable(measured.usable, measured.dropped))
    if verdict.refusal and not verdict.only_unsure:
        confidence = 0.0
    verdict = trust.under_high_bar(verdict, confidence, options.min_confidence)

    convergence = []
    if path:
        followed = sample.source[inliers.mask] if inliers else sample.source
        convergence.append(Descended.along("refits", path, sample.source_origin + followed))
    return Result(
        transform=transform,
        refusal=verdict.refusal,
        warnings=[str(warning) for warning in verdict.warnings],
        model=str(options.model),
        backend=backend.name,
        iterations=state.steps if first else max(state.steps - 1, 0),  # refits, not the first fit
        converged=converged,
        pairs=measured.usable,
        dropped=measured.dropped,
        residuals=measured.residuals if transform else None,
        evidence=evidence,
        confidence=confidence,
        alternatives=trust.alternatives(verdict, sample, confidence),
        settings={"delta": delta, "scale": model.scale_low if model.holds_scale else None},
        point_residuals=point_residuals,
        convergence=convergence,
    )


def _first_state(consensus: Consensus, options: Options, start: Sim3 | None) -> State | None:
    """Where IRLS begins; None for a least-squares fit."""
    sample, _, scorer, verdict = consensus
    inliers = verdict.inliers
    if scorer is None or inliers is None:
        return State.at(start, np.zeros(3)) if start else None
    if options.named_start == "auto":
        start = sample.to_world(inliers.transform)
    elif options.delta == "auto" and options.loss != "l2" and options.max_iters:
        # The automatic delta is as narrow as the noise, so a rough start is first refined on the
        # sample.
        if start:
            rough = sample.from_world(start)
        else:
            plain = procrustes.fit(sample.source, sample.target, sample.weights, scorer.model)
            rough = plain.sim3() if plain.determined else inliers.transform
        start = sample.to_world(scorer.refine(rough).transform)
    centre = sample.source_origin + sample.source[inliers.mask].mean(axis=0)
    return State.at(start, centre) if start else None


def _measure(backend: PairBackend, threshold: float) -> _Measured:
    residuals, rows = summarise(backend.tally, threshold)
    if rows[layout.NEGATIVE_WEIGHT]:
        raise InputError(
            f"--weights: {rows[layout.NEGATIVE_WEIGHT]:,} rows have negative weights; "
            "if they are logits, pass their exponential"
        )
    if rows[layout.ZERO_WEIGHT] and not rows[layout.USED]:
        raise InputError(
            "the weights are all zero on the usable rows; check the weights or the confidence maps"
        )
    dropped = {name: int(rows[code]) for name, code in _DROPPED.items()}
    return _Measured(residuals, int(rows[layout.USED]), dropped)


def _point_residuals(backend: PairBackend) -> Array:
    residuals = backend.residuals()
    residuals[residuals < 0] = np.nan
    return residuals
