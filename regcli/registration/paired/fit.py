"""Aligning clouds whose rows correspond."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regcli.backends.paired.base import PairBackend, State
from regcli.backends.unpaired.base import ScanBackend
from regcli.core import procrustes
from regcli.core.errors import InputError
from regcli.core.losses import LOSSES
from regcli.core.options import TOLERANCES, Options
from regcli.core.procrustes import Model
from regcli.core.result import Descended, Result
from regcli.core.sim3 import Sim3
from regcli.core.stages import Stages
from regcli.registration.paired.agreement import agree, freer_model_hint
from regcli.registration.paired.inliers import InlierSet, Scorer
from regcli.registration.paired.irls import irls
from regcli.registration.paired.ransac import EFFORTS, Effort, utmost
from regcli.registration.paired.sample import SMALL_SET, Sample, draw, find_holes
from regcli.registration.paired.verdict import LOOSE, Verdict, degenerate, examine
from regcli.registration.residuals import summarise
from regcli_kernels import layout

SAMPLE_ROWS = 2048
_WIDEST_GROUP = 0.12  # wrong matches are often roughly right (floor to floor), which would outweigh the few exact ones
_FEW = 0.1  # of the sample: random triples may have missed a larger group than this
_DROPPED = {
    "non_finite": layout.NON_FINITE,
    "no_return": layout.NO_RETURN,
    "zero_weight": layout.ZERO_WEIGHT,
}


class Consensus(NamedTuple):
    sample: Sample
    judge: Scorer | None
    verdict: Verdict

    @property
    def weak(self) -> bool:
        """Whether a harder search might find more."""
        verdict, rows = self.verdict, len(self.sample)
        if verdict.support is None or rows <= SMALL_SET:
            return False
        return verdict.unpaired or verdict.slender or verdict.support.count < _FEW * rows


def find_consensus(
    backend: PairBackend, options: Options, given: Sim3 | None, graph: ScanBackend | None = None
) -> Consensus:
    """`given` is the user's start, if any. With `graph`, the search is the utmost, and on more rows."""
    rng = np.random.default_rng(options.seed)
    backend.holes = find_holes(backend)
    sample = draw(backend, 4 * SAMPLE_ROWS if graph else SAMPLE_ROWS, rng)
    if reason := degenerate(sample):
        return Consensus(sample, None, Verdict(reason=reason))
    judge = Scorer(sample, options.transforms, _WIDEST_GROUP if graph else np.inf)
    return Consensus(
        sample, judge, _consensus(judge, given, (utmost(graph),) if graph else EFFORTS, rng)
    )


def align_rows(
    backend: PairBackend,
    found: Consensus,
    options: Options,
    given: Sim3 | None,
    stages: Stages,
    per_point: bool,
) -> Result:
    """A refusal is a result too, and keeps whatever transform was found."""
    (sample, judge, verdict), model, loss = found, options.transforms, LOSSES[options.loss]
    support = verdict.support
    threshold = support.threshold if support else max(sample.spread, 1e-30)
    delta = loss.delta_share * threshold if isinstance(options.delta, str) else options.delta
    if support and options.model == "scale+se3":
        model = replace(
            model, scale_low=support.transform.scale, scale_high=support.transform.scale
        )

    with stages("irls", "refining the fit"):
        start = _start(options, given, judge, support)
        path: list[Sim3] | None = [] if stages.tracing else None
        state = irls(backend, start, loss, delta, model, options.max_iters, options.tolerance, path)
    result = Result(
        transform=state.transform,
        model=str(options.model),
        backend=backend.name,
        iterations=max(state.steps - (start is None), 0),
        converged=state.status == layout.CONVERGED,
        settings={"delta": delta, "scale": model.scale_low if model.holds_scale else None},
    )
    if path:
        followed = sample.source[support.inliers] if support else sample.source
        result.convergence = [Descended.along("refits", path, sample.source_origin + followed)]
    with stages("residuals", "measuring the residuals"):
        _measure(backend, threshold if isinstance(options.delta, str) else delta, result, per_point)
    if judge and verdict.reason is None:
        _check_fit(judge, verdict, state, options)
    result.reason, result.warnings, result.evidence = (
        verdict.reason,
        verdict.warnings,
        verdict.evidence,
    )
    if result.pairs < 3:
        result.reason = _too_few(result)
    return result


def _consensus(
    judge: Scorer, given: Sim3 | None, efforts: tuple[Effort, ...], rng: np.random.Generator
) -> Verdict:
    verdict = agree(judge, rng, efforts)
    if given and (verdict.reason is None or "rival" in verdict.evidence):
        chosen = examine(judge, judge.refine(judge.sample.from_world(given)))
        if (
            chosen.reason is None and "rival" in verdict.evidence
        ):  # the start picks one of the groups
            verdict = chosen
    if hint := freer_model_hint(judge.sample, judge.model, verdict, rng):
        if verdict.reason:
            verdict.reason, verdict.unpaired = (
                f"no transform within the model's limits fits, but {hint}",
                False,
            )
        else:
            verdict.warnings.append(hint)
    return verdict


def _start(
    options: Options, given: Sim3 | None, judge: Scorer | None, support: InlierSet | None
) -> State | None:
    """Where IRLS begins; None for a least-squares fit."""
    if judge is None or support is None:
        return State.at(given, np.zeros(3)) if given else None
    sample = judge.sample
    transform = sample.to_world(support.transform) if options.named_start == "auto" else given
    if (
        options.named_start != "auto"
        and options.delta == "auto"
        and options.loss != "l2"
        and options.max_iters
    ):
        # The automatic delta is as narrow as the noise, so a rough start is first walked in on the sample.
        rough = (
            sample.from_world(given)
            if given
            else _least_squares(sample, judge.model) or support.transform
        )
        transform = sample.to_world(judge.refine(rough).transform)
    centre = sample.source_origin + sample.source[support.inliers].mean(axis=0)
    return State.at(transform, centre) if transform else None


def _least_squares(sample: Sample, model: Model) -> Sim3 | None:
    fit = procrustes.fit(sample.source, sample.target, sample.weights, model)
    return fit.sim3() if fit.determined else None


def _measure(backend: PairBackend, threshold: float, result: Result, per_point: bool) -> None:
    statistics, causes = summarise(backend.tally, threshold)
    if negative := causes[layout.NEGATIVE_WEIGHT]:
        raise InputError(
            f"--weights: {negative:,} rows have negative weights; if they are logits, pass their exponential"
        )
    if causes[layout.ZERO_WEIGHT] and not causes[layout.USED]:
        raise InputError(
            "the weights are all zero on the usable rows; check the weights or the confidence maps"
        )
    result.pairs = int(causes[layout.USED])
    result.dropped = {name: int(causes[code]) for name, code in _DROPPED.items()}
    if result.transform:
        result.residuals = statistics
        if per_point:
            result.point_residuals = backend.residuals()
            result.point_residuals[result.point_residuals < 0] = np.nan


def _check_fit(judge: Scorer, verdict: Verdict, state: State, options: Options) -> None:
    """The data has an answer. Check that these settings found it, and note what the user should know."""
    sample, agreed, warn = judge.sample, verdict.support, verdict.warnings.append
    assert agreed is not None
    if state.transform is None or state.status == layout.STALLED:
        verdict.reason = "too few pairs lie within --delta of the start to refit; raise --delta, or use --init auto"
        return
    fitted, inliers = sample.from_world(state.transform), sample[agreed.inliers]
    off = float(np.median(inliers.residuals(fitted)))
    if off > agreed.threshold / 2:
        problem = (
            f"these settings give a fit that is {off:.3g} off for the {len(inliers) / len(sample):.0%} of pairs that "
            f"agree to {agreed.median:.3g}; the defaults of --init, --loss and --delta would follow those pairs"
        )
        if examine(judge, judge.support(fitted)).reason:
            verdict.reason = problem
        warn(problem)
    if verdict.evidence["looseness"] > LOOSE:
        warn(
            f"the fit is loose: residuals are {verdict.evidence['looseness']:.0%} of the scene's radius"
        )
    if len(inliers) <= 4:
        warn(f"only {len(inliers)} pairs support the fit, which leaves little to check it against")
    if (rounding := float(sample.rounding(fitted.scale))) > 0.01 * sample.spread:
        warn(
            f"the coordinates' number type rounds them by up to {rounding / 2:.2g}; save them as float64"
        )
    if (
        state.status != layout.CONVERGED
        and options.max_iters >= Options.max_iters
        and options.tolerance >= TOLERANCES["rows"]
    ):
        warn(f"the fit was still moving after {options.max_iters} refits; raise --max-iters")


def _too_few(result: Result) -> str:
    lost = ", ".join(
        f"{count:,} {cause.replace('_', ' ')}" for cause, count in result.dropped.items() if count
    )
    return f"fewer than 3 pairs are usable ({result.pairs}{'; left out: ' + lost if lost else ''}); a transform needs 3"
