"""How sure a fit of paired rows is, and whether that meets `--min-confidence`.

Each check of the verdict passes or fails by a margin, in log odds. The narrowest margin sets the
confidence, and a margin of 0 is the default bar.
"""

from __future__ import annotations

import math

from regcli.core.errors import Caveat, Refusal
from regcli.core.options import MIN_CONFIDENCE
from regcli.core.result import Alternative, percent
from regcli.registration.paired import verdict as verdicts
from regcli.registration.paired.sample import Sample
from regcli.registration.paired.verdict import Verdict

_SUREST = 1 - 1e-6  # a sample proves nothing for certain
_STEEPNESS = 4.0  # log odds gained where a figure lies a factor of e inside its limit
_DEFAULT_LOG_ODDS = math.log(MIN_CONFIDENCE / (1 - MIN_CONFIDENCE))
# Makes two groups of equal support an even bet, or worse.
_RUNNER_UP_STEEPNESS = max(_DEFAULT_LOG_ODDS, 1) / -math.log(verdicts.RUNNER_UP_REFUSED)

_FEW_AGREE = Caveat("few pairs agree, or only roughly", "give more pairs, or more exact ones")
_SECOND_GROUP = Caveat(
    "a second group of pairs agrees on another transform",
    "mask one group with --weights, choose it with --init",
)
_MIRROR = Caveat("a mirror image fits about as well", "add pairs that lie off their common plane")


def confidence(verdict: Verdict) -> float:
    """At least the default bar if `verdict` accepts, and less if it refuses."""
    if verdict.refusal and not verdict.only_unsure:
        return 0.0
    chance = _chance(min(_margins(verdict).values()))
    if verdict.refusal:
        return min(chance, math.nextafter(MIN_CONFIDENCE, 0))
    return max(chance, MIN_CONFIDENCE)


def alternatives(verdict: Verdict, sample: Sample, best: float) -> list[Alternative]:
    """The second group's transform, if there is one. `best` is the first one's confidence."""
    if verdict.runner_up is None:
        return []
    chance = 1 - _chance(_margins(verdict)[_SECOND_GROUP])
    return [Alternative(sample.to_world(verdict.runner_up.transform), min(chance, best))]


def under_low_bar(verdict: Verdict, chance: float, bar: float) -> Verdict:
    """Accepts, with a warning, what was only short of evidence and meets this bar."""
    if not verdict.only_unsure or chance < bar:
        return verdict
    cause = f"the confidence is only {percent(chance)}: {_main_doubt(verdict).cause}"
    return verdict._replace(refusal=None, only_unsure=False).warned(Caveat(cause))


def under_high_bar(verdict: Verdict, chance: float, bar: float) -> Verdict:
    """Refuses what was accepted and misses this bar."""
    if verdict.refusal or chance >= bar:
        return verdict
    cause = f"the confidence is {percent(chance)}, and {100 * bar:.10g}% is needed"
    advice = "lower --min-confidence"
    if chance < _SUREST:
        doubt = _main_doubt(verdict)
        cause, advice = f"{cause}: {doubt.cause}", f"{doubt.advice}, or {advice}"
    return verdict.refused(Refusal("low_confidence", cause, advice), only_unsure=True)


def _main_doubt(verdict: Verdict) -> Caveat:
    margins = _margins(verdict)
    return min(margins, key=margins.__getitem__)


def _margins(verdict: Verdict) -> dict[Caveat, float]:
    """By how much each doubt is ruled out."""
    evidence = verdict.evidence
    assert evidence is not None
    over_chance = evidence.significance - evidence.significance_needed
    tightness = _STEEPNESS * _inside(evidence.looseness, verdicts.TOO_LOOSE)
    ratio = verdict.runner_up.score_ratio if verdict.runner_up else 0.0
    return {
        _FEW_AGREE: min(over_chance, tightness),
        _SECOND_GROUP: _RUNNER_UP_STEEPNESS * _inside(ratio, verdicts.RUNNER_UP_REFUSED),
        _MIRROR: _STEEPNESS * _inside(verdict.mirror_lead, 1.0),
    }


def _inside(figure: float, limit: float) -> float:
    return math.log(limit / figure) if figure > 0 else math.inf


def _chance(margin: float) -> float:
    odds_against = math.exp(min(-_DEFAULT_LOG_ODDS - margin, 700))  # beyond that, exp overflows
    return min(1 / (1 + odds_against), _SUREST)
