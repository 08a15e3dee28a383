"""Whether the clouds align at a scale or a tilt that the flags forbid."""

from __future__ import annotations

from dataclasses import replace

from regcli.backends.unpaired.poses import Pose
from regcli.core.errors import Caveat, Refusal
from regcli.core.procrustes import Model
from regcli.registration.unpaired import icp, verdict
from regcli.registration.unpaired.hypotheses import Search
from regcli.registration.unpaired.pyramid import Level
from regcli.registration.unpaired.scales import suspected_scales

_ADVICE_POINTS = 1500


def by_icp(search: Search) -> Refusal | None:
    """From the best pose of a search that failed, if that pose fits."""
    if not search.fits or search.ranked[0].mirrored:
        return None
    best = search.ranked[0]
    forbidden, freed = freed_fit(best.level, best.pose, search.model, search.model.freed, False)
    if not forbidden or icp.ends_at_limit(best.level, freed):
        return None
    return verdict.wrong_model(forbidden)


def by_search(doubted: Search, refused: bool) -> Refusal | None:
    """With any tilt, and then with any scale too.

    Most doubts have another cause, so only suspected scales are tried, and the search goes on from
    them only while a forbidden pose leads. If the pair is `refused` in any case, the search only
    words the advice, and takes fewer points.
    """
    allowed, source, target = doubted.model, doubted.source, doubted.target
    hints = [one.pose for one in doubted.ranked[:1] if not one.mirrored]
    tilted, scaled = replace(allowed, up=allowed.freed.up), allowed.freed
    for model in [one for one in dict.fromkeys([tilted, scaled]) if one != allowed]:
        search = Search(source, target, model, doubted.rng, doubted.stages)
        if model == tilted:
            search.run(hints)
        elif scales := suspected_scales(source, target, allowed):
            search.scales = scales
            search.points = _ADVICE_POINTS if refused else search.points
            for tried, _ in enumerate(search.steps(hints), 1):
                if search.sure or (tried >= len(scales) and not _leads_outside(search, allowed)):
                    break
        # Poses that differ by a symmetry of the scene mostly share their tilt.
        convincing = search.chances.max(initial=0) >= verdict.CONVINCING
        found = search.fits if model == tilted else convincing
        if found and not search.ranked[0].mirrored:
            best = search.ranked[0]
            pose = icp.refine(replace(best.level, scale=best.pose.scale), best.pose, model)
            if forbidden := _forbidden(best.level, pose, allowed, beside_a_fit=False):
                return verdict.wrong_model(forbidden)
    return None


def freed_fit(
    level: Level, pose: Pose, allowed: Model, free: Model, beside_a_fit: bool
) -> tuple[Caveat | None, Pose]:
    """Where ICP leads within `free`, and what is forbidden there if it fits clearly better."""
    freed = icp.refine(level, pose, free)
    better = verdict.clearly_better(*level.contacts([freed, pose]))
    return _forbidden(level, freed, allowed, beside_a_fit) if better else None, freed


def _leads_outside(search: Search, allowed: Model) -> bool:
    if not search.fits:
        return False
    best = search.ranked[0]
    return _forbidden(best.level, best.pose, allowed, beside_a_fit=False) is not None


def _forbidden(level: Level, pose: Pose, allowed: Model, beside_a_fit: bool) -> Caveat | None:
    units = level.target.unit / level.source.unit
    return verdict.outside_model(pose.transform, allowed, units, beside_a_fit)
